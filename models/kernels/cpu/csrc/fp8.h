// The product of FP8 weights. A block's codes become float16 in the cache, which the processor widens as it loads them.
// Each output adds a block's products in order, and then the blocks, so a row's result depends on no other row.
#pragma once

#include "weights.h"

namespace farstage {

// `pair` has an entry for each output, with the first of two inputs in its low byte.
INLINE void widen_pair(const uint16_t* pair, Shorts* halves) {
  typedef uint16_t Lanes __attribute__((vector_size(sizeof(Shorts))));
  __builtin_prefetch(reinterpret_cast<const char*>(pair) + kPrefetchBytes, 0, 2);
  const Lanes both = read<Lanes>(pair);
  halves[0] = to_halves((Shorts)(both << 8));
  halves[1] = to_halves((Shorts)both);
}

// Adds a block's products to a tile's sums. `meanwhile(pair)` runs beside the products of each two inputs.
template <int R, class Meanwhile>
INLINE void add_block(const Shorts* halves, const Vec* scale, const float* const* in, int64_t first_input, Vec* sums,
                      Meanwhile meanwhile) {
  const float* rows[R];
  UNROLL for (int r = 0; r < R; ++r) rows[r] = in[r] + first_input;
  Vec block[R][2] = {};
  _Pragma("GCC unroll 2") for (int pair = 0; pair < kBlockInputs / 2; ++pair) {
    meanwhile(pair);
    UNROLL for (int second = 0; second < 2; ++second) {
      const int k = 2 * pair + second;
      Vec weights[2];
      load_panel(reinterpret_cast<const Half*>(halves + k), weights);
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int n = 0; n < 2; ++n) block[r][n] = fma(splat(rows[r][k]), weights[n], block[r][n]);
    }
  }
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int n = 0; n < 2; ++n) sums[2 * r + n] = fma(block[r][n], scale[n], sums[2 * r + n]);
}

// One vector of a plane of scales, from its entry `first` on.
INLINE Vec fp8_scales(const Matrix& m, int64_t first) {
  if (m.scale_kind == kE8m0) {
    const uint8_t* exponents = static_cast<const uint8_t*>(m.planes[kScales]) + first;
    __builtin_prefetch(exponents + 16 * kPanel, 0, 2);
    return (Vec)(load_words(exponents) << 23);
  }
  const float* scales = static_cast<const float*>(m.planes[kScales]) + first;
  __builtin_prefetch(scales + 4 * kPanel, 0, 2);
  return load(scales);
}

// Adds one panel's products to sums[row][2]. The first tile widens the next block as it goes, which keeps memory busy.
inline void multiply_fp8(const Matrix& m, int64_t panel, const float* const* in, int64_t rows, Vec* sums) {
  const uint16_t* pairs = m.at<uint16_t>(kCodes, panel, 2);
  int64_t first_scale = panel * (m.inputs / m.block) * kPanel;
  Shorts buffers[2][kBlockInputs];
  Shorts* current = buffers[0];
  Shorts* next = buffers[1];
  for (int pair = 0; pair < kBlockInputs / 2; ++pair) widen_pair(pairs + pair * kPanel, current + 2 * pair);

  for (int64_t start = 0; start < m.inputs; start += m.block, first_scale += kPanel) {
    const Vec scale[2] = {fp8_scales(m, first_scale) * kFp8Unit, fp8_scales(m, first_scale + kWidth) * kFp8Unit};
    for (int64_t input = start; input < start + m.block; input += kBlockInputs, std::swap(current, next)) {
      const uint16_t* ahead = pairs + std::min(input + kBlockInputs, m.inputs - kBlockInputs) / 2 * kPanel;
      const auto widen_next = [&](int pair) { widen_pair(ahead + pair * kPanel, next + 2 * pair); };
      if (rows == 1) {  // Spares the divisions that cut tiles.
        add_block<1>(current, scale, in, input, sums, widen_next);
        continue;
      }
      for_tiles<kTileRows>(rows, [&](int64_t first, auto size) {
        add_block<decltype(size)::value>(current, scale, in + first, input, sums + 2 * first, [&](int pair) {
          if (first == 0) widen_next(pair);
        });
      });
    }
  }
}

}  // namespace farstage
