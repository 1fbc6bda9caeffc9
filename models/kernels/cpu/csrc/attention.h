// Paged attention for rows that may branch.
//
// A page stores keys as [size][slot], so that one vector scores many positions, and values as
// [slot][size]. A branch's slots are first copied into private pages, in position order; from there
// a row is computed by the same sums wherever its ancestors were stored. A latent pool has no values:
// the last features of its keys serve. An int8 pool has a scale for each key and each value.
#pragma once

#include <vector>

#include "rows.h"
#include "rowwise.h"

namespace farstage {

constexpr int kTileQueries = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kTileSpan = kTileVectors * kWidth;
constexpr int kTaskQueries = 24;  // Neighbouring rows share each pass over the pages, up to this many heads.
constexpr int kBlock = 128;       // Positions whose values stay in cache while every query uses them.

template <class T>
struct Pool {  // One layer's pages.
  T *keys, *values;
  int64_t heads, size, latent = 0;
  float* scales = nullptr;

  int64_t value_size() const { return latent ? latent : size; }
  float& scale(int64_t slot, int64_t head, bool of_value) const {
    return latent ? scales[slot * heads + head] : scales[2 * (slot * heads + head) + of_value];
  }
  int64_t offset(int64_t page, int64_t head) const { return (page * heads + head) * size * kPage; }
  T* key(int64_t slot, int64_t head) const { return keys + offset(slot / kPage, head) + slot % kPage; }
  T* value(int64_t slot, int64_t head) const { return values + offset(slot / kPage, head) + slot % kPage * size; }
};

// One KV head's pages as one row sees them.
template <class T>
struct Context {
  std::vector<const T*> keys, values;
  std::vector<T> private_keys, private_values;
  std::vector<float> key_scales, value_scales;

  void gather(const Pool<T>& pool, const Rows& rows, int64_t row, int64_t head) {
    const int64_t length = rows.length(row), pages = ceil_div(length, kPage);
    const int64_t shared = rows.branches(row) ? rows.paged[row] / kPage : pages;
    private_keys.resize((pages - shared) * pool.size * kPage);
    private_values.resize(private_keys.size());
    const Pool<T> tail{private_keys.data(), private_values.data(), 1, pool.size};
    for (int64_t position = shared * kPage; position < length; ++position) {
      const int64_t from = rows.slot(row, position), to = position - shared * kPage;
      for (int64_t d = 0; d < pool.size; ++d) tail.key(to, 0)[d * kPage] = pool.key(from, head)[d * kPage];
      if (!pool.latent) std::copy_n(pool.value(from, head), pool.size, tail.value(to, 0));
    }
    keys.clear();
    values.clear();
    for (int64_t page = 0; page < pages; ++page) {
      const int64_t slot = int64_t(page < shared ? rows.pages(row)[page] : page - shared) * kPage;
      keys.push_back(page < shared ? pool.key(slot, head) : tail.key(slot, 0));
      if (!pool.latent) values.push_back(page < shared ? pool.value(slot, head) : tail.value(slot, 0));
    }
    // Tiles and prefetches run past the end; what they find there is never used.
    keys.resize(pages + 2 * ceil_div(kTileSpan, kPage), keys.back());
    if (!pool.latent) values.push_back(values.back());
    key_scales.resize(pool.scales ? length : 0), value_scales.resize(key_scales.size());
    for (size_t position = 0; position < key_scales.size(); ++position) {
      key_scales[position] = pool.scale(rows.slot(row, position), head, false);
      value_scales[position] = pool.scale(rows.slot(row, position), head, true);
    }
  }
};

template <int R, class T>
__attribute__((noinline)) void score_tile(const Context<T>& context, int64_t size, const float* const* queries,
                                          int64_t start, float* const* scores) {
  const T *keys[kTileVectors], *next[kTileVectors];
  UNROLL for (int n = 0; n < kTileVectors; ++n) {
    const int64_t position = start + n * kWidth;
    keys[n] = context.keys[position / kPage] + position % kPage;
    next[n] = context.keys[(position + kTileSpan) / kPage];
  }
  Vec sums[R][kTileVectors] = {};
  accumulate(sums, queries, 0, size, [&](int64_t d, Vec* columns) {
    UNROLL for (int n = 0; n < kTileVectors; ++n) {
      if (n * kWidth % kPage == 0) __builtin_prefetch(next[n] + d * kPage, 0, 2);
      columns[n] = load(keys[n] + d * kPage);
    }
  });
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int n = 0; n < kTileVectors; ++n) store(scores[r] + start + n * kWidth, sums[r][n]);
}

// Turns scores into unnormalised weights in place, and returns their sum.
inline float exponentiate(float* scores, int64_t length, float scale) {
  const int64_t padded = round_up(length, kWidth);
  std::fill(scores + length, scores + padded, -INFINITY);
  const float top = largest(scores, padded);
  Vec total = {};
  for (int64_t i = 0; i < padded; i += kWidth) {
    const Vec weight = exp((load(scores + i) - top) * scale);
    store(scores + i, weight);
    total += weight;
  }
  return sum(total);
}

// Adds the weighted values of positions [begin, end) to N vectors of R outputs, from dimension `first`.
template <int R, int N, class T>
__attribute__((noinline)) void weigh_tile(const Context<T>& context, int64_t size, const float* const* weights,
                                          int64_t begin, int64_t end, int64_t first, float* const* out) {
  const int64_t left = N == 1 ? size - first : kWidth;  // Only a lone vector can be cut short.
  Vec sums[R][N];
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int n = 0; n < N; ++n) sums[r][n] = load_some(out[r] + first + n * kWidth, left);
  accumulate(sums, weights, begin, end, [&](uint64_t position, Vec* columns) {
    const int64_t offset = position % kPage * size + first;
    const T *values = context.values[position / kPage] + offset, *next = context.values[position / kPage + 1] + offset;
    UNROLL for (int n = 0; n < N; ++n) {
      if (n * kWidth * sizeof(T) % 64 == 0) __builtin_prefetch(next + n * kWidth, 0, 2);
      columns[n] = load_some(values + n * kWidth, left);
    }
  });
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int n = 0; n < N; ++n) store_some(out[r] + first + n * kWidth, sums[r][n], left);
}

template <class T>
void weigh(const Context<T>& context, int64_t size, const float* const* weights, int64_t queries, int64_t begin,
           int64_t end, float* const* out) {
  for (int64_t start = begin; start < end; start += kBlock) {
    const int64_t stop = std::min(end, start + kBlock);
    for_tiles<kTileQueries>(queries, [&](int64_t q, auto tile) {
      constexpr int R = decltype(tile)::value;
      int64_t d = 0;
      for (; d + kTileSpan <= size; d += kTileSpan)
        weigh_tile<R, kTileVectors>(context, size, weights + q, start, stop, d, out + q);
      for (; d < size; d += kWidth) weigh_tile<R, 1>(context, size, weights + q, start, stop, d, out + q);
    });
  }
}

// Weighs N features of latent keys, from feature `first`, for R queries of one row. Lanes run over positions.
template <int R, int N, class T>
__attribute__((noinline)) void weigh_latent_tile(const Context<T>& context, const float* const* weights, int64_t begin,
                                                 int64_t end, int64_t first, float* const* out, int64_t place) {
  Ints lanes;
  for (int i = 0; i < kWidth; ++i) lanes[i] = i;
  Vec sums[R][N] = {};
  for (int64_t position = begin; position < end; position += kWidth) {
    const T* keys = context.keys[position / kPage] + first * kPage + position % kPage;
    const Ints real = lanes < int32_t(end - position);  // Past the end there may be another sequence's NaN.
    Vec features[N];
    UNROLL for (int n = 0; n < N; ++n) features[n] = where(real, load(keys + n * kPage), Vec{});
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int n = 0; n < N; ++n) sums[r][n] = fma(load(weights[r] + position), features[n], sums[r][n]);
  }
  for (int r = 0; r < R; ++r)
    for (int n = 0; n < N; ++n) out[r][place + n] += sum(sums[r][n]);
}

template <class T>
void weigh_latent(const Context<T>& context, const Pool<T>& pool, const float* const* weights, int64_t queries,
                  int64_t length, float* const* out) {
  constexpr int64_t kLatentBlock = 8 * kBlock;  // Longer, because each block ends in sums across lanes.
  for (int64_t start = 0; start < length; start += kLatentBlock) {
    for (int64_t d = 0; d < pool.latent; d += kTileVectors) {
      for_tiles<5>(queries, [&](int64_t q, auto tile) {
        weigh_latent_tile<decltype(tile)::value, kTileVectors>(context, weights + q, start, std::min(length, start + kLatentBlock),
                                                               pool.size - pool.latent + d, out + q, d);
      });
    }
  }
}

// A window's projections: each row holds its query heads, then its key heads, then any value heads.
struct Heads {
  const float *qkv, *cos_sin;
  int64_t query_heads, kv_heads, all_heads, size, pairs;
  float scale;

  const float* at(int64_t row, int64_t head) const { return qkv + (row * all_heads + head) * size; }
  void rotated(int64_t row, int64_t head, float* out) const {
    rotate(at(row, head), cos_sin + 2 * row * pairs, pairs, size, out);
  }
};

// Attends with one KV head for rows [first, end), each of which extends the one before.
template <class T>
void attend_run(const Heads& heads, const Pool<T>& pool, const Rows& rows, int64_t first, int64_t end, int64_t head,
                float* y) {
  thread_local Context<T> context;
  thread_local std::vector<float> scratch;
  const int64_t size = heads.size, group = heads.query_heads / heads.kv_heads, count = (end - first) * group;
  const int64_t shortest = rows.length(first), longest = rows.length(end - 1);
  const int64_t stride = round_up(longest, kTileSpan) + size;
  context.gather(pool, rows, end - 1, head);
  if (int64_t(scratch.size()) < count * stride) scratch.resize(count * stride);
  std::vector<float*> queries(count), scores(count), out(count);
  for (int64_t q = 0; q < count; ++q) {
    const int64_t row = first + q / group, query_head = head * group + q % group;
    queries[q] = &scratch[q * stride];
    scores[q] = queries[q] + size;
    out[q] = y + (row * heads.query_heads + query_head) * pool.value_size();
    heads.rotated(row, query_head, queries[q]);
    std::fill_n(out[q], pool.value_size(), 0.f);
  }
  for (int64_t start = 0; start < longest; start += kTileSpan) {
    for_tiles<kTileQueries>(count, [&](int64_t q, auto tile) {
      score_tile<decltype(tile)::value>(context, size, &queries[q], start, &scores[q]);
    });
  }
  std::vector<float> totals(count);
  for (int64_t q = 0; q < count; ++q) {
    const int64_t length = rows.length(first + q / group);
    for (int64_t i = 0; pool.scales && i < length; ++i) scores[q][i] *= context.key_scales[i];
    if (rows.first_visible) std::fill_n(scores[q], rows.first_visible[first + q / group], -INFINITY);
    totals[q] = exponentiate(scores[q], length, heads.scale);
    for (int64_t i = 0; pool.scales && i < length; ++i) scores[q][i] *= context.value_scales[i];
  }
  if (!pool.latent) weigh(context, size, scores.data(), count, 0, shortest, out.data());
  for (int64_t q = 0; q < count; q += group) {
    const int64_t length = rows.length(first + q / group);
    if (pool.latent) weigh_latent(context, pool, &scores[q], group, length, &out[q]);
    else weigh(context, size, &scores[q], group, shortest, length, &out[q]);
  }
  for (int64_t q = 0; q < count; ++q)
    for (int64_t d = 0; d < pool.value_size(); ++d) out[q][d] /= totals[q];
}

// Stores one key or value, its features `stride` apart.
template <class T>
void keep(const float* features, int64_t size, T* to, int64_t stride, float* scale) {
  if constexpr (std::is_same_v<T, int8_t>) {
    float top = 0;
    for (int64_t d = 0; d < size; ++d) top = std::isnan(top) || top > std::abs(features[d]) ? top : std::abs(features[d]);
    *scale = top / 127;
    for (int64_t d = 0; d < size; ++d) narrow(features[d] / (*scale > 0 ? *scale : 1), to + d * stride);
  } else {
    for (int64_t d = 0; d < size; ++d) narrow(features[d], to + d * stride);
  }
}

// Rotates and stores each row's key and value, then attends.
template <class T>
void attention(const Heads& heads, const Pool<T>& pool, const Rows& rows, float* y) {
  parallel_rows(pool.heads, 8 * rows.count * pool.size + 1, [&](int64_t head) {
    std::vector<float> key(pool.size);
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t slot = rows.slot(row, rows.positions[row]);
      const auto scale = [&](bool of_value) { return pool.scales ? &pool.scale(slot, head, of_value) : nullptr; };
      heads.rotated(row, heads.query_heads + head, key.data());
      keep(key.data(), pool.size, pool.key(slot, head), kPage, scale(false));
      if (pool.latent) continue;
      keep(heads.at(row, heads.query_heads + pool.heads + head), pool.size, pool.value(slot, head), 1, scale(true));
    }
  });
  const int64_t most = std::max<int64_t>(1, kTaskQueries * heads.kv_heads / heads.query_heads);
  std::vector<int64_t> starts;
  for (int64_t row = 0; row < rows.count; ++row) {
    const bool extends = row > 0 && rows.lanes[row] == rows.lanes[row - 1] && !rows.branches(row) &&
                         !rows.branches(row - 1) && rows.positions[row] == rows.positions[row - 1] + 1;
    if (!extends || row - starts.back() == most) starts.push_back(row);
  }
  const int64_t runs = starts.size();
  starts.push_back(rows.count);
  int64_t attended = 0;
  for (int64_t row = 0; row < rows.count; ++row) attended += rows.length(row);
  parallel_products(runs * pool.heads, 2 * attended * heads.query_heads * pool.size, [&](int64_t task) {
    attend_run(heads, pool, rows, starts[task % runs], starts[task % runs + 1], task / runs, y);
  });
}

}  // namespace farstage
