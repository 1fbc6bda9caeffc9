// The dense product and the grouped expert product, over weights packed in panels.
//
// A panel is two vectors of output columns, stored input by input, so that it streams from memory
// in one run. An output is always summed in order of input, whatever the tile.
#pragma once

#include <numeric>
#include <vector>

#include "threads.h"

namespace farstage {

constexpr int kPanel = 2 * kWidth;
constexpr int kTileRows = kRegisters == 32 ? 10 : 6;
constexpr int64_t kPrefetchBytes = 4096;

INLINE void load_panel(const float* from, Vec* to) {
  to[0] = load(from);
  to[1] = load(from + kWidth);
}

// Each word holds a column of the first vector in its low half and one of the second in its high half.
INLINE void load_panel(const Bfloat16* from, Vec* to) {
  const Words words = read<Words>(from);
  to[0] = (Vec)(words << 16);
  to[1] = (Vec)(words & 0xffff0000u);
}

template <class T>
struct Panels {
  const T* data;
  int64_t inputs, outputs;

  int64_t count() const { return ceil_div(outputs, kPanel); }
  const T* panel(int64_t index) const { return data + index * inputs * kPanel; }
  Panels expert(int64_t index) const { return {panel(index * count()), inputs, outputs}; }
};

// One tile of R rows by one panel. It prefetches from `ahead`, `stride` bytes for each input.
template <int R, class T>
__attribute__((noinline)) void multiply_tile(const Panels<T>& weights, int64_t index, const float* const* in,
                                             float* const* out, uintptr_t ahead, int64_t stride) {
  const T* panel = weights.panel(index);
  Vec sums[R][2] = {};
  accumulate(sums, in, 0, weights.inputs, [&](int64_t k, Vec* columns) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead += stride;
    load_panel(panel + k * kPanel, columns);
  });
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int n = 0; n < 2; ++n) {
      const int64_t column = index * kPanel + n * kWidth;
      store_some(out[r] + column, sums[r][n], weights.outputs - column);
    }
  }
}

template <class T>
void multiply_panel(const Panels<T>& weights, int64_t index, const float* const* in, float* const* out,
                    int64_t rows) {
  // Several tiles reread the panel from cache, so they share the fetching of the next one.
  const int64_t tiles = ceil_div(rows, kTileRows), stride = ceil_div(kPanel * sizeof(T), tiles);
  uintptr_t ahead = tiles == 1 ? uintptr_t(weights.panel(index)) + kPrefetchBytes
                               : uintptr_t(weights.panel(index + 1));
  for_tiles<kTileRows>(rows, [&](int64_t first, auto size) {
    multiply_tile<decltype(size)::value>(weights, index, in + first, out + first, ahead, stride);
    ahead += stride * weights.inputs;
  });
}

template <class T>
void matmul(const float* x, const Panels<T>& weights, int64_t rows, float* y) {
  if (rows == 0) return;
  std::vector<const float*> in(rows);
  std::vector<float*> out(rows);
  for (int64_t row = 0; row < rows; ++row) {
    in[row] = x + row * weights.inputs;
    out[row] = y + row * weights.outputs;
  }
  parallel(weights.count(), [&](int64_t index) { multiply_panel(weights, index, in.data(), out.data(), rows); });
}

// y[pick] = x[pick / sharing] times the expert `experts[pick]`. Each chosen expert is read once.
template <class T>
void grouped_matmul(const float* x, const Panels<T>& weights, const int32_t* experts, int64_t picks,
                    int64_t sharing, float* y) {
  std::vector<int64_t> order(picks), starts;
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return experts[a] < experts[b]; });
  std::vector<const float*> in(picks);
  std::vector<float*> out(picks);
  for (int64_t i = 0; i < picks; ++i) {
    in[i] = x + order[i] / sharing * weights.inputs;
    out[i] = y + order[i] * weights.outputs;
    if (i == 0 || experts[order[i]] != experts[order[i - 1]]) starts.push_back(i);
  }
  const int64_t groups = starts.size(), panels = weights.count();
  starts.push_back(picks);
  parallel(groups * panels, [&](int64_t task) {
    const int64_t first = starts[task / panels], rows = starts[task / panels + 1] - first;
    multiply_panel(weights.expert(experts[order[first]]), task % panels, &in[first], &out[first], rows);
  });
}

}  // namespace farstage
