// Paged attention, for grouped heads and for a latent cache, over pages and a tree of drafts.
//
// A context is cut into spans of 32 positions, and span s belongs to *share* s % shares. Each share has an online
// softmax of its own, and the shares are merged in order. For a few rows, each share is a block and `MergeShares`
// follows. For a prompt, one block takes every share and merges as it goes. The sums are the same, and depend on
// positions alone.
//
// A warp has 16 queries. A latent or a head of 256 is too wide for one warp's registers, so there kSlices warps have
// the same queries, and each has a slice of the features.
#pragma once

#include "kv_store.h"
#include "passes.h"

namespace farstage {

// Brings spans of one KV head into shared memory as bfloat16, one pass ahead of their use.
template <int kLine, int kEntries>
class SpanLoader {
 public:
  static constexpr int kLinePieces = kLine / kPiece;
  static constexpr int kStride = kLinePieces + 1;  // Odd, so that eight lines use all the banks.
  static constexpr int kStagePieces = kSpan * kStride;
  static constexpr int kSharedBytes = 2 * kStagePieces * sizeof(Words);

  DEVICE SpanLoader(const KvCache& cache, int shared_offset)
      : cache_(cache), stages_(shared_memory<Words>(shared_offset)), line_threads_(blockDim.x / kSpan) {}

  // A pass before its copy starts, so that the copy does not wait for the page table.
  DEVICE void look_up(const Passes& passes, Pass pass) { slot_ = passes.slot(pass, own_line()); }

  // Starts to copy the lines last looked up, with zeros for those that no row sees. Int8 codes go to the second stage.
  DEVICE void start() {
    const int slot = slot_;
    const int64_t line = int64_t(max(slot, 0)) * cache_.kv_heads + blockIdx.y;
    const int pieces = cache_.kv_scales ? kLinePieces / 2 : kLinePieces;
    const Ptr<const Words> from = cast<const Words>(cache_.kv) + line * pieces;
    const Ptr<Words> to = own_line_in(cache_.kv_scales ? 1 : stage_);
    UNROLL_BY(2) for (int piece = own_first_piece(); piece < pieces; piece += line_threads_)
      copy_async(to + piece, from + piece, slot >= 0);
    commit_copies();
    if (cache_.kv_scales)
      UNROLL for (int i = 0; i < kEntries; ++i)
        scales_[i] = slot < 0 ? 0 : load(cache_.kv_scales + (line * kEntries + i));
  }

  // Returns the lines that were started last, once all threads are done with those before. The whole block takes part.
  DEVICE Ptr<const Words> finish() {
    await_copies();
    __syncthreads();
    if (cache_.kv_scales) {
      widen_own_pieces();
      __syncthreads();
      return stages_;
    }
    stage_ = 1 - stage_;
    return stages_ + (1 - stage_) * kStagePieces;
  }

 private:
  DEVICE int own_line() const { return thread_index() / line_threads_; }
  DEVICE int own_first_piece() const { return thread_index() % line_threads_; }
  DEVICE Ptr<Words> own_line_in(int stage) const { return stages_ + (stage * kStagePieces + own_line() * kStride); }

  // A byte in the middle of 32768's bits is 32768 + byte, with no conversion.
  static DEVICE float centred_byte(u32 word, int byte) {
    return as_float(permute_bytes(word, 0x47000000, 0x7404 + 16 * byte)) - 32896.f;
  }

  DEVICE void widen_own_pieces() const {
    UNROLL_BY(1) for (int piece = own_first_piece(); piece < kLinePieces / 2; piece += line_threads_) {
      const Words codes = load(own_line_in(1) + piece);
      const float scale = piece < kLinePieces / 4 ? scales_[0] : scales_[kEntries - 1];
      UNROLL for (int half = 0; half < 2; ++half) {
        Words wide;
        UNROLL for (int i = 0; i < 4; ++i) {
          const u32 word = codes.w[2 * half + i / 2] ^ 0x80808080;
          wide.w[i] = pack_bfloat16(centred_byte(word, i % 2 * 2) * scale, centred_byte(word, i % 2 * 2 + 1) * scale);
        }
        store(own_line_in(0) + (2 * piece + half), wide);
      }
    }
  }

  const KvCache& cache_;
  Ptr<Words> stages_;
  int line_threads_;
  int slot_ = -1;
  int stage_ = 0;  // Where the next copy goes.
  float scales_[kEntries] = {};
};

// A line is a key and then a value of the same size; or only a key, whose first kValue features serve as the value.
template <int kKey, int kValue, int kSlices, bool kOneShare>
struct Attend : Kernel<256> {
  static constexpr bool kLatent = kValue < kKey;
  static constexpr int kWarpQueries = 16;
  static constexpr int kKeySteps = kKey / kSlices / 16;
  static constexpr int kValueOctets = kValue / kSlices / 8;
  static constexpr int kSpanOctets = kSpan / 8;
  using Loader = SpanLoader<kLatent ? kKey : kKey + kValue, kLatent ? 1 : 2>;
  static constexpr int kExchangeOffset = Passes::kSharedBytes + Loader::kSharedBytes;
  using Scores = float[kSpanOctets][4];

  // A lane has two queries, which are its halves: sums[n][0..1] are of the first, and sums[n][2..3] of the second.
  struct Accumulator {
    Softmax softmax[2];
    float sums[kValueOctets][4] = {};
  };

  Rows rows;
  KvCache cache;
  Partials partials;  // Its arrays are for kOneShare. Otherwise a block takes all the shares, and writes y.
  Ptr<const u16> queries;
  Selection selection;
  Ptr<const QueryTile> tiles;  // Unless there is a selection.
  int tile_count;
  int tile_queries;
  int group;
  Ptr<const int> first_visible;  // For each row; or null, for position 0.
  int value_size;
  Ptr<float> y;
  ARGUMENTS(rows, cache, partials, queries, selection, tiles, tile_count, tile_queries, group, first_visible,
            value_size, y)

  dim3 grid() const { return dim3(tile_count, cache.kv_heads, kOneShare ? partials.shares : 1); }
  int threads() const { return tile_queries / kWarpQueries * kSlices * kWarp; }
  int shared_bytes() const { return kExchangeOffset + (kSlices > 1 ? threads() * sizeof(Scores) : 0); }

  DEVICE void run() const {
    const QueryTile tile = selection.block ? tile_of_one_row() : load(tiles + blockIdx.x);
    if (tile.size == 0) return leave_idle();
    if (selection.block) await_inputs();
    const int first_row = tile.first / group;
    const int row_count = (tile.first + tile.size - 1) / group + 1 - first_row;
    const Passes passes(rows, selection, tile.lane, first_row, row_count, partials.shares, kOneShare);
    Pass pass = passes.first();
    if (pass.span < 0) return leave_idle();
    Loader loader(cache, Passes::kSharedBytes);
    loader.look_up(passes, pass);
    // The launch before this one stores the window's own KV, and no other.
    if ((pass.span + 1) * kSpan <= tile.settled) see_earlier_launches();
    else await_inputs();
    loader.start();
    Pass next = passes.after(pass);
    loader.look_up(passes, next);
    await_inputs();

    int own_rows[2];  // Within the tile. A half past the tile's end repeats its last query, and writes nothing.
    UNROLL for (int half = 0; half < 2; ++half) own_rows[half] = own_query(tile, half) / group - first_row;
    Words own_queries[kKeySteps];
    read_queries(tile, own_queries);

    Accumulator share;
    Accumulator total;
    while (pass.span >= 0) {
      const Ptr<const Words> lines = loader.finish();
      if (next.span >= 0) loader.start();
      const Pass after_next = passes.after(next);
      loader.look_up(passes, after_next);

      int last[2];
      UNROLL for (int half = 0; half < 2; ++half) last[half] = passes.last_visible(pass, own_rows[half]);
      const bool sees_any = warp_max(u32(max(last[0], last[1]) >= pass.span * kSpan));
      const bool takes_part = sees_any && first_of_warp() < tile.size;
      Scores scores = {};
      if (takes_part) score(scores, own_queries, lines);
      if constexpr (kSlices > 1) add_slices(scores, takes_part);
      if (takes_part) {
        soften(scores, share, pass.span, first_row, own_rows, last);
        weigh_values(share, scores, lines);
      }
      if (passes.ends_share(pass, next)) {
        UNROLL for (int half = 0; half < 2; ++half) share.softmax[half].weight = quad_sum(share.softmax[half].weight);
        if constexpr (!kOneShare) merge(total, share);
      }
      pass = next;
      next = after_next;
    }
    if constexpr (kOneShare) write_share(tile, share);
    else write_result(tile, total);
  }

 private:
  DEVICE QueryTile tile_of_one_row() const {
    const int row_tiles = ceil_div(group, tile_queries);
    const int row = blockIdx.x / row_tiles;
    const int done = blockIdx.x % row_tiles * tile_queries;
    return {row * group + done, row < load(rows.live) ? min(group - done, tile_queries) : 0, 0, 0};
  }

  static DEVICE int slice() { return warp_index() % kSlices; }
  static DEVICE int first_of_warp() { return warp_index() / kSlices * kWarpQueries; }
  static DEVICE int index_in_tile(int half) { return first_of_warp() + 8 * half + fragment_row(); }
  static DEVICE int own_query(QueryTile tile, int half) { return tile.first + min(index_in_tile(half), tile.size - 1); }

  // Its place among all the heads of all the rows.
  DEVICE int64_t own_head(QueryTile tile, int half) const {
    const int query = own_query(tile, half);
    return (int64_t(query / group) * cache.kv_heads + blockIdx.y) * group + query % group;
  }

  static DEVICE float quad_sum(float x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
  }

  static DEVICE float quad_max(float x) {
    x = fmaxf(x, shuffle_xor(x, 1));
    return fmaxf(x, shuffle_xor(x, 2));
  }

  DEVICE void read_queries(QueryTile tile, Words (&own)[kKeySteps]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int feature = slice() * kKeySteps * 16 + 2 * fragment_column();
      const Ptr<const u16> from = queries + (own_head(tile, half) * kKey + feature);
      UNROLL for (int step = 0; step < kKeySteps; ++step) {
        own[step].w[half] = load_as<u32>(from + 16 * step);
        own[step].w[half + 2] = load_as<u32>(from + (16 * step + 8));
      }
    }
  }

  static DEVICE void score(Scores& scores, const Words (&own_queries)[kKeySteps], Ptr<const Words> lines) {
    const int line = lane_index() % 8 + lane_index() / 16 * 8;
    const Ptr<const Words> keys = lines + (line * Loader::kStride + slice() * kKeySteps * 2 + lane_index() / 8 % 2);
    UNROLL for (int step = 0; step < kKeySteps; ++step)
      UNROLL for (int octet = 0; octet < kSpanOctets; octet += 2) {
        const Words both = load_matrices<false>(keys + (8 * octet * Loader::kStride + 2 * step));
        mma(scores[octet], own_queries[step], both.w[0], both.w[1]);
        mma(scores[octet + 1], own_queries[step], both.w[2], both.w[3]);
      }
  }

  // Every slice gets the sum of all the slices' scores.
  static DEVICE void add_slices(Scores& scores, bool takes_part) {
    const auto place = [](int warp, int octet) {
      return shared_memory<Floats>(kExchangeOffset) + ((warp * kSpanOctets + octet) * kWarp + lane_index());
    };
    if (takes_part)
      UNROLL for (int octet = 0; octet < kSpanOctets; ++octet) {
        const float(&own)[4] = scores[octet];
        store(place(warp_index(), octet), Floats{{own[0], own[1], own[2], own[3]}});
      }
    __syncthreads();
    if (!takes_part) return;
    UNROLL for (int other = 0; other < kSlices; ++other)
      UNROLL for (int octet = 0; octet < kSpanOctets; ++octet) {
        const Floats more = load(place(warp_index() - slice() + other, octet));
        UNROLL for (int i = 0; i < 4; ++i) scores[octet][i] = other ? scores[octet][i] + more.v[i] : more.v[i];
      }
  }

  // Turns scores into weights, and brings the share's sums to their new top. It changes nothing for a query that sees
  // none of the span. Until the share ends, a lane's softmax has only the weight of that lane's own columns.
  DEVICE void soften(Scores& scores, Accumulator& share, int span, int first_row, const int (&own_rows)[2],
                     const int (&last)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int first = first_visible ? load(first_visible + (first_row + own_rows[half])) : 0;
      Softmax& softmax = share.softmax[half];
      float top = softmax.top;
      UNROLL for (int i = 0; i < 2 * kSpanOctets; ++i) {
        const int position = span * kSpan + i / 2 * 8 + 2 * fragment_column() + i % 2;
        float& own = scores[i / 2][2 * half + i % 2];
        if (position < first || position > last[half]) own = -INFINITY;
        top = fmaxf(top, own);
      }
      top = quad_max(top);
      const float fade = fast_exp2(softmax.top - top);
      softmax.top = top;
      softmax.weight *= fade;
      UNROLL for (int i = 0; i < 2 * kSpanOctets; ++i) {
        float& own = scores[i / 2][2 * half + i % 2];
        own = fast_exp2(own - top);
        softmax.weight += own;
      }
      UNROLL for (int i = 0; i < 2 * kValueOctets; ++i) share.sums[i / 2][2 * half + i % 2] *= fade;
    }
  }

  static DEVICE void weigh_values(Accumulator& share, const Scores& weights, Ptr<const Words> lines) {
    const int first_piece = (kLatent ? 0 : kKey / kPiece) + slice() * kValueOctets;
    const Ptr<const Words> values = lines + (lane_index() % 16 * Loader::kStride + first_piece + lane_index() / 16);
    UNROLL for (int step = 0; step < kSpan / 16; ++step) {
      Words left;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float(&own)[4] = weights[2 * step + i / 2];
        left.w[i] = pack_bfloat16(own[i % 2 * 2], own[i % 2 * 2 + 1]);
      }
      UNROLL for (int octet = 0; octet < kValueOctets; octet += 2) {
        const Words both = load_matrices<true>(values + (16 * step * Loader::kStride + octet));
        mma(share.sums[octet], left, both.w[0], both.w[1]);
        mma(share.sums[octet + 1], left, both.w[2], both.w[3]);
      }
    }
  }

  static DEVICE void merge(Accumulator& total, Accumulator& share) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const Merge merge(total.softmax[half], share.softmax[half]);
      UNROLL for (int i = 0; i < 2 * kValueOctets; ++i)
        merge.add(total.sums[i / 2][2 * half + i % 2], share.sums[i / 2][2 * half + i % 2]);
    }
    share = Accumulator{};
  }

  static DEVICE int feature_of(int octet) { return (slice() * kValueOctets + octet) * 8 + 2 * fragment_column(); }

  DEVICE void write_share(QueryTile tile, const Accumulator& share) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= tile.size) continue;
      const int64_t place = own_head(tile, half) * partials.shares + blockIdx.z;
      if (feature_of(0) == 0) store(partials.partial_softmaxes + place, share.softmax[half]);
      UNROLL for (int octet = 0; octet < kValueOctets; ++octet) {
        const FloatPair sums{{share.sums[octet][2 * half], share.sums[octet][2 * half + 1]}};
        store_as(partials.partial_sums + (place * kValue + feature_of(octet)), sums);
      }
    }
  }

  DEVICE void write_result(QueryTile tile, const Accumulator& total) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (index_in_tile(half) >= tile.size) continue;
      const Ptr<float> to = y + own_head(tile, half) * value_size;
      const float inverse = 1 / total.softmax[half].weight;
      UNROLL for (int octet = 0; octet < kValueOctets; ++octet) {
        const FloatPair values{{total.sums[octet][2 * half] * inverse, total.sums[octet][2 * half + 1] * inverse}};
        if (feature_of(octet) < value_size) store_as(to + feature_of(octet), values);
      }
    }
  }
};

}  // namespace farstage
