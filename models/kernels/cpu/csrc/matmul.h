// The dense product and the grouped expert product. An output is always summed in one order, from the same
// weights, whatever the tile.
#pragma once

#include <numeric>
#include <vector>

#include "decoders.h"
#include "fp8.h"
#include "integers.h"
#include "pairs.h"
#include "threads.h"

namespace farstage {

constexpr int kFusedRows = 2;  // For more rows than this, a quantised panel is first decoded into the cache.

// Rows to multiply by one panel, and where its columns go in their results.
struct Job {
  const float* const* in;
  float* const* out;
  int64_t rows, inputs, column, outputs;

  template <int R>
  INLINE void finish(int64_t first, const Vec (&sums)[R][2]) const {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int n = 0; n < 2; ++n)
        store_some(out[first + r] + column + n * kWidth, sums[r][n], outputs - column - n * kWidth);
  }
};

// One tile of R rows. It prefetches from `ahead`, `stride` bytes for each input.
template <int R, bool Paired, class T>
__attribute__((noinline)) void multiply_tile(const T* panel, const Job& job, int64_t first, uintptr_t ahead,
                                             int64_t stride) {
  Vec sums[R][2] = {};
  const auto fetch = [&] { __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2), ahead += stride; };
  if constexpr (Paired) accumulate_pairs(sums, job.in + first, panel, job.inputs, fetch);
  else accumulate(sums, job.in + first, 0, job.inputs, [&](int64_t k, Vec* to) { fetch(), load_panel(panel + k * kPanel, to); });
  job.finish(first, sums);
}

// `next` is the `bytes` that this thread will most likely read next.
template <bool Paired = false, class T>
void multiply_floats(const T* panel, const Job& job, const void* next, int64_t bytes) {
  // Several tiles reread the panel from cache, so they share the fetching of the next one.
  const int64_t tiles = ceil_div(job.rows, kTileRows), stride = ceil_div(bytes, job.inputs * tiles);
  const bool streams = tiles == 1 && next == panel + job.inputs * kPanel;
  uintptr_t ahead = streams ? uintptr_t(panel) + kPrefetchBytes : uintptr_t(next);
  for_tiles<kTileRows>(job.rows, [&](int64_t first, auto size) {
    multiply_tile<decltype(size)::value, Paired>(panel, job, first, ahead, stride);
    ahead += stride * job.inputs;
  });
}

template <int R, class Decoder>
__attribute__((noinline)) void multiply_codes(Decoder codes, const Matrix& m, int64_t panel, const Job& job) {
  Vec sums[R][2] = {};
  const float* row[R];
  UNROLL for (int r = 0; r < R; ++r) row[r] = job.in[r];
  decode(codes, m, panel, [&](int64_t k, const Vec* weights) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int n = 0; n < 2; ++n) sums[r][n] = fma(splat(row[r][k]), weights[n], sums[r][n]);
  });
  job.finish(0, sums);
}

template <class Decoder>
__attribute__((noinline)) void decode_panel(Decoder codes, const Matrix& m, int64_t panel, float* to) {
  decode(codes, m, panel, [&](int64_t k, const Vec* weights) __attribute__((always_inline)) {
    UNROLL for (int n = 0; n < 2; ++n) store(to + k * kPanel + n * kWidth, weights[n]);
  });
}

inline bool takes_pairs(const Matrix& m) { return kPairs && m.rounds && m.kind == kBfloat16 && m.inputs % kPanel == 0; }

// For a product that adds to sums[row][2] in the cache.
template <class Product>
void multiply_into_sums(const Job& job, Product product) {
  thread_local std::vector<Vec> sums;
  sums.assign(2 * job.rows, Vec{});
  product(sums.data());
  for (int64_t row = 0; row < job.rows; ++row) job.finish<1>(row, {{sums[2 * row], sums[2 * row + 1]}});
}

inline void multiply_panel(const Matrix& m, int64_t panel, const Job& job) {
  if (m.kind == kFp8) return multiply_into_sums(job, [&](Vec* sums) { multiply_fp8(m, panel, job.in, job.rows, sums); });
  const int64_t low_bits = int64_t(1) << std::ilogb(m.bits);
  const int64_t bytes = m.inputs * kPanel * low_bits / 8;
  const char* next = static_cast<const char*>(m.planes[kCodes]) + (panel + 1) * bytes;
  if (takes_pairs(m)) return multiply_floats<kPairs>(m.at<Bfloat16>(kCodes, panel, 1), job, next, bytes);
  if (m.kind == kFloat32) return multiply_floats(m.at<float>(kCodes, panel, 1), job, next, bytes);
  if (m.kind == kBfloat16) return multiply_floats(m.at<Bfloat16>(kCodes, panel, 1), job, next, bytes);
  if (m.kind == kFloat16) return multiply_floats(m.at<Half>(kCodes, panel, 1), job, next, bytes);
  with_decoder(m, panel, [&](auto codes) {
    if (job.rows <= kFusedRows)
      return with_constant<kFusedRows>(job.rows, [&](auto rows) { multiply_codes<decltype(rows)::value>(codes, m, panel, job); });
    thread_local std::vector<Vec> decoded;
    if (int64_t(decoded.size()) < 2 * m.inputs) decoded.resize(2 * m.inputs);
    float* floats = reinterpret_cast<float*>(decoded.data());
    decode_panel(codes, m, panel, floats);
    multiply_floats(floats, job, next, bytes);
  });
}

inline void multiply_rounded(const Matrix& m, int64_t panel, const Block* x, const Job& job) {
  multiply_into_sums(job, [&](Vec* sums) {
    with_decoder(m, panel, [&](auto codes) { multiply_blocks(codes, m, panel, x, job.rows, sums); });
  });
}

// The inputs of each run of picks, as `multiply_blocks` reads them. A line that several picks share is rounded once.
inline const Block* round_inputs(const float* x, int64_t blocks, int64_t sharing, const std::vector<int64_t>& order,
                                 const std::vector<int64_t>& starts) {
  struct Place {
    int64_t first = -1;  // Of a pick's first block, or -1 if it has no member.
    int64_t stride = 0;
  };
  std::vector<Place> places(order.size());
  for (size_t run = 0; run + 1 < starts.size(); ++run)
    for (int64_t i = starts[run]; i < starts[run + 1]; ++i)
      places[order[i]] = {starts[run] * blocks + i - starts[run], starts[run + 1] - starts[run]};

  thread_local std::vector<Block> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), order.size() * blocks));
  parallel_rows(order.size() / sharing, blocks * kBlockInputs, [&, rounded = buffer.data()](int64_t line) {
    for (int64_t index = 0; index < blocks; ++index) {
      Block block;
      round_block(x + (line * blocks + index) * kBlockInputs, block);
      for (int64_t pick = line * sharing; pick < (line + 1) * sharing; ++pick)
        if (places[pick].first >= 0) rounded[places[pick].first + index * places[pick].stride] = block;
    }
  });
  return buffer.data();
}

// Points each row at its own inputs in pairs.
inline void pair_inputs(std::vector<const float*>& in, int64_t inputs) {
  thread_local std::vector<Vec> buffer;
  buffer.resize(std::max<size_t>(buffer.size(), in.size() * inputs / kPanel));
  parallel_rows(in.size(), inputs, [&, pairs = reinterpret_cast<float*>(buffer.data())](int64_t row) {
    round_pairs(in[row], inputs, pairs + row * inputs / 2);
    in[row] = pairs + row * inputs / 2;
  });
}

// y[pick] = x[pick / sharing] times member `first + members[pick]` of the stack, or zeros for a negative
// member. Each chosen member is read once.
inline void grouped_matmul(const float* x, const Matrix& m, int64_t first, const int32_t* members, int64_t picks,
                           int64_t sharing, float* y) {
  std::vector<int64_t> order(picks), starts;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return members[a] < members[b]; });
  std::vector<const float*> in(picks);
  std::vector<float*> out(picks);
  for (int64_t first = 0, end = 0; first < picks; first = end) {
    const int32_t member = members[order[first]];
    for (; end < picks && members[order[end]] == member; ++end) {
      in[end] = x + order[end] / sharing * m.inputs;
      out[end] = y + order[end] * m.outputs;
      if (member < 0) std::fill_n(out[end], m.outputs, 0.f);
    }
    if (member >= 0) for_spans(end - first, kRunRows, [&](int64_t start, int64_t) { starts.push_back(first + start); });
  }
  const int64_t groups = starts.size(), panels = m.panels();
  starts.push_back(picks);
  const int64_t blocks = m.inputs / kBlockInputs;
  const Block* rounded = kRounds && m.rounds && m.kind >= kInteger ? round_inputs(x, blocks, sharing, order, starts) : nullptr;
  if (takes_pairs(m)) pair_inputs(in, m.inputs);
  parallel_products(groups * panels, picks * m.inputs * m.outputs, [&](int64_t task) {
    const int64_t start = starts[task / panels], rows = starts[task / panels + 1] - start, panel = task % panels;
    const Job job{&in[start], &out[start], rows, m.inputs, panel * kPanel, m.outputs};
    const int64_t in_stack = (first + members[order[start]]) * panels + panel;
    if (rounded) multiply_rounded(m, in_stack, rounded + start * blocks, job);
    else multiply_panel(m, in_stack, job);
  });
}

inline void matmul(const float* x, const Matrix& m, int64_t member, int64_t rows, float* y) {
  grouped_matmul(x, m, member, std::vector<int32_t>(rows).data(), rows, 1, y);
}

}  // namespace farstage
