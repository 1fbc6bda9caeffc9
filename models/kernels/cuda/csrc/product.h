// What the two product kernels share: their arguments, their order of sums, and what they do with the results.
//
// A matrix's chunks are cut into `split` parts. Each part is one chain of `mma` from zero, and the parts are added in
// order. `split` depends on the matrix alone, so a row has the same bits in either kernel and in any window.
#pragma once

#include "decoders.h"

namespace farstage {

constexpr int kProductWarps = kLineThreads / kWarp;
constexpr int kOctet = 8;  // The lines that one `mma` multiplies.

// Lines that are multiplied by the same member.
struct alignas(16) Tile {
  int member;
  int size;
  int first;
  int unused;
};

struct Product {
  Weights weights;
  int split;
  Ptr<const u16> packed;  // The inputs.

  // Which lines there are. A dense product has one for each row.
  Ptr<const int> live;
  int tile_count;
  int heads;              // If not zero, a row has a line for each head, and each head has its own member.
  Ptr<const Tile> tiles;  // If not null, a row has a line for each pick, and the picks of an expert share tiles.
  Ptr<const int> order;   // The picks, as the tiles list them. Null stands for 0, 1, 2 and so on.
  int sharing;            // The lines that have the same input.

  // Where the results go: y = residual + (product + bias), or activated = swiglu(product), packed.
  Ptr<float> y;
  int y_stride;
  int y_column;
  Ptr<const float> bias;
  Ptr<const float> residual;
  Ptr<u16> activated;
  ARGUMENTS(weights, split, packed, live, tile_count, heads, tiles, order, sharing, y, y_stride, y_column, bias,
            residual, activated)

  // A block has one tile and `slots` panels. Tiles come first, so that blocks which read the same weights run together.
  dim3 grid(int slots) const { return dim3(tile_count, ceil_div(weights.panels(), slots), heads ? heads : 1); }

  DEVICE int chunks_per_part() const { return ceil_div(weights.chunks(), split); }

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

  // The panel in one of this block's slots, or -1. For SwiGLU, a gate's panel and the matching up panel are neighbours.
  DEVICE int panel_in(int slot, int slots) const {
    const int index = blockIdx.y * slots + slot;
    if (index >= weights.panels()) return -1;
    return activated ? index / 2 + index % 2 * (weights.panels() / 2) : index;
  }

  DEVICE bool has_run(int chunk) const { return 4 * chunk + fragment_column() < weights.runs(); }

  template <class Decoder>
  DEVICE Decoder read(const Tile& tile, int panel, int chunk, int end_chunk) const {
    Decoder decoder = {};
    if (panel >= 0 && chunk < end_chunk && has_run(chunk))
      decoder.read(Run{weights, tile.member * weights.panels() + panel, chunk});
    return decoder;
  }

  // sums(line, column) gives four neighbouring results, where the columns run through the block's slots.
  template <class Sums>
  DEVICE void finish(const Tile& tile, int slots, Sums sums) const {
    const int quads = (activated ? slots / 2 : slots) * kPanel / 4;
    for (int place = thread_index(); place < tile.size * quads; place += kLineThreads) {
      const int index = place / quads;
      const int slot = place % quads / 4 * (activated ? 2 : 1);
      const int panel = panel_in(slot, slots);
      if (panel < 0) continue;
      const int64_t line = line_of(tile, index);
      const int column = slot * kPanel + place % 4 * 4;
      const int output = panel * kPanel + place % 4 * 4;
      if (activated) {
        const Floats value = swiglu(sums(index, column), sums(index, column + kPanel));
        store_packed(activated + line * packed_size(weights.outputs / 2), output, value);
      } else {
        store_outputs(line, output, sums(index, column));
      }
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

// One piece of a panel, as the left operands of two `mma`.
struct Fragments {
  Words operands[2];

  template <class Decoder>
  static DEVICE Fragments of(const Decoder& decoder, int piece, const Weights& weights) {
    const Words low = decoder.piece(0, piece, weights);
    const Words high = decoder.piece(1, piece, weights);
    return {{{{low.w[0], high.w[0], low.w[1], high.w[1]}}, {{low.w[2], high.w[2], low.w[3], high.w[3]}}}};
  }

  DEVICE void multiply(float (&sums)[4], Words inputs) const {
    mma(sums, operands[0], inputs.w[0], inputs.w[1]);
    mma(sums, operands[1], inputs.w[2], inputs.w[3]);
  }
};

// Where one of a lane's four sums belongs in a table of [lines][stride] floats.
DEVICE int place_of_sum(int octet, int slot, int sum, int stride) {
  const int line = kOctet * octet + 2 * fragment_column() + sum % 2;
  return line * stride + slot * kPanel + fragment_row() + sum / 2 * 8;
}

// Four more than the columns, which spreads a warp's sums over all the banks.
HOST_DEVICE constexpr int table_stride(int slots) { return slots * kPanel + 4; }

}  // namespace farstage
