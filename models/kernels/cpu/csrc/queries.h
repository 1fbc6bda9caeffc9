// A *group* is some neighbouring queries of one lane of the batch and one KV head. They share each pass over the
// context. A query has a SIMD lane to itself, so every sum of attention is a sum of vectors, in order of position.
#pragma once

#include <vector>

#include "kv_pool.h"
#include "rowwise.h"
#include "word_products.h"

namespace farstage {

constexpr int kGroupQueries = 96;
constexpr int kShare = 256;        // Positions that have a softmax of their own.
constexpr float kLowest = -1e30f;  // Finite, so that a query that has seen nothing yet makes no NaN.

// A window's projections: each row holds its query heads, then its key heads, then any value heads.
struct Heads {
  const float *qkv, *cos_sin;
  int64_t query_heads, kv_heads, all_heads, size, pairs;
  float scale;

  int64_t sharing() const { return query_heads / kv_heads; }
  const float* at(int64_t row, int64_t head) const { return qkv + (row * all_heads + head) * size; }
  void rotated(int64_t row, int64_t head, float* out) const {
    rotate(at(row, head), cos_sin + 2 * row * pairs, pairs, size, out);
  }
};

struct Group {
  int64_t head;
  int64_t first, count;  // Of the KV head's queries, row by row.
  int64_t first_share, end_share;

  int64_t vectors() const { return ceil_div(count, kWidth); }
  int64_t work() const { return vectors() * (end_share - first_share); }
};

// A *tile* is up to so many of a group's vectors. Whatever is kept by feature is laid out as [tile][feature][vector].
template <class A>
constexpr int kTileVectors = A::kSums == 24 ? 3 : 2;

// What some shares of the context give a group. Scores are in units of ln(2).
struct Attended {
  std::vector<Vec> tops, totals;  // The greatest score, and the sum of 2^(score - top).
  std::vector<Vec> sums;          // Of the values, with those weights.

  void resize(int64_t vectors, int64_t features) {
    tops.resize(vectors), totals.resize(vectors), sums.resize(vectors * features);
  }

  void clear() {
    std::fill(tops.begin(), tops.end(), splat(kLowest));
    std::fill(totals.begin(), totals.end(), Vec{});
    std::fill(sums.begin(), sums.end(), Vec{});
  }
};

// Adds one share's softmax to a total, and then its sums. A share of which a query saw nothing changes no bit.
struct Merge {
  Vec of_total, of_share;

  Merge() = default;
  INLINE Merge(Vec& top, Vec& total, Vec share_top, Vec share_total) {
    const Vec both = max(top, share_top);
    of_total = exp2_up_to_0(top - both);
    of_share = exp2_up_to_0(share_top - both);
    top = both;
    add(total, share_total);
  }

  INLINE void add(Vec& total, Vec share) const { total = fma(share, of_share, total * of_total); }
};

template <class A>
struct Queries {
  Group group;
  int64_t words;  // In one query.
  std::vector<Words> codes;
  std::vector<Vec> scales;
  std::vector<Ints> begins, ends;  // Of the positions that each query reads in its lane's pages.
  Attended attended;

  void prepare(const Group& own, const Heads& heads, const Rows& rows, int64_t value_size) {
    using Code = typename A::Code;
    group = own;
    words = ceil_div(heads.size, A::kCodes);
    const int64_t vectors = group.vectors();
    codes.assign(vectors * words, Words{});
    scales.assign(vectors, Vec{}), begins.assign(vectors, Ints{}), ends.assign(vectors, Ints{});
    attended.resize(vectors, value_size);
    attended.clear();
    std::vector<float> line(round_up(heads.size, kWidth));
    for_each_query(heads, [&](int64_t row, int64_t head, const Place& place) {
      heads.rotated(row, head, line.data());
      const int64_t vector = place.tile + place.vector;
      scales[vector][place.lane] = encode<Code>(line.data(), heads.size) * heads.scale * 1.44269504f;
      begins[vector][place.lane] = rows.first(row);
      ends[vector][place.lane] = std::min<int64_t>(rows.paged[row], rows.length(row));
      for (int64_t word = 0; word < words; ++word) {
        Code packed[A::kCodes];
        UNROLL for (int i = 0; i < A::kCodes; ++i) packed[i] = Code(line[word * A::kCodes + i]);
        codes[place.of(word, words)][place.lane] = read<uint32_t>(packed);
      }
    });
  }

  void write(const Heads& heads, int64_t value_size, float* y) const {
    for_each_query(heads, [&](int64_t row, int64_t head, const Place& place) {
      const float inverse = 1 / attended.totals[place.tile + place.vector][place.lane];
      float* out = y + (row * heads.query_heads + head) * value_size;
      for (int64_t d = 0; d < value_size; ++d) out[d] = attended.sums[place.of(d, value_size)][place.lane] * inverse;
    });
  }

 private:
  struct Place {
    int64_t tile, tile_size, vector, lane;  // The first two count vectors, and the third is within the tile.

    int64_t of(int64_t feature, int64_t features) const { return tile * features + feature * tile_size + vector; }
  };

  template <class Use>
  void for_each_query(const Heads& heads, Use use) const {
    for_spans(group.vectors(), kTileVectors<A>, [&](int64_t tile, int64_t size) {
      for (int64_t index = tile * kWidth; index < std::min(group.count, (tile + size) * kWidth); ++index) {
        const int64_t query = group.first + index;
        const Place place{tile, size, index / kWidth - tile, index % kWidth};
        use(query / heads.sharing(), group.head * heads.sharing() + query % heads.sharing(), place);
      }
    });
  }
};

}  // namespace farstage
