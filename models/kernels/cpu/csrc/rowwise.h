// The small kernels that work on one row at a time. They are here for exactness more than for speed:
// XLA would choose its order of summation by the window's size.
#pragma once

#include <vector>

#include "threads.h"

namespace farstage {

INLINE float dot(const float* a, const float* b, int64_t size) {
  Vec products = {};
  for (int64_t i = 0; i < size; i += kWidth)
    products = fma(load_some(a + i, size - i), load_some(b + i, size - i), products);
  return sum(products);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

inline void rms_norm(const float* x, const float* scale, int64_t rows, int64_t size, float epsilon, float* y) {
  parallel_rows(rows, size, [&](int64_t row) {
    const float* in = x + row * size;
    const float factor = 1 / std::sqrt(dot(in, in, size) / size + epsilon);
    for (int64_t i = 0; i < size; i += kWidth)
      store_some(y + row * size + i, load_some(in + i, size - i) * factor * load_some(scale + i, size - i), size - i);
  });
}

// As `Gating` in operands.py.
struct Gating {
  float alpha, limit, up_offset;

  INLINE Vec operator()(Vec gate, Vec up) const {
    const auto at_most_limit = [&](Vec x) { return x > limit ? splat(limit) : x; };
    gate = at_most_limit(gate);
    return gate / (1.f + exp(-alpha * gate)) * (max(splat(-limit), at_most_limit(up)) + up_offset);
  }
};

// The rows of both inputs are `stride` apart.
inline void swiglu(const float* gates, const float* ups, int64_t stride, int64_t rows, int64_t size, Gating gating,
                   float* y) {
  parallel_rows(rows, 2 * size, [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kWidth) {
      const Vec gate = load_some(gates + row * stride + i, size - i);
      const Vec up = load_some(ups + row * stride + i, size - i);
      store_some(y + row * size + i, gating(gate, up), size - i);
    }
  });
}

// y = residual + x * sigmoid(gates). A row may have one gate for all its values, and `residual` may be null.
inline void gate(const float* x, const float* gates, bool has_one, const float* residual, int64_t rows, int64_t size,
                 float* y) {
  parallel_rows(rows, 2 * size, [&](int64_t row) {
    Vec factor = has_one ? sigmoid(splat(gates[row])) : Vec{};
    for (int64_t i = row * size, end = i + size; i < end; i += kWidth) {
      if (!has_one) factor = sigmoid(load_some(gates + i, end - i));
      store_some(y + i, fma(load_some(x + i, end - i), factor, residual ? load_some(residual + i, end - i) : Vec{}), end - i);
    }
  });
}

// table[row] holds the cosine of each pair's angle, then the sine.
inline void cos_sin(const int32_t* positions, const float* frequencies, int64_t rows, int64_t pairs, float* table) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < pairs; ++j) {
      const float angle = positions[row] * frequencies[j];
      table[2 * row * pairs + j] = std::cos(angle);
      table[(2 * row + 1) * pairs + j] = std::sin(angle);
    }
  }
}

// Rotates the pairs (j, j + pairs) of one head, and copies the rest.
INLINE void rotate(const float* in, const float* table, int64_t pairs, int64_t size, float* out) {
  for (int64_t j = 0; j < pairs; j += kWidth) {
    const int64_t left = pairs - j;
    const Vec cos = load_some(table + j, left), sin = load_some(table + pairs + j, left);
    const Vec a = load_some(in + j, left), b = load_some(in + pairs + j, left);
    store_some(out + j, a * cos - b * sin, left);
    store_some(out + pairs + j, b * cos + a * sin, left);
  }
  std::copy(in + 2 * pairs, in + size, out + 2 * pairs);
}

struct Routing {
  int64_t experts, picks;
  bool normalise;
  float scale;
};

inline void softmax(const float* logits, int64_t size, float* y) {
  const float top = *std::max_element(logits, logits + size);
  float total = 0;
  for (int64_t i = 0; i < size; ++i) total += y[i] = std::exp(logits[i] - top);
  for (int64_t i = 0; i < size; ++i) y[i] /= total;
}

// Picks each row's experts by sigmoid score plus bias, or by softmax if `bias` is null, and weighs them by score alone.
inline void route(const float* logits, const float* bias, int64_t rows, Routing routing, int32_t* all_chosen,
                  float* all_weights) {
  parallel_rows(rows, routing.experts * routing.picks, [&](int64_t row) {
    thread_local std::vector<float> scores, ranks;
    scores.resize(routing.experts), ranks.resize(routing.experts);
    int32_t* const chosen = all_chosen + row * routing.picks;
    float* const weights = all_weights + row * routing.picks;
    const float* own = logits + row * routing.experts;
    if (bias) {
      for (int64_t e = 0; e < routing.experts; ++e) {
        scores[e] = 1 / (1 + std::exp(-own[e]));
        ranks[e] = scores[e] + bias[e];
      }
    } else {
      softmax(own, routing.experts, scores.data());
      std::copy(own, own + routing.experts, ranks.begin());
    }
    float total = 0;
    for (int64_t pick = 0; pick < routing.picks; ++pick) {
      int32_t best = -1;
      for (int32_t e = 0; e < routing.experts; ++e) {
        const bool better = best < 0 || ranks[e] > ranks[best];
        if (better && std::find(chosen, chosen + pick, e) == chosen + pick) best = e;
      }
      chosen[pick] = best;
      total += scores[best];
    }
    for (int64_t pick = 0; pick < routing.picks; ++pick)
      weights[pick] = scores[chosen[pick]] / (routing.normalise ? total + 1e-20f : 1) * routing.scale;
  });
}

// y[row] = the sum over picks of weights[row][pick] * x[row][pick].
inline void mix(const float* x, const float* weights, int64_t rows, int64_t picks, int64_t size, float* y) {
  parallel_rows(rows, picks * size, [&](int64_t row) {
    for (int64_t i = 0; i < size; i += kWidth) {
      Vec total = {};
      for (int64_t pick = row * picks; pick < (row + 1) * picks; ++pick)
        total = fma(splat(weights[pick]), load_some(x + pick * size + i, size - i), total);
      store_some(y + row * size + i, total, size - i);
    }
  });
}

}  // namespace farstage
