// What the product kernels share: their arguments, their order of sums, and what they do with the results.
//
// A matrix's chunks are cut into `split` parts. Each part is one chain of `mma` from zero, and the parts are added in
// order. `split` depends on the matrix alone, so a row has the same bits in any kernel and in any window.
#pragma once

#include "decoder.h"
#include "tile.h"

namespace farstage {

constexpr int kProductWarps = kLineThreads / kWarp;
constexpr int kOctet = 8;  // The lines that one `mma` multiplies.

// For SwiGLU, a block takes a gate's panel and the matching up panel as neighbours. It is -1 past the last.
DEVICE int gate_or_up_panel(int index, int panels) {
  return index < panels ? index / 2 + index % 2 * (panels / 2) : -1;
}

// Where one of a lane's four sums belongs in a table of [lines][stride] floats.
DEVICE int place_of_sum(int octet, int sum, int stride) {
  return (kOctet * octet + 2 * fragment_column() + sum % 2) * stride + fragment_row() + sum / 2 * 8;
}

struct Product {
  Weights weights;
  int split;
  Ptr<const u16> packed;  // The inputs.

  // Which lines there are. A dense product has one for each row.
  Ptr<const int> live;
  int tile_count;
  int heads;              // If not zero, a row has a line for each head, and each head has its own member.
  Ptr<const Tile> tiles;  // If not null, a row has a line for each pick, and the picks of an expert share tiles.
  Ptr<const int> order;   // The picks, as the tiles list them.
  int sharing;            // The lines that have the same input.

  // Where the results go: y = residual + (product + bias), or activated = swiglu(product), packed.
  Ptr<float> y;
  int y_stride;
  int y_column;
  Ptr<const float> bias;
  Ptr<const float> residual;
  Ptr<u16> activated;
  Prefixed<Gating> gating;
  ARGUMENTS(weights, split, packed, live, tile_count, heads, tiles, order, sharing, y, y_stride, y_column, bias,
            residual, activated, gating)

  // A block has one tile and `slots` panels. Tiles come first, so that blocks which read the same weights run together.
  dim3 grid(int slots) const { return dim3(tile_count, ceil_div(weights.panels(), slots), heads ? heads : 1); }

  HOST_DEVICE int streamed_slots() const { return kProductWarps / split; }

  DEVICE Tile find_tile(int most_lines) const {
    if (tiles) return load(tiles + blockIdx.x);
    const int first = blockIdx.x * most_lines;
    return {int(blockIdx.z), min(load(live) - first, most_lines), first, 0};
  }

  DEVICE int line_of(const Tile& tile, int index) const {
    if (order) return load(order + (tile.first + index));
    return heads ? (tile.first + index) * heads + tile.member : tile.first + index;
  }

  // In 16-byte pieces from `packed`.
  DEVICE int input_offset(const Tile& tile, int index) const {
    return line_of(tile, index) / sharing * (packed_size(weights.inputs) / kPiece);
  }

  // The panel in one of this block's slots, or -1.
  DEVICE int panel_in(int slot, int slots) const {
    const int index = blockIdx.y * slots + slot;
    if (activated) return gate_or_up_panel(index, weights.panels());
    return index < weights.panels() ? index : -1;
  }

  DEVICE bool has_run(int chunk) const { return 4 * chunk + fragment_column() < weights.runs(); }

  // So that `finish` does not wait for them.
  DEVICE void prefetch_addends(int64_t line, int panel) const {
    if (panel < 0) return;
    if (bias) prefetch_to_l1(bias + (y_column + panel * kPanel));
    if (residual) prefetch_to_l1(residual + (line * y_stride + y_column + panel * kPanel));
  }

  // sums(index, slot, column) gives four neighbouring results of one of the tile's lines.
  template <class Sums>
  DEVICE void finish(const Tile& tile, int slots, Sums sums) const {
    const int quads = (activated ? slots / 2 : slots) * kPanel / 4;
    UNROLL_BY(1) for (int place = thread_index(); place < tile.size * quads; place += kLineThreads) {
      const int index = place / quads;
      const int slot = place % quads / 4 * (activated ? 2 : 1);
      const int panel = panel_in(slot, slots);
      if (panel < 0) continue;
      const int64_t line = line_of(tile, index);
      const int column = place % 4 * 4;
      const int output = panel * kPanel + column;
      const Floats values = sums(index, slot, column);
      const Ptr<u16> packed_line = activated + line * packed_size(weights.outputs / 2);
      if (activated) store_packed(packed_line, output, gating.swiglu(values, sums(index, slot + 1, column)));
      else store_outputs(line, output, values);
    }
  }

 private:
  DEVICE void store_outputs(int64_t line, int output, Floats values) const {
    const int64_t place = line * y_stride + y_column + output;
    const int count = weights.outputs - output;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i < count && bias) values.v[i] += load(bias + (y_column + output + i));
      if (i < count && residual) values.v[i] += load(residual + (place + i));
    }
    if (count >= 4 && place % 4 == 0) return store_as(y + place, values);
    UNROLL for (int i = 0; i < 4; ++i)
      if (i < count) store(y + (place + i), values.v[i]);
  }
};

}  // namespace farstage
