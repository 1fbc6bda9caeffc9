// The product for a prompt, which is bound by arithmetic.
//
// A block multiplies 64 lines by 256 outputs. Each warp decodes two panels for all 64 lines, and goes through every
// part in turn. While it multiplies one chunk from registers, the next chunk's inputs and weights come into shared
// memory.
#pragma once

#include "product.h"

namespace farstage {

struct TiledProduct : Kernel<kLineThreads> {
  static constexpr int kOctets = 8;
  static constexpr int kLines = kOctet * kOctets;
  static constexpr int kWarpPanels = 2;
  static constexpr int kSlots = kProductWarps * kWarpPanels;
  static constexpr int kInputPieces = kLines * kChunkPieces;  // Of one chunk.
  static constexpr int kCopies = kInputPieces / kLineThreads;  // By each thread, for each chunk.
  static constexpr int kStagesOffset = 2 * kInputPieces * sizeof(Words);
  static constexpr int kTableStride = kSlots * kPanel + 4;  // The four more spread a warp's sums over all the banks.
  using Sums = float[kWarpPanels][kOctets][4];

  Product product;
  ARGUMENTS(product)

  dim3 grid() const { return product.grid(kSlots); }
  int shared_bytes() const {
    return std::max<int>(kStagesOffset + kSlots * kStageBytes, kLines * kTableStride * sizeof(float));
  }

  DEVICE void run() const {
    await_inputs();
    const Tile tile = product.find_tile(kLines);
    if (tile.size <= 0) return;

    int offsets[kCopies];  // Of each line that this thread helps to copy, or -1.
    UNROLL for (int copy = 0; copy < kCopies; ++copy)
      offsets[copy] = copied_line(copy) < tile.size ? product.input_offset(tile, copied_line(copy)) : -1;
    const Weights& weights = product.weights;
    const auto copier_of = [&](int i) {  // A slot past the last panel repeats the first, and its sums go nowhere.
      return ChunkCopier(weights, int64_t(tile.member) * weights.panels() + max(product.panel_in(slot(i), kSlots), 0));
    };
    const ChunkCopier copiers[kWarpPanels] = {copier_of(0), copier_of(1)};
    const auto start = [&](int chunk) {
      copy_inputs(offsets, chunk);
      UNROLL for (int i = 0; i < kWarpPanels; ++i) copiers[i].start(stage(i), chunk);
      commit_copies();
    };
    start(0);

    const int chunks = weights.chunks();
    const int part_chunks = ceil_div(chunks, product.split);
    Sums totals = {};
    UNROLL_BY(1) for (int first = 0; first < chunks; first += part_chunks) {
      Sums sums = {};
      UNROLL_BY(1) for (int chunk = first; chunk < min(first + part_chunks, chunks); ++chunk) {
        await_copies();
        __syncthreads();
        const Decoder decoders[kWarpPanels] = {Decoder(stage(0)), Decoder(stage(1))};
        sync_warp();
        if (chunk + 1 < chunks) start(chunk + 1);
        multiply(sums, decoders, chunk, tile.size);
      }
      for_each_sum([&](int i, int octet, int sum) { totals[i][octet][sum] += sums[i][octet][sum]; });
    }

    const Ptr<float> table = shared_memory<float>();
    __syncthreads();
    for_each_sum([&](int i, int octet, int sum) {
      store(table + (slot(i) * kPanel + place_of_sum(octet, sum, kTableStride)), totals[i][octet][sum]);
    });
    __syncthreads();
    product.finish(tile, kSlots, [&](int index, int slot, int column) {
      return load_as<Floats>(table + (index * kTableStride + slot * kPanel + column)) * kResultScale;
    });
  }

 private:
  static DEVICE int slot(int i) { return kWarpPanels * warp_index() + i; }
  static DEVICE Ptr<Words> stage(int i) { return shared_memory<Words>(kStagesOffset + slot(i) * kStageBytes); }
  static DEVICE int copied_line(int copy) { return (copy * kLineThreads + thread_index()) / kChunkPieces; }

  // Chunks take turns at two places. Odd lines swap their pieces by fours, so that two lines use all the banks.
  static DEVICE Ptr<Words> input(int chunk, int line, int piece) {
    return shared_memory<Words>() + (chunk % 2 * kInputPieces + line * kChunkPieces + (piece ^ line % 2 * 4));
  }

  template <class Use>
  static DEVICE void for_each_sum(Use use) {
    UNROLL for (int i = 0; i < kWarpPanels; ++i)
      UNROLL for (int octet = 0; octet < kOctets; ++octet)
        UNROLL for (int sum = 0; sum < 4; ++sum) use(i, octet, sum);
  }

  DEVICE void copy_inputs(const int (&offsets)[kCopies], int chunk) const {
    const int piece = thread_index() % kChunkPieces;
    UNROLL for (int copy = 0; copy < kCopies; ++copy) {
      const bool wanted = offsets[copy] >= 0 && product.has_run(chunk);  // Piece % 4 is this lane's own run.
      const int offset = wanted ? offsets[copy] + chunk * kChunkPieces + piece : 0;
      copy_async(input(chunk, copied_line(copy), piece), cast<const Words>(product.packed) + offset, wanted);
    }
  }

  DEVICE void multiply(Sums& sums, const Decoder (&decoders)[kWarpPanels], int chunk, int size) const {
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      Fragments fragments[kWarpPanels];
      UNROLL for (int i = 0; i < kWarpPanels; ++i) fragments[i] = Fragments::of(decoders[i], piece, product.weights);
      UNROLL for (int first = 0; first < kOctets; first += 2) {
        if (first > 0 && kOctet * first >= size) break;  // An expert's last tile is often nearly empty.
        UNROLL for (int octet = first; octet < first + 2; ++octet) {
          const Words x = load(input(chunk, kOctet * octet + fragment_row(), 4 * piece + fragment_column()));
          UNROLL for (int i = 0; i < kWarpPanels; ++i) fragments[i].multiply(sums[i][octet], x);
        }
      }
    }
  }
};

}  // namespace farstage
