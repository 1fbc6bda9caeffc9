// The softmax between the two products of one share's attention, for a tile of N vectors of queries.
#pragma once

#include "queries.h"

namespace farstage {

// So that no sum of weights times codes can overflow, even once each weight is rounded up.
constexpr float kWeightsTotal = 65000, kLargestWeight = 32767;

// The positions that a tile is scored against at once, and the features that it weighs.
template <class A, int N>
constexpr int kAtOnce = A::kSums / N >= 16 ? 16 : A::kSums / N >= 8 ? 8 : 4;

template <class A, int N>
class ShareSoftmax {
 public:
  // Turns an even count of scores, as [position][vector], into the words of their weights, each times its value's scale.
  template <class ValueScale>
  __attribute__((noinline)) ShareSoftmax(Vec* scores, int64_t count, ValueScale value_scale) {
    Vec top[N], total[N] = {}, weighed[N] = {}, heaviest[N] = {};
    UNROLL for (int n = 0; n < N; ++n) top[n] = splat(kLowest);
    for (int64_t i = 0; i < count; i += 2)
      UNROLL for (int n = 0; n < N; ++n) top[n] = max(max(scores[i * N + n], scores[(i + 1) * N + n]), top[n]);
    for (int64_t i = 0; i < count; ++i) {
      const float scale = value_scale(i);
      UNROLL for (int n = 0; n < N; ++n) {
        const Vec weight = exp2_up_to_0(scores[i * N + n] - top[n]);
        const Vec scaled = weight > 0 ? weight * scale : Vec{};
        total[n] += weight, weighed[n] += scaled, heaviest[n] = max(scaled, heaviest[n]);
        scores[i * N + n] = scaled;
      }
    }
    Vec inverse[N];
    UNROLL for (int n = 0; n < N; ++n) {
      tops_[n] = top[n], totals_[n] = total[n];
      units_[n] = A::kCodes == 1 ? splat(1) : max(heaviest[n] / kLargestWeight, weighed[n] / kWeightsTotal) + 1e-35f;
      inverse[n] = 1 / units_[n];
    }
    if (A::kCodes == 1) return;
    const auto code = [&](int64_t i, int n) { return (Words)fma(scores[i * N + n], inverse[n], splat(kRounder)); };
    for (int64_t i = 0; i < count; i += 2)
      UNROLL for (int n = 0; n < N; ++n) scores[i / 2 * N + n] = (Vec)((code(i, n) & 0xffff) | code(i + 1, n) << 16);
  }

  // The share is merged into `into`, or else replaces what it holds. `add_sums` then does the same.
  INLINE void join(Attended& into, int64_t tile, bool merges) {
    merges_ = merges;
    UNROLL for (int n = 0; n < N; ++n) {
      if (merges) merge_[n] = Merge(into.tops[tile + n], into.totals[tile + n], tops_[n], totals_[n]);
      else into.tops[tile + n] = tops_[n], into.totals[tile + n] = totals_[n];
    }
  }

  // For P features.
  template <int P>
  INLINE void add_sums(const typename A::Sum (&sums)[P][N], Vec* out) const {
    UNROLL for (int p = 0; p < P; ++p)
      UNROLL for (int n = 0; n < N; ++n) {
        const Vec own = A::floats(sums[p][n]) * units_[n];
        if (merges_) merge_[n].add(out[p * N + n], own);
        else out[p * N + n] = own;
      }
  }

 private:
  Vec tops_[N], totals_[N];
  Vec units_[N];  // What a weight's code of one is worth.
  Merge merge_[N];
  bool merges_;
};

}  // namespace farstage
