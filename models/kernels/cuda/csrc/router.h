// The router: a float32 product that scores every expert, and each row's choice among them.
#pragma once

#include "activations.h"

namespace farstage {

// A block has kRows rows and kExperts experts, and its threads share the inputs. The order of a sum depends on neither
// number. It takes the norm too, and with `packed`, kRows more blocks write the normalised rows for the experts.
template <int kRows, int kExperts>
struct ScoreExperts : Kernel<kLineThreads, kRows == 1 ? 3 : kExperts == 2 ? 2 : 1> {
  static constexpr int kWarps = kLineThreads / kWarp;
  static constexpr int kSums = kExperts + 1;  // Of a row: its logits, and then its squares.

  Lines lines;
  Ptr<const int> live;
  int rows;
  Ptr<const float> matrix;  // [experts, hidden]
  Ptr<const float> bias;    // If null, the router takes a softmax, and `scores` holds logits.
  int experts;
  Ptr<float> scores;  // [rows, experts]
  Ptr<u64> keys;      // The same, as they rank.
  Ptr<u16> packed;
  ARGUMENTS(lines, live, rows, matrix, bias, experts, scores, keys, packed)

  HOST_DEVICE int scoring_blocks() const { return ceil_div(experts, kExperts); }
  dim3 grid() const { return dim3(scoring_blocks() + (packed ? kRows : 0), ceil_div(rows, kRows)); }
  int shared_bytes() const { return kReductionBytes + kWarps * kRows * kSums * sizeof(float); }

  DEVICE void run() const {
    const int first_row = blockIdx.y * kRows;
    const int count = min(load(live) - first_row, kRows);
    const int packs = int(blockIdx.x) - scoring_blocks();
    if (count <= max(packs, 0)) return leave_idle();
    lines.prefetch_gain();
    if (packs >= 0) {
      await_inputs();
      return lines.pack(first_row + packs, packed + int64_t(first_row + packs) * packed_size(lines.size));
    }

    const int first = blockIdx.x * kExperts;
    if (blockIdx.y == 0) prefetch_all_to_l2(matrix + first * lines.size, min(kExperts, experts - first) * lines.size);
    const int row = thread_index() / kExperts;
    const int expert = first + thread_index() % kExperts;
    const bool writes = row < count && expert < experts;
    const float own_bias = writes && bias ? load(bias + expert) : 0;
    await_inputs();
    sum_in_warps(first_row, count, first);
    __syncthreads();
    if (!writes) return;

    const float factor = lines.gain ? rsqrtf(total(row, kExperts) / lines.size + lines.epsilon) : 1;
    const float logit = total(row, expert - first) * factor;
    const float score = bias ? 1 / (1 + expf(-logit)) : logit;
    store(scores + ((first_row + row) * experts + expert), score);
    store(keys + ((first_row + row) * experts + expert), ranking_key(score + own_bias, expert));
  }

 private:
  static DEVICE Ptr<float> partial(int warp, int row, int sum) {
    return shared_memory<float>(kReductionBytes) + ((warp * kRows + row) * kSums + sum);
  }

  static DEVICE float total(int row, int sum) {
    float total = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) total += load(partial(warp, row, sum));
    return total;
  }

  DEVICE void sum_in_warps(int first_row, int count, int first) const {
    float sums[kRows][kSums] = {};
    constexpr int kUnrolled = kRows == 1 ? 3 : 1;
    UNROLL_BY(kUnrolled) for (int i = 4 * thread_index(); i < lines.size; i += 4 * kLineThreads) {
      const Floats gains = lines.gain ? load_as<Floats>(lines.gain + i) : Floats{{1, 1, 1, 1}};
      Floats own[kExperts];
      UNROLL for (int e = 0; e < kExperts; ++e)
        own[e] = load_as<Floats>(matrix + (min(first + e, experts - 1) * lines.size + i)) * gains;
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats x = load_as<Floats>(lines.x + ((first_row + min(r, count - 1)) * lines.row_stride + i));
        sums[r][kExperts] = add_squares(sums[r][kExperts], x);
        UNROLL for (int j = 0; j < 4; ++j)
          UNROLL for (int e = 0; e < kExperts; ++e) sums[r][e] = fmaf(x.v[j], own[e].v[j], sums[r][e]);
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r)
      UNROLL for (int sum = 0; sum < kSums; ++sum) {
        const float in_warp = warp_sum(sums[r][sum]);
        if (lane_index() == 0) store(partial(warp_index(), r, sum), in_warp);
      }
  }
};

struct alignas(8) Pick {
  int expert;  // Negative if it is held elsewhere.
  float weight;

  // The outputs of an expert that is held elsewhere may be anything.
  DEVICE Floats add(Floats total, Floats outputs) const {
    UNROLL for (int i = 0; i < 4; ++i) total.v[i] = expert < 0 ? total.v[i] : fmaf(weight, outputs.v[i], total.v[i]);
    return total;
  }
};

// Chooses from what `ScoreExperts` wrote. One warp has a row, and lane k ends with pick k.
struct Picker {
  Ptr<const float> scores;
  Ptr<const u64> keys;
  int experts;
  int top_k;  // At most a warp's lanes.
  int softmax;
  int normalise;
  float scale;
  Ptr<const int> first_expert;  // If not null, picks are numbered from it.
  int held_experts;
  ARGUMENTS(scores, keys, experts, top_k, softmax, normalise, scale, first_expert, held_experts)

  // The first `count` lanes get the best experts, by their numbers in the whole model.
  DEVICE int rank(int row, int count) const {
    constexpr int kKept = 8;  // A lane keeps so many of its keys in registers, which in most models is all.
    const Ptr<const u64> own_keys = keys + (row * experts + lane_index());
    u64 kept[kKept];
    UNROLL for (int i = 0; i < kKept; ++i)
      kept[i] = i * kWarp + lane_index() < experts ? load(own_keys + i * kWarp) : 0;
    int own = 0;
    u64 last = ~u64(0);
    UNROLL_BY(1) for (int k = 0; k < count; ++k) {
      u64 best[kKept];
      UNROLL for (int i = 0; i < kKept; ++i) best[i] = kept[i] < last ? kept[i] : 0;
      UNROLL for (int width = kKept / 2; width > 0; width /= 2)
        UNROLL for (int i = 0; i < width; ++i) best[i] = max(best[i], best[i + width]);
      UNROLL_BY(1) for (int i = kKept * kWarp; i + lane_index() < experts; i += kWarp)
        if (const u64 key = load(own_keys + i); key < last) best[0] = max(best[0], key);
      last = warp_max(best[0]);
      if (lane_index() == k && last) own = index_of(last);
    }
    return own;
  }

  DEVICE int held(int expert) const {
    if (first_expert) expert -= load(first_expert);
    return expert >= 0 && expert < held_experts ? expert : -1;
  }

  DEVICE Pick pick(int row) const {
    const int expert = rank(row, top_k);
    const Ptr<const float> own_scores = scores + row * experts;
    const bool has_pick = lane_index() < top_k;
    float weight = load(own_scores + expert);
    float total = 1;
    if (softmax) {
      const float top = from_ordered(warp_max(has_pick ? to_ordered(weight) : 0u));
      weight = expf(weight - top);
      if (!normalise) total = softmax_total(own_scores, top);
    }
    if (normalise) total = warp_sum(has_pick ? weight : 0) + 1e-20f;
    return {held(expert), weight / total * scale};
  }

 private:
  DEVICE float softmax_total(Ptr<const float> logits, float top) const {
    float total = 0;
    for (int expert = lane_index(); expert < experts; expert += kWarp) total += expf(load(logits + expert) - top);
    return warp_sum(total);
  }
};

}  // namespace farstage
