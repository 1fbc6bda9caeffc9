// What joins half a layer to the residual: a gate, or hyper-connections, as in `StreamWeights` in operands.py.
#pragma once

#include "activations.h"

namespace farstage {

constexpr int kMostStreams = 4;

// y = residual + x * sigmoid(gates). A thread has four features.
struct Gate : Kernel<128> {
  Ptr<const int> live;
  int rows;
  int hidden;
  Ptr<const float> x;
  Ptr<const float> gates;
  int by_row;  // Whether a row has one gate for all its features.
  Ptr<const float> residual;
  Ptr<float> y;
  ARGUMENTS(live, rows, hidden, x, gates, by_row, residual, y)

  dim3 grid() const { return dim3(ceil_div(hidden, 4 * kThreads), rows); }

  DEVICE void run() const {
    const int64_t row = blockIdx.y;
    const int feature = 4 * (blockIdx.x * kThreads + thread_index());
    if (row >= load(live) || feature >= hidden) return leave_idle();
    await_inputs();
    const int64_t place = row * hidden + feature;
    const Floats own = load_as<Floats>(x + place);
    const Floats addend = residual ? load_as<Floats>(residual + place) : Floats{};
    const Floats logits = by_row ? Floats{{1, 1, 1, 1}} * load(gates + row) : load_as<Floats>(gates + place);
    store_as(y + place, addend + own * sigmoid(logits));
  }
};

// A block has a row. Sinkhorn's iterations are a long chain, so one warp runs them while the others add the streams.
struct ReadStreams : Kernel<kLineThreads> {
  static constexpr int kAddingThreads = kThreads - kWarp;

  Ptr<const int> live;
  int rows;
  int hidden;
  int streams;
  Ptr<const float> x;
  Ptr<const float> logits;
  Ptr<const float> bias;
  Ptr<const float> scales;
  int iterations;
  float epsilon;
  float norm_epsilon;
  Ptr<float> y;
  Ptr<float> mixing;
  ARGUMENTS(live, rows, hidden, streams, x, logits, bias, scales, iterations, epsilon, norm_epsilon, y, mixing)

  dim3 grid() const { return dim3(rows); }
  int shared_bytes() const { return kReductionBytes; }

  DEVICE void run() const {
    const int64_t row = blockIdx.x;
    if (row >= load(live)) return leave_idle();
    const int count = streams * (2 + streams);
    prefetch_all_to_l1(bias, count);
    prefetch_all_to_l1(scales, 3);
    await_inputs();
    prefetch_all_to_l1(logits + row * count, count);
    const Ptr<const float> own = x + row * streams * hidden;
    const float factor = inverse_rms(own, streams * hidden, norm_epsilon);
    const auto logit = [&](int part, int index) {
      index += part * streams;
      return fmaf(load(logits + (row * count + index)) * factor, load(scales + part), load(bias + index));
    };
    if (thread_index() >= kAddingThreads) return write_mixing(mixing + row * streams * (1 + streams), logit);

    float weights[kMostStreams];
    UNROLL for (int from = 0; from < kMostStreams; ++from)
      weights[from] = from < streams ? sigmoid(logit(0, from)) + epsilon : 0;
    UNROLL_BY(2) for (int feature = 4 * thread_index(); feature < hidden; feature += 4 * kAddingThreads) {
      Floats total = {};
      UNROLL for (int from = 0; from < kMostStreams; ++from)
        if (from < streams) total = add_scaled(total, load_as<Floats>(own + (from * hidden + feature)), weights[from]);
      store_as(y + (row * hidden + feature), total);
    }
  }

 private:
  // Over the four lanes of a line of the matrix, which are `step` apart.
  static DEVICE float line_sum(float x, int step) {
    x += shuffle_xor(x, step);
    return x + shuffle_xor(x, 2 * step);
  }

  // A lane has one entry of the matrix, and those past its edges have zeros.
  template <class Logit>
  DEVICE void write_mixing(Ptr<float> own, Logit logit) const {
    if (lane_index() < streams) store(own + lane_index(), 2 * sigmoid(logit(1, lane_index())));
    const int from = lane_index() / kMostStreams;
    const int to = lane_index() % kMostStreams;
    const bool exists = from < streams && to < streams;
    float entry = exists ? logit(2, from * streams + to) : -INFINITY;
    const float of_pair = fmaxf(entry, shuffle_xor(entry, 1));
    const float top = fmaxf(of_pair, shuffle_xor(of_pair, 2));
    entry = exists ? expf(entry - top) : 0;
    const float total = line_sum(entry, 1);
    entry = exists ? entry / total + epsilon : 0;
    UNROLL_BY(1) for (int iteration = 0; iteration < iterations; ++iteration) {
      if (iteration) entry /= line_sum(entry, 1) + epsilon;
      entry /= line_sum(entry, kMostStreams) + epsilon;
    }
    if (exists) store(own + ((1 + from) * streams + to), entry);
  }
};

// A thread has four features of every stream.
struct WriteStreams : Kernel<64> {
  Ptr<const int> live;
  int rows;
  int hidden;
  int streams;
  Ptr<const float> x;
  Ptr<const float> y;
  Ptr<const float> mixing;
  Ptr<float> mixed;
  ARGUMENTS(live, rows, hidden, streams, x, y, mixing, mixed)

  dim3 grid() const { return dim3(ceil_div(hidden, 4 * kThreads), rows); }

  DEVICE void run() const {
    const int64_t row = blockIdx.y;
    const int feature = 4 * (blockIdx.x * kThreads + thread_index());
    if (row >= load(live) || feature >= hidden) return leave_idle();
    await_inputs();
    const Ptr<const float> weights = mixing + row * streams * (1 + streams);
    const auto place = [&](int stream) { return (row * streams + stream) * hidden + feature; };
    Floats totals[kMostStreams] = {};
    UNROLL for (int source = 0; source <= kMostStreams; ++source) {  // The half's output, and then the streams.
      const int from = min(source, streams);  // With no branch, all the loads are in flight together.
      const Floats own = load_as<Floats>(source ? x + place(from - 1) : y + (row * hidden + feature));
      UNROLL for (int to = 0; to < kMostStreams; ++to) {
        const float weight = load(weights + (from * streams + min(to, streams - 1)));
        totals[to] = add_scaled(totals[to], own, source <= streams ? weight : 0);
      }
    }
    UNROLL for (int to = 0; to < kMostStreams; ++to)
      if (to < streams) store_as(mixed + place(to), totals[to]);
  }
};

}  // namespace farstage
