// Attention of one group over one share of its context: two matrix products, with a softmax between them.
#pragma once

#include "share_pages.h"

namespace farstage {

// So that no sum of weights times codes can overflow, even once each weight is rounded up.
constexpr float kWeightsTotal = 65000, kLargestWeight = 32767;

// Asks for the lines of some pages, one at each call.
template <class T>
class Prefetcher {
 public:
  Prefetcher(const T* const* pages, int64_t count, int64_t size) : pages_(pages), left_(count), size_(size) {}

  INLINE void next() {
    if (at_ >= end_) {
      if (left_ <= 0) return;
      --left_, at_ = *pages_++, end_ = at_ + size_ * kPage;
    }
    __builtin_prefetch(at_, 0, 2);
    at_ += 64 / sizeof(T);
  }

 private:
  const T* const* pages_;
  int64_t left_, size_;
  const T *at_ = nullptr, *end_ = nullptr;
};

// One thread's.
template <class T>
class Share {
 public:
  using A = WordsFor<T>;
  using Code = typename A::Code;

  // The result is merged into `into`, or else replaces what it holds.
  void attend(const Pool<T>& pool, const Rows& rows, int64_t sharing, const Queries<A>& queries, int64_t share,
              Attended& into, bool merges) {
    pages_.find(pool, rows, queries.group, sharing, share);
    const int64_t count = pages_.keys.size(), vectors = queries.group.vectors();
    const bool has_one_tile = vectors <= kTileVectors<A>;
    const int64_t page_codes = queries.words * A::kCodes * kPage;
    grow(packed_keys_, (has_one_tile ? 1 : count) * page_codes);
    grow(scores_, count * kPage * kTileVectors<A>);
    keys_.resize(count), values_.resize(count);
    if (std::is_same_v<T, int8_t>) grow(wide_values_, count * pool.value_size() * kPage);

    for_tiles<kTileVectors<A>>(vectors, [&](int64_t tile, auto size) {
      constexpr int N = decltype(size)::value;
      for (int64_t page = 0; page < count; ++page) {
        // Memory is read during the first tile's scores and the last tile's values.
        const T* ahead = pool.latent ? pages_.keys[std::min(page + 1, count - 1)].codes : pages_.values[page].codes;
        if (tile == 0) keys_[page] = pack_keys(page, pool.size, &packed_keys_[has_one_tile ? 0 : page * page_codes]);
        score<N>(queries, tile, page, ahead);
      }
      if (tile == 0) find_values(pool);
      Vec tops[N], totals[N], units[N];
      soften<N>(count * kPage, tops, totals, units);
      Merge merge[N];
      UNROLL for (int n = 0; n < N; ++n) {
        if (merges) merge[n] = Merge(into.tops[tile + n], into.totals[tile + n], tops[n], totals[n]);
        else into.tops[tile + n] = tops[n], into.totals[tile + n] = totals[n];
      }
      const bool prefetches = tile + N == vectors;
      Prefetcher<T> next(pages_.next_keys.data(), prefetches ? pages_.next_keys.size() : 0, pool.size);
      const int64_t features = pool.value_size();
      Vec* sums = &into.sums[tile * features];
      constexpr int P = kAtOnce<N>;
      int64_t d = 0;
      for (; d + P <= features; d += P) weigh<P, N>(d, units, merges ? merge : nullptr, sums + d * N, next);
      for (; d < features; ++d) weigh<1, N>(d, units, merges ? merge : nullptr, sums + d * N, next);
    });
  }

 private:
  // The positions that a tile of N vectors is scored against at once, and the features that it weighs.
  template <int N>
  static constexpr int kAtOnce = A::kSums / N >= 16 ? 16 : A::kSums / N >= 8 ? 8 : 4;
  static constexpr int kPageWords = kPage / A::kCodes;  // Of one feature.

  template <class Vector>
  static void grow(Vector& vector, size_t size) {
    vector.resize(std::max(vector.size(), size));
  }

  // As [word][slot], where a word has neighbouring features.
  const Code* pack_keys(int64_t page, int64_t size, Code* to) const {
    const T* from = pages_.keys[page].codes;
    if constexpr (A::kCodes == 1) {
      return from;
    } else {
      for (int64_t d = 0; d < size; d += 2) {
        const T* second = from + std::min(d + 1, size - 1) * kPage;  // Past an odd size, a query has zero.
        UNROLL for (int slot = 0; slot < kPage; slot += kWidth) {
          const Words both = low_halves(from + d * kPage + slot) | low_halves(second + slot) << 16;
          std::memcpy(to + d * kPage + 2 * slot, &both, sizeof both);
        }
      }
      return to;
    }
  }

  static INLINE Words low_halves(const int16_t* from) { return load_words(reinterpret_cast<const uint16_t*>(from)); }
  static INLINE Words low_halves(const int8_t* from) { return (Words)load_ints(from) & 0xffff; }

  void find_values(const Pool<T>& pool) {
    const int64_t size = pool.value_size() * kPage;
    for (size_t page = 0; page < values_.size(); ++page) {
      const T* from = pages_.values[page].codes + pool.size * kPage - size;
      if constexpr (std::is_same_v<T, Code>) values_[page] = from;
      else values_[page] = std::copy_n(from, size, &wide_values_[page * size]) - size;
    }
  }

  template <int N>
  __attribute__((noinline)) void score(const Queries<A>& queries, int64_t tile, int64_t page, const T* ahead) {
    constexpr int P = kAtOnce<N>;
    const Words* lanes = &queries.codes[tile * queries.words];
    const float* key_scales = pages_.keys[page].scales;
    Vec* scores = &scores_[page * kPage * N];
    for (int first = 0; first < kPage; first += P) {
      typename A::Sum sums[P][N] = {};
      const Code* keys = keys_[page] + first * A::kCodes;
      for (int64_t word = 0, words = queries.words; word < words; ++word, ahead += P * A::kCodes) {
        __builtin_prefetch(ahead, 0, 2);
        add_products<A, 1>(sums, lanes + word * N, keys + word * kPage * A::kCodes);
      }
      UNROLL for (int p = 0; p < P; ++p)
        UNROLL for (int n = 0; n < N; ++n)
          scores[(first + p) * N + n] = A::floats(sums[p][n]) * key_scales[first + p] * queries.scales[tile + n];
    }
    for (int n = 0; n < N; ++n)
      pages_.hide(page, tile + n, queries.begins[tile + n], queries.ends[tile + n], scores + n, N);
  }

  // Turns the scores into the words of their weights, each times its value's scale. One of those is worth `units`.
  template <int N>
  __attribute__((noinline)) void soften(int64_t count, Vec (&tops)[N], Vec (&totals)[N], Vec (&units)[N]) {
    Vec* scores = scores_.data();
    Vec top[N], total[N] = {}, weighed[N] = {}, heaviest[N] = {};
    UNROLL for (int n = 0; n < N; ++n) top[n] = splat(kLowest);
    for (int64_t i = 0; i < count; i += 2)
      UNROLL for (int n = 0; n < N; ++n) top[n] = max(max(scores[i * N + n], scores[(i + 1) * N + n]), top[n]);
    for (int64_t i = 0; i < count; ++i) {
      const float scale = pages_.values[i / kPage].scales[i % kPage];
      UNROLL for (int n = 0; n < N; ++n) {
        const Vec weight = exp2_up_to_0(scores[i * N + n] - top[n]);
        const Vec scaled = weight > 0 ? weight * scale : Vec{};
        total[n] += weight, weighed[n] += scaled, heaviest[n] = max(scaled, heaviest[n]);
        scores[i * N + n] = scaled;
      }
    }
    Vec inverse[N];
    UNROLL for (int n = 0; n < N; ++n) {
      tops[n] = top[n], totals[n] = total[n];
      units[n] = A::kCodes == 1 ? splat(1) : max(heaviest[n] / kLargestWeight, weighed[n] / kWeightsTotal) + 1e-35f;
      inverse[n] = 1 / units[n];
    }
    if (A::kCodes == 1) return;
    const auto code = [&](int64_t i, int n) { return (Words)fma(scores[i * N + n], inverse[n], splat(kRounder)); };
    for (int64_t i = 0; i < count; i += 2)
      UNROLL for (int n = 0; n < N; ++n) scores[i / 2 * N + n] = (Vec)((code(i, n) & 0xffff) | code(i + 1, n) << 16);
  }

  // For P features from `first`.
  template <int P, int N>
  __attribute__((noinline)) void weigh(int64_t first, const Vec (&units)[N], const Merge* merge, Vec* out,
                                       Prefetcher<T>& prefetcher) {
    typename A::Sum sums[P][N] = {};
    Prefetcher<T> next = prefetcher;
    const Vec* weights = scores_.data();
    for (const Code* values : values_) {
      for (int line = 0; line <= P * kPage * int(sizeof(T)) / 64; ++line) next.next();
      _Pragma("GCC unroll 1") for (int word = 0; word < kPageWords; ++word, weights += N) {
        Words lanes[N];
        UNROLL for (int n = 0; n < N; ++n) lanes[n] = (Words)weights[n];
        add_products<A, kPageWords>(sums, lanes, values + first * kPage + word * A::kCodes);
      }
    }
    prefetcher = next;
    UNROLL for (int p = 0; p < P; ++p)
      UNROLL for (int n = 0; n < N; ++n) {
        const Vec own = A::floats(sums[p][n]) * units[n];
        if (merge) merge[n].add(out[p * N + n], own);
        else out[p * N + n] = own;
      }
  }

  SharePages<T> pages_;
  std::vector<const Code*> keys_, values_;
  Buffer<Code> packed_keys_, wide_values_;
  std::vector<Vec> scores_;  // [position][vector of the tile]
};

}  // namespace farstage
