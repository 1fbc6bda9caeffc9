// A mixture of experts around its products: choosing the experts, gathering their picks, and mixing their outputs.
#pragma once

#include "product.h"

namespace farstage {

// The norm, the router's float32 product and the choice of experts. A warp sums kExperts logits of each of kRows rows,
// in an order that depends on neither number. The last block of those rows to finish then picks their experts.
template <int kRows, int kExperts>
struct Route : Kernel<kLineThreads> {
  static constexpr int kWarps = kLineThreads / kWarp;

  Lines lines;
  Ptr<const int> live;
  int rows;
  Ptr<const float> matrix;  // [experts, hidden]
  Ptr<const float> bias;    // If null, the router takes a softmax, and `scores` holds logits.
  int experts;
  int top_k;  // At most a warp's lanes.
  int normalise;
  float scale;
  Ptr<const int> first_expert;  // If not null, picks are numbered from it, and are -1 outside this device's experts.
  int held_experts;
  Ptr<float> scores;  // [rows, experts], for the last block to read.
  Ptr<int> chosen;
  Ptr<float> weights;
  Ptr<u16> packed;  // If not null, the normalised rows, for the experts to read.
  Ptr<Tile> tiles;  // If not null, a tile for each pick.
  ARGUMENTS(lines, live, rows, matrix, bias, experts, top_k, normalise, scale, first_expert, held_experts, scores,
            chosen, weights, packed, tiles)

  HOST_DEVICE int scoring_blocks() const { return ceil_div(experts, kWarps * kExperts); }
  dim3 grid() const { return dim3(scoring_blocks() + (packed ? 1 : 0), ceil_div(rows, kRows)); }
  int shared_bytes() const { return kReductionBytes + kWarps * experts * sizeof(u64); }

  DEVICE void run() const {
    await_inputs();
    const int first = blockIdx.y * kRows;
    const int count = min(load(live) - first, kRows);
    if (count <= 0) {
      if (tiles && blockIdx.x == 0 && thread_index() < top_k) store(tiles + (first * top_k + thread_index()), Tile{});
      return;
    }
    if (int(blockIdx.x) == scoring_blocks()) {
      for (int64_t row = first; row < first + count; ++row) lines.pack(row, packed + row * packed_size(lines.size));
      return;
    }
    score(first, count);
    if (!is_last_to_finish()) return;
    for (int row = first + warp_index(); row < first + count; row += kWarps) pick(row);
  }

 private:
  DEVICE void score(int first_row, int count) const {
    const int first = (blockIdx.x * kWarps + warp_index()) * kExperts;
    if (first >= experts) return;
    float squares[kRows] = {};
    float sums[kRows][kExperts] = {};
    constexpr int kUnrolled = kRows == 1 ? 8 : 1;
    UNROLL_BY(kUnrolled) for (int i = 4 * lane_index(); i < lines.size; i += 4 * kWarp) {
      const Floats gains = lines.gain ? load_as<Floats>(lines.gain + i) : Floats{{1, 1, 1, 1}};
      Floats own[kExperts];
      UNROLL for (int e = 0; e < kExperts; ++e)
        own[e] = load_as<Floats>(matrix + (min(first + e, experts - 1) * lines.size + i));
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats x = load_as<Floats>(lines.x + ((first_row + min(r, count - 1)) * lines.row_stride + i));
        squares[r] = add_squares(squares[r], x);
        UNROLL for (int j = 0; j < 4; ++j)
          UNROLL for (int e = 0; e < kExperts; ++e) sums[r][e] = fmaf(x.v[j] * gains.v[j], own[e].v[j], sums[r][e]);
      }
    }

    float logit = 0;  // Lane r * kExperts + e keeps that of row r and expert e.
    UNROLL for (int r = 0; r < kRows; ++r) {
      const float factor = lines.gain ? rsqrtf(warp_sum(squares[r]) / lines.size + lines.epsilon) : 1;
      UNROLL for (int e = 0; e < kExperts; ++e) {
        const float sum = warp_sum(sums[r][e]);
        if (lane_index() == r * kExperts + e) logit = sum * factor;
      }
    }
    const int r = lane_index() / kExperts;
    const int expert = first + lane_index() % kExperts;
    const float value = bias ? 1 / (1 + expf(-logit)) : logit;
    if (r < count && expert < experts) store(scores + ((first_row + r) * experts + expert), value);
  }

  // Each layer's routing needs the layer before it, so no two launches use the counters at once.
  DEVICE bool is_last_to_finish() const {
    fence();
    __syncthreads();
    const Ptr<u32> ticket = shared_memory<u32>();
    if (thread_index() == 0) store(ticket, take_ticket(blockIdx.y, scoring_blocks()));
    __syncthreads();
    fence();
    return int(load(ticket)) == scoring_blocks() - 1;
  }

  // One warp. Lane k ends with pick k.
  DEVICE void pick(int row) const {
    const Ptr<const float> own_scores = scores + row * experts;
    const Ptr<u64> keys = shared_memory<u64>(kReductionBytes) + warp_index() * experts;
    UNROLL_BY(4) for (int expert = lane_index(); expert < experts; expert += kWarp)
      store(keys + expert, ranking_key(load_from_l2(own_scores + expert) + (bias ? load(bias + expert) : 0), expert));

    int own = 0;
    u64 last = 0;
    float top = 0;
    UNROLL_BY(1) for (int k = 0; k < top_k; ++k) {
      u64 best = 0;
      UNROLL_BY(4) for (int expert = lane_index(); expert < experts; expert += kWarp) {
        const u64 key = load(keys + expert);
        if (key > best && (k == 0 || key < last)) best = key;
      }
      last = warp_max(best);
      if (k == 0) top = score_of(last);
      if (lane_index() == k) own = index_of(last);
    }

    const bool has_pick = lane_index() < top_k;
    float weight = has_pick ? load_from_l2(own_scores + own) : 0;
    if (!bias && has_pick) weight = expf(weight - top);
    float total = 1;
    if (normalise) total = warp_sum(weight) + 1e-20f;
    else if (!bias) total = softmax_total(own_scores, top);
    if (!has_pick) return;
    if (first_expert) own -= load(first_expert);
    const bool is_held = own >= 0 && own < held_experts;
    const int place = row * top_k + lane_index();
    store(chosen + place, is_held ? own : -1);
    store(weights + place, weight / total * scale);
    if (tiles) store(tiles + place, is_held ? Tile{own, 1, place, 0} : Tile{});
  }

  // One warp.
  DEVICE float softmax_total(Ptr<const float> logits, float top) const {
    float total = 0;
    for (int expert = lane_index(); expert < experts; expert += kWarp)
      total += expf(load_from_l2(logits + expert) - top);
    return warp_sum(total);
  }
};

// Gathers the picks of each expert into tiles, so that its weights are read once. It is one block. The atomics decide
// only where in a tile a pick sits, which changes no result.
struct GroupPicks : Kernel<1024> {
  Ptr<const int> live;
  Ptr<const int> chosen;
  int top_k;
  int experts;
  int tile_lines;
  int tile_count;
  Ptr<Tile> tiles;
  Ptr<int> order;
  ARGUMENTS(live, chosen, top_k, experts, tile_lines, tile_count, tiles, order)

  dim3 grid() const { return dim3(1); }
  int threads() const { return std::min(kThreads, round_up(tile_count, kWarp)); }
  int shared_bytes() const { return (experts + 2) * sizeof(int); }

  DEVICE void run() const {
    const Ptr<int> counts = shared_memory<int>();  // Later, where each expert's next pick goes in `order`.
    const Ptr<int> picks_placed = counts + experts;
    const Ptr<int> tiles_placed = picks_placed + 1;
    for (int i = thread_index(); i < experts + 2; i += blockDim.x) store(counts + i, 0);
    __syncthreads();
    await_inputs();
    const int picks = load(live) * top_k;
    for (int pick = thread_index(); pick < picks; pick += blockDim.x)
      if (const int expert = load(chosen + pick); expert >= 0) atomic_add(counts + expert, 1);
    __syncthreads();

    for (int expert = thread_index(); expert < experts; expert += blockDim.x) {
      const int count = load(counts + expert);
      const int first = atomic_add(picks_placed, count);
      int tile = atomic_add(tiles_placed, ceil_div(count, tile_lines));
      for (int done = 0; done < count; done += tile_lines)
        store(tiles + tile++, Tile{expert, min(count - done, tile_lines), first + done, 0});
      store(counts + expert, first);
    }
    __syncthreads();

    for (int tile = load(tiles_placed) + thread_index(); tile < tile_count; tile += blockDim.x)
      store(tiles + tile, Tile{});
    for (int pick = thread_index(); pick < picks; pick += blockDim.x)
      if (const int expert = load(chosen + pick); expert >= 0) store(order + atomic_add(counts + expert, 1), pick);
  }
};

// y = residual + (the picks' outputs, weighted and added in order, + the shared expert's). A thread has four features.
struct MixExperts : Kernel<64> {
  Ptr<const int> live;
  int rows;
  int hidden;
  int top_k;
  Ptr<const int> chosen;
  Ptr<const float> weights;
  Ptr<const float> outputs;
  Ptr<const float> shared;
  Ptr<const float> residual;
  Ptr<float> y;
  ARGUMENTS(live, rows, hidden, top_k, chosen, weights, outputs, shared, residual, y)

  dim3 grid() const { return dim3(ceil_div(hidden, 4 * kThreads), rows); }

  DEVICE void run() const {
    await_inputs();
    const int64_t row = blockIdx.y;
    const int feature = 4 * (blockIdx.x * kThreads + thread_index());
    if (row >= load(live) || feature >= hidden) return;
    Floats total = {};
    UNROLL_BY(4) for (int64_t pick = row * top_k; pick < (row + 1) * top_k; ++pick) {
      const Floats output = load_as<Floats>(outputs + (pick * hidden + feature));
      const float weight = load(weights + pick);
      const bool is_held = load(chosen + pick) >= 0;  // Otherwise nothing has written its output.
      UNROLL for (int i = 0; i < 4; ++i) total.v[i] = is_held ? fmaf(weight, output.v[i], total.v[i]) : total.v[i];
    }
    const int64_t place = row * hidden + feature;
    if (shared) add(total, shared + place);
    if (residual) add(total, residual + place);
    store_as(y + place, total);
  }

 private:
  static DEVICE void add(Floats& total, Ptr<const float> from) {
    const Floats more = load_as<Floats>(from);
    UNROLL for (int i = 0; i < 4; ++i) total.v[i] += more.v[i];
  }
};

}  // namespace farstage
