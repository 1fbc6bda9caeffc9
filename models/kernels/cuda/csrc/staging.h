// Weights go from memory to shared memory with `cp.async`, so that no register and no scoreboard waits for them.
//
// A warp copies for itself, a chunk of one panel at a time, into a *stage*. A stage has a record for each of the
// chunk's four runs, and a record has that run's entry of each plane in turn. Lane 4g + t then reads run t of outputs g
// and g + 8, which are the lane's two *halves*.
#pragma once

#include "format.h"

namespace farstage {

// Offsets and sizes here count pieces of 16 bytes. A panel has 16 outputs, so a plane takes `run_bytes` of them.
template <int kPlane>
constexpr int kRecordOffset = kRecordOffset<kPlane - 1> + run_bytes(kPlane - 1);
template <>
constexpr int kRecordOffset<0> = 0;

constexpr int kRecordPieces = kRecordOffset<kPlanes>;
constexpr int kRecordStride = round_up(kRecordPieces - 2, 4) + 2;  // Twice an odd number: four runs use all the banks.
constexpr int kStagePieces = 4 * kRecordStride;
constexpr int kStageBytes = kStagePieces * sizeof(Words);

// Copies chunks of one panel. Eight lanes share a record. The memory system takes eight neighbouring lanes at a time,
// and they should touch few lines: so for codes they have one run, and for the small planes two pieces of every run.
class ChunkCopier {
 public:
  // Panels are numbered through the layer's members.
  DEVICE ChunkCopier(const Weights& weights, int64_t panel) : runs_(weights.runs()) {
    codes_ = weights.codes + (panel * runs_ * run_bytes(kCodes) + lane_index() % kLanes);
    UNROLL for (int copy = 0; copy < kMixedCopies; ++copy) {
      const int piece = (kCodeCopies + copy) * kLanes + mixed_lane();
      Source& source = mixed_[copy] = source_of<kPlanes - 1>(weights, piece);
      source.first = source.first + panel * source.offset(runs_);
    }
  }

  // A run past the matrix's end gets zeros.
  DEVICE void start(Ptr<Words> stage, int chunk) const {
    for_each_piece(chunk, [&](int place, Ptr<const Words> from, bool exists) {
      copy_async(stage + place, from, exists);
    });
  }

  DEVICE void prefetch(int chunk) const {
    for_each_piece(chunk, [&](int, Ptr<const Words> from, bool exists) {
      if (exists) prefetch_to_l2(from);
    });
  }

 private:
  static constexpr int kLanes = kWarp / 4;
  static constexpr int kCodeCopies = run_bytes(kCodes) / kLanes;  // In which every lane has codes.
  static constexpr int kMixedCopies = ceil_div(kRecordPieces, kLanes) - kCodeCopies;

  struct Source {
    Ptr<const Words> first;
    u32 entries_per_run;
    u32 entry_pieces;

    DEVICE u32 offset(u32 run) const { return multiply_high(2 * run, entries_per_run) * entry_pieces; }
  };

  // Of one piece of a record, which is in this plane or an earlier one.
  template <int kPlane>
  static DEVICE Source source_of(const Weights& weights, int piece) {
    constexpr u32 kBytes = run_bytes(kPlane);
    if constexpr (kPlane > 0)
      if (!kBytes || piece < kRecordOffset<kPlane>) return source_of<kPlane - 1>(weights, piece);
    return {weights.plane<kPlane>() + (piece - kRecordOffset<kPlane>), weights.entries_per_run(kPlane), kBytes};
  }

  static DEVICE int mixed_lane() { return lane_index() / 4; }
  static DEVICE int mixed_run() { return lane_index() % 4; }

  // use(place in the stage, source, whether its run exists)
  template <class Use>
  DEVICE void for_each_piece(int chunk, Use use) const {
    const u32 code_run = 4 * chunk + lane_index() / kLanes;
    const Ptr<const Words> codes = codes_ + code_run * run_bytes(kCodes);
    const int place = lane_index() / kLanes * kRecordStride + lane_index() % kLanes;
    UNROLL for (int copy = 0; copy < kCodeCopies; ++copy)
      use(place + copy * kLanes, codes + copy * kLanes, code_run < runs_);
    const u32 run = 4 * chunk + mixed_run();
    UNROLL for (int copy = 0; copy < kMixedCopies; ++copy) {
      const int first = (kCodeCopies + copy) * kLanes;
      if (first + kLanes <= kRecordPieces || first + mixed_lane() < kRecordPieces)
        use(mixed_run() * kRecordStride + mixed_lane() + first, mixed_[copy].first + mixed_[copy].offset(run),
            run < runs_);
    }
  }

  u32 runs_;
  Ptr<const Words> codes_;
  Source mixed_[kMixedCopies + 1];
};

template <int kPlane>
DEVICE Ptr<const Words> own_entry(Ptr<const Words> stage) {
  return stage + (fragment_column() * kRecordStride + kRecordOffset<kPlane>);
}

// Both halves' runs of a plane of codes, in which an entry is [part][output] and a part at most 16 bytes.
template <int kPlane, int kWords = run_bytes(kPlane) / 4>
struct Codes {
  struct Word {
    u32 w[1];
  };
  using Part = std::conditional_t<kWords <= 1, Word, std::conditional_t<kWords == 2, WordPair, Words>>;
  static constexpr int kPartWords = sizeof(Part) / sizeof(u32);
  static constexpr int kParts = kWords / kPartWords;
  Part parts[2][kParts + !kParts] = {};

  DEVICE explicit Codes(Ptr<const Words> stage) {
    const Ptr<const Part> own = cast<const Part>(own_entry<kPlane>(stage)) + fragment_row();
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int part = 0; part < kParts; ++part) parts[half][part] = load(own + (part * kPanel + 8 * half));
  }

  DEVICE u32 word(int half, int index) const { return parts[half][index / kPartWords].w[index % kPartWords]; }
};

// Both halves' factors of kBytes each, from a plane in which an entry is [factor][g][half].
template <int kPlane, int kBytes = run_bytes(kPlane)>
struct Factors {
  using Both = std::conditional_t<kBytes == 4, WordPair, std::conditional_t<kBytes == 2, u32, u16>>;
  static constexpr int kCount = run_bytes(kPlane) / (kBytes + !kBytes);
  Both both[kCount + !kCount] = {};

  DEVICE explicit Factors(Ptr<const Words> stage) {
    const Ptr<const Both> own = cast<const Both>(own_entry<kPlane>(stage)) + fragment_row();
    UNROLL for (int factor = 0; factor < kCount; ++factor) both[factor] = load(own + 8 * factor);
  }

  // In the low bits of the result.
  DEVICE u32 bits(int half, int factor = 0) const {
    if constexpr (kBytes == 4) return both[factor].w[half];
    else return u32(both[factor]) >> 8 * kBytes * half;
  }
};

}  // namespace farstage
