// Attention of one group over one share of its context: two matrix products, with a softmax between them.
#pragma once

#include "share_pages.h"
#include "share_softmax.h"

namespace farstage {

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

  // A group has neighbouring rows of one lane, and its shares are of positions.
  static bool groups_rows(const Rows& rows, int64_t row, int64_t other) { return rows.lanes[row] == rows.lanes[other]; }
  static int64_t first_share(const Rows& rows, int64_t row) { return rows.first(row) / kShare; }
  static int64_t end_share(const Rows& rows, int64_t row) { return ceil_div(rows.length(row), kShare); }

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
        Code* const room = &packed_keys_[has_one_tile ? 0 : page * page_codes];
        if (tile == 0) keys_[page] = pack_keys(pages_.keys[page].codes, pool.size, room);
        score<N>(queries, tile, page, ahead);
      }
      if (tile == 0) find_values(pool);
      ShareSoftmax<A, N> softmax(scores_.data(), count * kPage,
                                 [&](int64_t i) { return pages_.values[i / kPage].scales[i % kPage]; });
      softmax.join(into, tile, merges);
      const bool prefetches = tile + N == vectors;
      Prefetcher<T> next(pages_.next_keys.data(), prefetches ? pages_.next_keys.size() : 0, pool.size);
      const int64_t features = pool.value_size();
      Vec* sums = &into.sums[tile * features];
      constexpr int P = kAtOnce<A, N>;
      int64_t d = 0;
      for (; d + P <= features; d += P) weigh<P, N>(d, softmax, sums + d * N, next);
      for (; d < features; ++d) weigh<1, N>(d, softmax, sums + d * N, next);
    });
  }

 private:
  static constexpr int kPageWords = kPage / A::kCodes;  // Of one feature.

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
    constexpr int P = kAtOnce<A, N>;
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

  // For P features from `first`.
  template <int P, int N>
  __attribute__((noinline)) void weigh(int64_t first, const ShareSoftmax<A, N>& softmax, Vec* out,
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
    softmax.add_sums(sums, out);
  }

  SharePages<T> pages_;
  std::vector<const Code*> keys_, values_;
  Buffer<Code> packed_keys_, wide_values_;
  std::vector<Vec> scores_;  // [position][vector of the tile]
};

}  // namespace farstage
