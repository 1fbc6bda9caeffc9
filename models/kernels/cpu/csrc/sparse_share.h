// Attention of one row over one share of the positions that it has selected. The pool has each line in one piece.
//
// A share is of ranks, and not of positions. Keys are multiplied where they lie, and values are first paired up.
#pragma once

#include "share_softmax.h"

namespace farstage {

// One thread's.
template <class T>
class SparseShare {
 public:
  using A = WordsFor<T>;
  using Code = typename A::Code;

  static bool groups_rows(const Rows&, int64_t row, int64_t other) { return row == other; }
  static int64_t first_share(const Rows&, int64_t) { return 0; }
  static int64_t end_share(const Rows& rows, int64_t row) { return ceil_div(rows.attended(row), kShare); }

  // As `Share::attend`.
  void attend(const Pool<T>& pool, const Rows& rows, int64_t sharing, const Queries<A>& queries, int64_t share,
              Attended& into, bool merges) {
    find(pool, rows, queries.group.first / sharing, queries.group.head, share);
    const int64_t features = pool.value_size();
    for_tiles<kTileVectors<A>>(queries.group.vectors(), [&](int64_t tile, auto size) {
      constexpr int N = decltype(size)::value, P = kAtOnce<A, N>;
      for (int64_t first = 0; first < padded_; first += P) {
        if (tile == 0) prefetch(pool, first + kPage, P);
        score<P, N>(queries, tile, first);
      }
      std::fill(scores_ + count_ * N, scores_ + padded_ * N, splat(-INFINITY));
      if (tile == 0) pair_values(features);
      ShareSoftmax<A, N> softmax(scores_, padded_, [&](int64_t i) { return value_scales_[i]; });
      softmax.join(into, tile, merges);
      Vec* sums = &into.sums[tile * features];
      int64_t d = 0;
      for (; d + P <= features; d += P) weigh<P, N>(d, softmax, sums + d * N);
      for (; d < features; ++d) weigh<1, N>(d, softmax, sums + d * N);
    });
  }

 private:
  static constexpr int kRun = 16;  // Features whose values lie together.

  // The ranks that pad the share repeat its last line.
  void find(const Pool<T>& pool, const Rows& rows, int64_t row, int64_t head, int64_t share) {
    count_ = std::min<int64_t>(kShare, rows.attended(row) - share * kShare);
    padded_ = round_up(count_, kPage);
    if (!std::is_same_v<T, Code>) grow(wide_keys_, kShare * pool.size);
    for (int64_t i = 0; i < padded_; ++i) {
      const int64_t slot = rows.slot(row, rows.ranked(row, head, share * kShare + std::min(i, count_ - 1)));
      const Lines<T> keys = pool.lines(slot / kPage, head, false), values = pool.lines(slot / kPage, head, true);
      const T* key = keys.codes + slot % kPage * pool.size;
      if constexpr (std::is_same_v<T, Code>) keys_[i] = key;
      else keys_[i] = std::copy_n(key, pool.size, &wide_keys_[i * pool.size]) - pool.size;
      values_[i] = values.codes + (slot % kPage + 1) * pool.size - pool.value_size();
      key_scales_[i] = keys.scales[slot % kPage], value_scales_[i] = values.scales[slot % kPage];
    }
    prefetch(pool, 0, kPage);
  }

  void prefetch(const Pool<T>& pool, int64_t first, int64_t count) const {
    for (int64_t i = first; i < std::min(first + count, count_); ++i) {
      for (int64_t d = 0; d < pool.size; d += 64 / sizeof(Code)) __builtin_prefetch(keys_[i] + d, 0, 2);
      if (pool.latent) continue;
      for (int64_t d = 0; d < pool.size; d += 64 / sizeof(T)) __builtin_prefetch(values_[i] + d, 0, 2);
    }
  }

  template <int P, int N>
  __attribute__((noinline)) void score(const Queries<A>& queries, int64_t tile, int64_t first) {
    constexpr int kAtOnce = std::min(P, 8);  // Each key takes a register for its address.
    const Words* lanes = &queries.codes[tile * queries.words];
    for (int64_t end = first + P; first < end; first += kAtOnce) {
      typename A::Sum sums[kAtOnce][N] = {};
      const Code* keys[kAtOnce];
      UNROLL for (int p = 0; p < kAtOnce; ++p) keys[p] = keys_[first + p];
      for (int64_t word = 0, words = queries.words; word < words; ++word) {
        Words own[N];
        UNROLL for (int n = 0; n < N; ++n) own[n] = lanes[word * N + n];
        UNROLL for (int p = 0; p < kAtOnce; ++p) {
          const Words key = Words{} + read<uint32_t>(keys[p] + word * A::kCodes);
          UNROLL for (int n = 0; n < N; ++n) A::add(sums[p][n], own[n], key);
        }
      }
      UNROLL for (int p = 0; p < kAtOnce; ++p)
        UNROLL for (int n = 0; n < N; ++n)
          scores_[(first + p) * N + n] = A::floats(sums[p][n]) * key_scales_[first + p] * queries.scales[tile + n];
    }
  }

  // Of a run of features. The odd one keeps the runs out of each other's sets of the cache.
  int64_t run_words() const { return (padded_ / A::kCodes + 1) * kRun; }

  // As [run][word][feature of the run], where a word has one feature of neighbouring ranks.
  void pair_values(int64_t features) {
    const int64_t stride = run_words();
    grow(paired_, ceil_div(features, kRun) * stride);
    for (int64_t i = 0; i < padded_; i += A::kCodes) {
      uint32_t* const words = &paired_[i / A::kCodes * kRun];
      const T *first = values_[i], *second = values_[i + A::kCodes - 1];
      const auto place = [&](int64_t d) { return words + d / kRun * stride + d % kRun; };
      int64_t d = 0;
      for (; d + kWidth <= features; d += kWidth) {
        Words both;
        if constexpr (A::kCodes == 1) both = read<Words>(first + d);
        else both = low_halves(first + d) | low_halves(second + d) << 16;
        std::memcpy(place(d), &both, sizeof both);
      }
      for (; d < features; ++d) {
        const Code both[2] = {first[d], second[d]};
        *place(d) = read<uint32_t>(both);
      }
    }
  }

  // For P features from `first`.
  template <int P, int N>
  __attribute__((noinline)) void weigh(int64_t first, const ShareSoftmax<A, N>& softmax, Vec* out) const {
    typename A::Sum sums[P][N] = {};
    const uint32_t* values = &paired_[first / kRun * run_words() + first % kRun];
    for (const Vec *weights = scores_, *end = weights + padded_ / A::kCodes * N; weights < end; weights += N) {
      Words lanes[N];
      UNROLL for (int n = 0; n < N; ++n) lanes[n] = (Words)weights[n];
      add_products<A, 1>(sums, lanes, reinterpret_cast<const Code*>(values));
      values += kRun;
    }
    softmax.add_sums(sums, out);
  }

  int64_t count_, padded_;
  const Code* keys_[kShare];
  const T* values_[kShare];
  float key_scales_[kShare], value_scales_[kShare];
  Buffer<Code> wide_keys_;
  Buffer<uint32_t> paired_;
  Vec scores_[kShare * kTileVectors<A>];  // [rank][vector of the tile]
};

}  // namespace farstage
