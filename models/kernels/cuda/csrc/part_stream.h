// One warp's work in a product that is bound by reading the weights: one part of one panel.
//
// Weights are the 16 x 16 operand of `mma` and lines its 8 columns, so eight lines cost what one does. The warp has a
// ring of stages in shared memory, and refills a stage as soon as its registers hold what was there.
#pragma once

#include "product.h"

namespace farstage {

// With a larger ring, a multiprocessor would not hold `kStreamingBlocks`.
constexpr int kStages = std::max(((kHasLargeSharedMemory ? 7400 : 4500) + kStageBytes / 2) / kStageBytes, 1);
constexpr int kRingBytes = kStages * kStageBytes;
constexpr int kStreamingBlocks = kHasLargeSharedMemory ? 3 : 2;
// Whether its decoder needs few registers.
constexpr bool kIsLean = run_bytes(kCodes) <= kRun && !run_bytes(kHigh) && kKind != Kind::grid;

// A warp leaves its sums in its ring, as [lines][kSumStride] floats.
constexpr int kSumStride = kPanel + 4;  // The four more spread them over all the banks.
static_assert(kHasLargeSharedMemory || kRingBytes <= 5800, "experts.py counts on this");
static_assert(4 * kOctet * kSumStride * sizeof(float) <= kRingBytes);

DEVICE Ptr<Words> ring_of(int warp) { return shared_memory<Words>(kReductionBytes + warp * kRingBytes); }
HOST_DEVICE int after_rings(int warps) { return kReductionBytes + warps * kRingBytes; }

class PartStream {
 public:
  // Starts the first copies, so it may come before `await_inputs`. A negative panel has no chunks.
  DEVICE PartStream(const Weights& weights, int member, int panel, int part, int split)
      : weights_(weights), copier_(weights, int64_t(member) * weights.panels() + max(panel, 0)) {
    const int chunks = ceil_div(weights.chunks(), split);
    first_ = part * chunks;
    end_ = panel < 0 ? first_ : min(first_ + chunks, weights.chunks());
    UNROLL for (int stage = 0; stage < kStages; ++stage) refill(stage, first_ + stage);
  }

  // Asks L2 for up to so many of the chunks that the ring has no room for.
  DEVICE void prefetch(int chunks) const {
    const int end = min(first_ + kStages + chunks, end_);
    UNROLL_BY(1) for (int chunk = first_ + kStages; chunk < end; ++chunk) copier_.prefetch(chunk);
  }

  // input(chunk, octet, piece) gives this lane's part of its line. The first kEarlyPieces of those are asked for before
  // the wait for the weights. Octets from `octets` on are left out.
  template <int kOctets, int kEarlyPieces, class Input>
  DEVICE void multiply(int octets, Input input) const {
    float sums[kOctets][4] = {};
    int stage = 0;
    UNROLL_BY(1) for (int chunk = first_; chunk < end_; ++chunk) {
      Words x[kOctets][kPieces];
      const auto read_inputs = [&](int first, int end) {
        UNROLL for (int piece = first; piece < end; ++piece)
          UNROLL for (int octet = 0; octet < kOctets; ++octet) x[octet][piece] = input(chunk, octet, piece);
      };
      read_inputs(0, kEarlyPieces);
      await_copies<kStages - 1>();
      sync_warp();
      const Decoder decoder(own_stage(stage));
      sync_warp();
      refill(stage, chunk + kStages);
      stage = stage == kStages - 1 ? 0 : stage + 1;
      UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        if (piece + kEarlyPieces < kPieces) read_inputs(piece + kEarlyPieces, piece + kEarlyPieces + 1);
        const Fragments fragments = Fragments::of(decoder, piece, weights_);
        UNROLL for (int octet = 0; octet < kOctets; ++octet)
          if (octet == 0 || octet < octets) fragments.multiply(sums[octet], x[octet][piece]);
      }
    }
    const Ptr<float> table = cast<float>(own_stage(0));
    UNROLL for (int octet = 0; octet < kOctets; ++octet)
      UNROLL for (int i = 0; i < 4; ++i) store(table + place_of_sum(octet, i, kSumStride), sums[octet][i]);
  }

  // For one line, packed in shared memory with zeros to the end of its last chunk. Only the first column gets it,
  // since four lanes' load takes a quarter of the time of a whole warp's.
  DEVICE void multiply_line(Ptr<const u16> line) const {
    const Ptr<const Words> own = cast<const Words>(line) + fragment_column();
    multiply<1, 1>(1, [&](int chunk, int, int piece) {
      return fragment_row() == 0 ? load(own + (chunk * kChunkPieces + 4 * piece)) : Words{};
    });
  }

  // After a barrier: four neighbouring results of one line, from the parts of `split` neighbouring warps.
  static DEVICE Floats add_parts(int first_warp, int split, int line, int column) {
    const auto part = [&](int index) {
      return load_as<Floats>(cast<float>(ring_of(first_warp + index)) + (line * kSumStride + column));
    };
    Floats total = part(0);
    UNROLL_BY(1) for (int later = 1; later < split; ++later) total = total + part(later);
    return total * kResultScale;
  }

 private:
  static DEVICE Ptr<Words> own_stage(int stage) { return ring_of(warp_index()) + stage * kStagePieces; }

  DEVICE void refill(int stage, int chunk) const {
    if (chunk < end_) copier_.start(own_stage(stage), chunk);
    commit_copies();
  }

  const Weights& weights_;
  ChunkCopier copier_;
  int first_;
  int end_;
};

}  // namespace farstage
