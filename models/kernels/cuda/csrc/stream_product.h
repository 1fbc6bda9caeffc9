// The product for a few lines, which is bound by reading the weights.
//
// Weights are the 16 x 16 operand of `mma` and lines its 8 columns, so eight lines cost what one does. A warp streams
// one part of one panel, and the parts meet in shared memory.
#pragma once

#include "product.h"

namespace farstage {

template <class Decoder, int kOctets>
struct StreamProduct : Kernel<kLineThreads, kOctets == 1 ? 2 : 1> {
  static constexpr int kLines = kOctet * kOctets;
  static constexpr int kInFlight = Decoder::kInFlight;

  Product product;
  Lines lines;  // A window of one row comes in float32, and each block packs it for itself. That saves a launch.
  ARGUMENTS(product, lines)

  HOST_DEVICE int slots() const { return kProductWarps / product.split; }
  HOST_DEVICE int part_floats() const { return kLines * table_stride(slots()); }
  HOST_DEVICE int own_inputs_offset() const { return kReductionBytes + product.split * part_floats() * sizeof(float); }

  dim3 grid() const { return product.grid(slots()); }
  int shared_bytes() const { return own_inputs_offset() + packed_size(lines.size) * sizeof(u16); }

  DEVICE void run() const {
    if (product.tiles) await_inputs();
    const Tile tile = product.find_tile(kLines);
    if (product.tiles && tile.size == 0) return;

    const int slot = warp_index() / product.split;
    const int part = warp_index() % product.split;
    const int panel = product.panel_in(slot, slots());
    const int first = part * product.chunks_per_part();
    const int end = panel < 0 ? first : min(first + product.chunks_per_part(), product.weights.chunks());
    Decoder in_flight[kInFlight];
    UNROLL for (int i = 0; i < kInFlight; ++i) in_flight[i] = product.read<Decoder>(tile, panel, first + i, end);
    if (!product.tiles) await_inputs();
    if (tile.size <= 0) return;

    const Ptr<const Words> inputs = find_inputs(tile);
    int offsets[kOctets];  // Of this lane's line in each octet, or -1.
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      const int index = kOctet * octet + fragment_row();
      offsets[octet] = index >= tile.size ? -1 : product.packed ? product.input_offset(tile, index) : 0;
    }

    float sums[kOctets][4] = {};
    for (int chunk = first; chunk < end; chunk += kInFlight) {
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (chunk + i < end) multiply(sums, in_flight[i], inputs, offsets, chunk + i, tile.size);
        in_flight[i] = product.read<Decoder>(tile, panel, chunk + i + kInFlight, end);
      }
    }
    add_parts(sums, tile, slot, part);
  }

 private:
  DEVICE Ptr<const Words> find_inputs(const Tile& tile) const {
    if (product.packed) return cast<const Words>(product.packed);
    const Ptr<u16> own = shared_memory<u16>(own_inputs_offset());
    lines.pack(product.line_of(tile, 0) / product.sharing, own);
    __syncthreads();
    return cast<const Words>(own);
  }

  DEVICE void multiply(float (&sums)[kOctets][4], const Decoder& decoder, Ptr<const Words> inputs,
                       const int (&offsets)[kOctets], int chunk, int size) const {
    Words x[kOctets][kPieces] = {};
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      if (offsets[octet] < 0 || !product.has_run(chunk)) continue;
      const Ptr<const Words> own = inputs + (offsets[octet] + chunk * (kChunk / kPiece) + fragment_column());
      UNROLL for (int piece = 0; piece < kPieces; ++piece) x[octet][piece] = load(own + 4 * piece);
    }
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      const Fragments fragments = Fragments::of(decoder, piece, product.weights);
      UNROLL for (int octet = 0; octet < kOctets; ++octet)
        if (octet == 0 || kOctet * octet < size) fragments.multiply(sums[octet], x[octet][piece]);
    }
  }

  DEVICE void add_parts(const float (&sums)[kOctets][4], const Tile& tile, int slot, int part) const {
    const Ptr<float> table = shared_memory<float>(kReductionBytes);
    const int stride = table_stride(slots());
    UNROLL for (int octet = 0; octet < kOctets; ++octet)
      UNROLL for (int i = 0; i < 4; ++i)
        store(table + (part * part_floats() + place_of_sum(octet, slot, i, stride)), sums[octet][i]);
    __syncthreads();
    product.finish(tile, slots(), [&](int index, int column) {
      const Ptr<float> first = table + (index * stride + column);
      Floats total = load_as<Floats>(first);
      UNROLL_BY(1) for (int later = 1; later < product.split; ++later) {
        const Floats more = load_as<Floats>(first + later * part_floats());
        UNROLL for (int i = 0; i < 4; ++i) total.v[i] += more.v[i];
      }
      return total;
    });
  }
};

}  // namespace farstage
