// Hyper-connections, as `StreamWeights` in operands.py describes them.
#pragma once

#include "rowwise.h"

namespace farstage {

constexpr int kMostStreams = 4;

struct HyperConnection {
  const float *bias, *scales;
  int64_t streams, iterations;
  float epsilon, norm_epsilon;

  // `reading` gets each stream's weight in the input. `factor` is one over the row's RMS.
  void weigh(const float* logits, float factor, float* reading, float* mixing) const {
    const auto logit = [&](int part, int64_t i) { return logits[i] * factor * scales[part] + bias[i]; };
    float* const matrix = mixing + streams;
    for (int64_t i = 0; i < streams; ++i) {
      reading[i] = 1 / (1 + std::exp(-logit(0, i))) + epsilon;
      mixing[i] = 2 / (1 + std::exp(-logit(1, streams + i)));
      float line[kMostStreams];
      for (int64_t j = 0; j < streams; ++j) line[j] = logit(2, (2 + i) * streams + j);
      softmax(line, streams, matrix + i * streams);
      for (int64_t j = 0; j < streams; ++j) matrix[i * streams + j] += epsilon;
    }
    for (int64_t iteration = 0; iteration < iterations; ++iteration) {
      if (iteration) normalise(matrix, streams, 1);
      normalise(matrix, 1, streams);
    }
  }

  // Each line is `between` from the next, and its values are `within` apart.
  void normalise(float* matrix, int64_t between, int64_t within) const {
    for (int64_t line = 0; line < streams; ++line) {
      float total = 0;
      for (int64_t i = 0; i < streams; ++i) total += matrix[line * between + i * within];
      for (int64_t i = 0; i < streams; ++i) matrix[line * between + i * within] /= total + epsilon;
    }
  }
};

inline void read_streams(const float* x, const float* logits, const HyperConnection& connection, int64_t rows,
                         int64_t size, float* y, float* mixing) {
  const int64_t streams = connection.streams;
  parallel_rows(rows, streams * size, [&](int64_t row) {
    const float* const own = x + row * streams * size;
    const float factor = 1 / std::sqrt(dot(own, own, streams * size) / (streams * size) + connection.norm_epsilon);
    float reading[kMostStreams];
    connection.weigh(logits + row * streams * (2 + streams), factor, reading, mixing + row * streams * (1 + streams));
    for (int64_t i = 0; i < size; i += kWidth) {
      Vec total = {};
      for (int64_t from = 0; from < streams; ++from)
        total = fma(splat(reading[from]), load_some(own + from * size + i, size - i), total);
      store_some(y + row * size + i, total, size - i);
    }
  });
}

inline void write_streams(const float* x, const float* y, const float* mixing, int64_t rows, int64_t streams,
                          int64_t size, float* mixed) {
  parallel_rows(rows, streams * size, [&](int64_t row) {
    const float* const weights = mixing + row * streams * (1 + streams);
    for (int64_t to = 0; to < streams; ++to) {
      for (int64_t i = 0; i < size; i += kWidth) {
        Vec total = load_some(y + row * size + i, size - i) * weights[to];
        for (int64_t from = 0; from < streams; ++from)
          total = fma(splat(weights[(1 + from) * streams + to]), load_some(x + (row * streams + from) * size + i, size - i), total);
        store_some(mixed + (row * streams + to) * size + i, total, size - i);
      }
    }
  });
}

}  // namespace farstage
