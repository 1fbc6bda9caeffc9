// The product for a few lines. Each warp streams one part of one panel, and the parts meet in shared memory.
#pragma once

#include "part_stream.h"

namespace farstage {

template <int kOctets>
struct StreamProduct : Kernel<kLineThreads, kOctets == 1 ? kStreamingBlocks : kIsLean ? 2 : 1> {
  Product product;
  int early_tiles;  // Whether the tiles are older than the launch before this one.
  int prefetched_chunks;
  ARGUMENTS(product, early_tiles, prefetched_chunks)

  dim3 grid() const { return product.grid(product.streamed_slots()); }
  int shared_bytes() const { return after_rings(kProductWarps); }

  DEVICE void run() const {
    if (early_tiles) see_earlier_launches();
    else if (product.tiles) await_inputs();
    const Tile tile = product.find_tile(kOctet * kOctets);
    if (tile.size <= 0) return leave_idle();

    const int slots = product.streamed_slots();
    const int panel = product.panel_in(warp_index() / product.split, slots);
    const PartStream stream(product.weights, tile.member, panel, warp_index() % product.split, product.split);
    stream.prefetch(prefetched_chunks);
    int offsets[kOctets];  // Of this lane's line in each octet, or -1.
    UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      const int index = kOctet * octet + fragment_row();
      offsets[octet] = index < tile.size ? product.input_offset(tile, index) + fragment_column() : -1;
    }
    await_inputs();

    constexpr int kEarlyPieces = kOctets == 1 ? kPieces : 1;
    stream.multiply<kOctets, kEarlyPieces>(ceil_div(tile.size, kOctet), [&](int chunk, int octet, int piece) {
      const Ptr<const Words> own = cast<const Words>(product.packed) + (offsets[octet] + chunk * kChunkPieces);
      return offsets[octet] >= 0 && product.has_run(chunk) ? load(own + 4 * piece) : Words{};
    });
    __syncthreads();
    product.finish(tile, slots, [&](int index, int slot, int column) {
      return PartStream::add_parts(slot * product.split, product.split, index, column);
    });
  }
};

}  // namespace farstage
