// Finding the best tokens of a row, and the edge of a top-k or top-p filter, without sorting. A block has one row.
//
// Weights are summed as integers, so that the order of the atomics changes nothing.
#pragma once

#include "kernel.h"

namespace farstage {

constexpr int kSamplerThreads = 1024;

// The tokens still in the running: the whole vocabulary, or a list in any order.
struct Candidates {
  Ptr<const int> list;
  int count;

  DEVICE int token(int index) const { return list ? load(list + index) : index; }

  // Calls use(token, values[token]). A batch is loaded before any of it is used, since `use` may store.
  template <class Use>
  DEVICE void for_each(Ptr<const float> values, Use use) const {
    constexpr int kBatch = 4;
    UNROLL_BY(1) for (int first = thread_index(); first < count; first += kBatch * kSamplerThreads) {
      int tokens[kBatch];
      float batch[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int index = first + i * kSamplerThreads;
        tokens[i] = index < count ? token(index) : -1;
      }
      UNROLL for (int i = 0; i < kBatch; ++i) batch[i] = tokens[i] < 0 ? 0 : load(values + tokens[i]);
      UNROLL for (int i = 0; i < kBatch; ++i)
        if (tokens[i] >= 0) use(tokens[i], batch[i]);
    }
  }
};

// e^-depth, in units of 2^-31.
DEVICE u32 mass_at(float depth) { return u32(rintf(expf(-depth) * 0x1p31f)); }

struct Scan {
  u64 before;  // The sum over earlier threads.
  u64 total;
};

DEVICE Scan warp_scan(u64 own) {
  Scan scan{0, own};
  UNROLL for (int mask = 1; mask < kWarp; mask *= 2) {
    const u64 other = shuffle_xor(scan.total, mask);
    if (lane_index() & mask) scan.before += other;
    scan.total += other;
  }
  return scan;
}

DEVICE Scan block_scan(u64 own) {
  const Scan in_warp = warp_scan(own);
  const u64 of_warp = exchange_among_warps(in_warp.total);
  const u64 earlier_warps = warp_scan(lane_index() < warp_index() ? of_warp : 0).total;
  return {earlier_warps + in_warp.before, warp_scan(of_warp).total};
}

// The sum of e^(score - top).
DEVICE float softmax_denominator(const Candidates& candidates, Ptr<const float> scores, float top) {
  u64 own = 0;
  candidates.for_each(scores, [&](int, float score) { own += mass_at(top - score); });
  return float(warp_scan(exchange_among_warps(warp_scan(own).total)).total) * 0x1p-31f;
}

// Thread n gets the ranking key of the n-th best candidate, for n below `count`; or zero, if there are too few. It
// reads every score once. After each round, the winner's warp reads again only those of the winner's thread.
DEVICE u64 find_best(const Candidates& candidates, Ptr<const float> scores, int count, u64& best_of_all) {
  const auto key_at = [&](int index) {
    const int token = candidates.token(index);
    return ranking_key(load(scores + token), token);
  };
  u64 own = 0;
  candidates.for_each(scores, [&](int token, float score) { own = max(own, ranking_key(score, token)); });

  u64 of_warp = warp_max(own);
  u64 found = 0;
  UNROLL_BY(1) for (int round = 0; round < count; ++round) {
    const u64 best = warp_max(exchange_among_warps(of_warp));
    if (round == 0) best_of_all = best;
    if (thread_index() == round) found = best;
    if (best != of_warp || best == 0) continue;
    const int winner = warp_max(u32(own == best ? thread_index() : 0));
    u64 next = 0;
    const int first = winner + lane_index() * kSamplerThreads;
    for (int index = first; index < candidates.count; index += kWarp * kSamplerThreads)
      if (const u64 key = key_at(index); key < best) next = max(next, key);
    next = warp_max(next);
    if (thread_index() == winner) own = next;
    of_warp = warp_max(own);
  }
  return found;
}

// Finds the least depth that keeps enough weight, a digit of its bits at a time. Depths are never negative, so their
// bits have their order. The first digit's histogram is the one pass over the whole vocabulary; then the tokens that
// may still be kept go into a list, which is all that the later digits and the rest of the sampler read.
class DepthSearch {
 public:
  static constexpr int kBinsPerThread = 4;
  static constexpr int kBins = kBinsPerThread * kSamplerThreads;
  static constexpr int kSharedBytes = kReductionBytes + 2 * kBins * sizeof(u32) + sizeof(Words);

  // enough(total) is the weight to keep, from 1 to the total.
  template <class Depth, class Weight, class Enough>
  static DEVICE float find(Candidates& candidates, Ptr<const float> scores, Ptr<int> room, Depth depth_of,
                           Weight weight_of, Enough enough) {
    u32 prefix = 0;
    u64 wanted = 0;
    UNROLL_BY(1) for (int known = 31; known > 0;) {  // The bits from this one up are in `prefix`.
      const int shift = max(known - 12, 0);
      clear();
      candidates.for_each(scores, [&](int, float score) {
        const float depth = depth_of(score);
        if (as_bits(depth) >> known == prefix)
          add(as_bits(depth) >> shift & ((1 << (known - shift)) - 1), weight_of(depth));
      });
      __syncthreads();
      prefix = prefix << (known - shift) | find_bin(wanted, known == 31, enough);
      known = shift;
      if (!candidates.list)
        keep(candidates, scores, room, [&](float score) { return as_bits(depth_of(score)) >> shift <= prefix; });
    }
    return as_float(prefix);
  }

 private:
  struct alignas(16) Found {
    u64 still_wanted;
    u32 bin;
    int listed;
  };

  static DEVICE Ptr<u32> low_words() { return shared_memory<u32>(kReductionBytes); }
  static DEVICE Ptr<u32> high_words() { return low_words() + kBins; }
  static DEVICE Ptr<Found> found() { return cast<Found>(high_words() + kBins); }

  static DEVICE void clear() {
    store_as(low_words() + kBinsPerThread * thread_index(), Words{});
    store_as(high_words() + kBinsPerThread * thread_index(), Words{});
    __syncthreads();
  }

  // Shared memory has no native 64-bit addition, so the carry is a second, rare one.
  static DEVICE void add(int bin, u32 weight) {
    if (weight && atomic_add(low_words() + bin, weight) + weight < weight) atomic_add(high_words() + bin, 1u);
  }

  // The first bin at which the weights reach `wanted`, which then loses the weight of the bins before it.
  template <class Enough>
  static DEVICE u32 find_bin(u64& wanted, bool is_first_digit, Enough enough) {
    const Words low = load_as<Words>(low_words() + kBinsPerThread * thread_index());
    const Words high = load_as<Words>(high_words() + kBinsPerThread * thread_index());
    u64 own = 0;
    UNROLL for (int i = 0; i < kBinsPerThread; ++i) own += u64(high.w[i]) << 32 | low.w[i];
    const Scan scan = block_scan(own);
    if (is_first_digit) wanted = enough(scan.total);
    u64 before = scan.before;
    UNROLL for (int i = 0; i < kBinsPerThread; ++i) {
      const u64 after = before + (u64(high.w[i]) << 32 | low.w[i]);
      if (before < wanted && wanted <= after)
        store(found(), Found{wanted - before, u32(kBinsPerThread * thread_index() + i), 0});
      before = after;
    }
    __syncthreads();
    const Found result = load(found());
    __syncthreads();
    wanted = result.still_wanted;
    return result.bin;
  }

  template <class Keeps>
  static DEVICE void keep(Candidates& candidates, Ptr<const float> scores, Ptr<int> room, Keeps keeps) {
    const Ptr<int> listed = cast<int>(found()) + 3;
    candidates.for_each(scores, [&](int token, float score) {
      if (keeps(score)) store(room + atomic_add(listed, 1), token);
    });
    __syncthreads();
    candidates = {room, load(listed)};
  }
};

}  // namespace farstage
