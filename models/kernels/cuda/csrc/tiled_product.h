// The product for a prompt, which is bound by arithmetic.
//
// A block multiplies 64 lines by 256 outputs. The inputs pass through shared memory a chunk at a time, and each warp
// decodes two panels for all 64 lines. A warp goes through every part in turn, and adds each to a table of totals.
#pragma once

#include "product.h"

namespace farstage {

template <class Decoder>
struct TiledProduct : Kernel<kLineThreads> {
  static constexpr int kOctets = 8;
  static constexpr int kLines = kOctet * kOctets;
  static constexpr int kWarpPanels = 2;
  static constexpr int kSlots = kProductWarps * kWarpPanels;
  static constexpr int kStride = table_stride(kSlots);
  static constexpr int kLinePieces = kChunk / kPiece;
  static constexpr int kStagePieces = kLines * kLinePieces;
  static constexpr int kCopies = kStagePieces / kLineThreads;  // By each thread, for each chunk.
  static constexpr int kTotalsOffset = 2 * kStagePieces * sizeof(Words);
  using Sums = float[kWarpPanels][kOctets][4];

  Product product;
  ARGUMENTS(product)

  dim3 grid() const { return product.grid(kSlots); }
  int shared_bytes() const { return kTotalsOffset + kLines * kStride * sizeof(float); }

  DEVICE void run() const {
    await_inputs();
    const Tile tile = product.find_tile(kLines);
    if (tile.size <= 0) return;

    int offsets[kCopies];  // Of each line that this thread helps to copy, or -1.
    UNROLL for (int copy = 0; copy < kCopies; ++copy)
      offsets[copy] = copied_line(copy) < tile.size ? product.input_offset(tile, copied_line(copy)) : -1;
    const int chunks = product.weights.chunks();
    int panels[kWarpPanels];
    Decoder next[kWarpPanels];
    UNROLL for (int i = 0; i < kWarpPanels; ++i) {
      panels[i] = product.panel_in(kWarpPanels * warp_index() + i, kSlots);
      next[i] = product.read<Decoder>(tile, panels[i], 0, chunks);
    }
    copy_inputs(offsets, 0);

    for (int first = 0; first < chunks; first += product.chunks_per_part()) {
      Sums sums = {};
      UNROLL_BY(1) for (int chunk = first; chunk < min(first + product.chunks_per_part(), chunks); ++chunk) {
        await_copies();
        __syncthreads();
        if (chunk + 1 < chunks) copy_inputs(offsets, chunk + 1);
        Decoder now[kWarpPanels];
        UNROLL for (int i = 0; i < kWarpPanels; ++i) {
          now[i] = next[i];
          next[i] = product.read<Decoder>(tile, panels[i], chunk + 1, chunks);
        }
        if (panels[0] >= 0) multiply(sums, now, chunk, tile.size);
      }
      add_to_totals(sums, first == 0);
    }
    __syncthreads();
    product.finish(tile, kSlots, [&](int index, int column) {
      return load_as<Floats>(shared_memory<float>(kTotalsOffset) + (index * kStride + column));
    });
  }

 private:
  static DEVICE int copied_line(int copy) { return (copy * kLineThreads + thread_index()) / kLinePieces; }

  // Chunks take turns at two stages. Odd lines swap their pieces by fours, so that two lines use all the banks.
  static DEVICE Ptr<Words> staged(int chunk, int line, int piece) {
    return shared_memory<Words>() + (chunk % 2 * kStagePieces + line * kLinePieces + (piece ^ line % 2 * 4));
  }

  DEVICE void copy_inputs(const int (&offsets)[kCopies], int chunk) const {
    const int piece = thread_index() % kLinePieces;
    UNROLL for (int copy = 0; copy < kCopies; ++copy) {
      const bool wanted = offsets[copy] >= 0 && product.has_run(chunk);  // Piece % 4 is this lane's own run.
      const int offset = wanted ? offsets[copy] + chunk * kLinePieces + piece : 0;
      copy_async(staged(chunk, copied_line(copy), piece), cast<const Words>(product.packed) + offset, wanted);
    }
  }

  DEVICE void multiply(Sums& sums, const Decoder (&decoders)[kWarpPanels], int chunk, int size) const {
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      Fragments fragments[kWarpPanels];
      UNROLL for (int i = 0; i < kWarpPanels; ++i)
        fragments[i] = Fragments::of(decoders[i], piece, product.weights);
      UNROLL for (int pair = 0; pair < kOctets; pair += 2) {
        if (pair > 0 && kOctet * pair >= size) break;  // An expert's last tile is often nearly empty.
        UNROLL for (int octet = pair; octet < pair + 2; ++octet) {
          const Words x = load(staged(chunk, kOctet * octet + fragment_row(), 4 * piece + fragment_column()));
          UNROLL for (int i = 0; i < kWarpPanels; ++i) fragments[i].multiply(sums[i][octet], x);
        }
      }
    }
  }

  static DEVICE void add_to_totals(const Sums& sums, bool is_first) {
    const Ptr<float> totals = shared_memory<float>(kTotalsOffset);
    UNROLL for (int i = 0; i < kWarpPanels; ++i)
      UNROLL for (int octet = 0; octet < kOctets; ++octet)
        UNROLL for (int sum = 0; sum < 4; ++sum) {
          const Ptr<float> total = totals + place_of_sum(octet, kWarpPanels * warp_index() + i, sum, kStride);
          store(total, is_first ? sums[i][octet][sum] : load(total) + sums[i][octet][sum]);
        }
  }
};

}  // namespace farstage
