// How the shares of a context are merged. `attention.h` says what a share is.
#pragma once

#include "rows.h"

namespace farstage {

constexpr int kSpan = 32;         // The positions that attention takes at a time.
constexpr float kLowest = -1e30f;  // Finite, so that a query that has seen nothing yet makes no NaN.

// A softmax so far: its greatest score, and the sum of 2^(score - top).
struct alignas(8) Softmax {
  float top = kLowest;
  float weight = 0;
};

// Adds a share's softmax to a total, and then any of its weighted sums to the total's. Adding a share that saw
// nothing changes no bit.
class Merge {
 public:
  DEVICE Merge(Softmax& total, Softmax share) {
    const float top = fmaxf(total.top, share.top);
    of_total_ = fast_exp2(total.top - top);
    of_share_ = fast_exp2(share.top - top);
    total.top = top;
    add(total.weight, share.weight);
  }

  DEVICE void add(float& total, float share) const { total = fmaf(share, of_share_, total * of_total_); }

 private:
  float of_total_;
  float of_share_;
};

// What blocks that each took one share leave for `MergeShares`, by row, head and share.
struct Partials {
  Ptr<float> partial_sums;  // With `padded_values` for each.
  Ptr<Softmax> partial_softmaxes;
  int shares;
  int padded_values;
  ARGUMENTS(partial_sums, partial_softmaxes, shares, padded_values)
};

// A thread has one feature of one head of one row.
struct MergeShares : Kernel<128, 8> {
  static constexpr int kBatch = 32;  // Loads that are in flight together.

  Rows rows;
  Partials partials;  // Of at most kThreads shares.
  int heads;
  int value_size;
  Ptr<float> y;
  Ptr<const int> selected_lengths;  // If there is a selection.
  ARGUMENTS(rows, partials, heads, value_size, y, selected_lengths)

  dim3 grid() const { return dim3(heads, rows.bucket, ceil_div(value_size, kThreads)); }
  int shared_bytes() const { return kThreads * sizeof(Softmax); }

  DEVICE void run() const {
    const int row = blockIdx.y;
    if (row >= load(rows.live)) return leave_idle();
    int last = load(rows.positions + row);
    await_inputs();
    if (selected_lengths) last = load(selected_lengths + row) - 1;
    const int shares = min(partials.shares, last / kSpan + 1);
    const int64_t query = int64_t(row) * heads + blockIdx.x;
    const int feature = blockIdx.z * kThreads + thread_index();
    const Ptr<const float> own = partials.partial_sums + (query * partials.shares * partials.padded_values + feature);
    const Ptr<Softmax> softmaxes = shared_memory<Softmax>();
    const bool has_share = thread_index() < shares;
    const Softmax of_share =
        has_share ? load(partials.partial_softmaxes + (query * partials.shares + thread_index())) : Softmax{};
    Softmax softmax;
    float total = 0;
    UNROLL_BY(1) for (int first = 0; first < shares; first += kBatch) {
      float sums[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i)
        sums[i] = first + i < shares && feature < value_size ? load(own + (first + i) * partials.padded_values) : 0;
      if (first == 0) {
        store(softmaxes + thread_index(), of_share);
        __syncthreads();
      }
      UNROLL for (int i = 0; i < kBatch; ++i) Merge(softmax, load(softmaxes + (first + i))).add(total, sums[i]);
    }
    if (feature < value_size) store(y + (query * value_size + feature), total * (1 / softmax.weight));
  }
};

}  // namespace farstage
