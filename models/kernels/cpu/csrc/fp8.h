// The product of FP8 weights. A block's codes become float16 in the cache, which the processor widens as it loads them.
// Each output adds a block's products in order, and then the blocks, so a row's result depends on no other row.
#pragma once

#include "weights.h"

namespace farstage {

// An E4M3 code's bits, moved to a float16's places, are its value over 256. That holds for subnormals too.
constexpr float kFp8Unit = 256;

// From the upper byte of each lane. The shift copies the sign into the exponent's top bit, and the mask clears it.
INLINE Shorts to_halves(Shorts codes) { return codes >> 1 & int16_t(0xbf80); }

// `pairs` has an entry for each two inputs and each output, with the first input in its low byte.
INLINE void widen_block(const uint16_t* pairs, Shorts (&halves)[kBlockInputs]) {
  typedef uint16_t Lanes __attribute__((vector_size(sizeof(Shorts))));
  prefetch<kBlockInputs * kPanel / 4>(reinterpret_cast<const uint32_t*>(pairs));
  UNROLL for (int pair = 0; pair < kBlockInputs / 2; ++pair) {
    const Lanes both = read<Lanes>(pairs + pair * kPanel);
    halves[2 * pair] = to_halves((Shorts)(both << 8));
    halves[2 * pair + 1] = to_halves((Shorts)both);
  }
}

template <int R>
INLINE void add_block(const Shorts* halves, const Vec* scale, const float* const* in, int64_t first_input, Vec* sums) {
  const float* rows[R];
  UNROLL for (int r = 0; r < R; ++r) rows[r] = in[r] + first_input;
  Vec block[R][2] = {};
  accumulate(block, rows, 0, kBlockInputs,
             [&](int64_t k, Vec* to) { load_panel(reinterpret_cast<const Half*>(halves + k), to); });
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int n = 0; n < 2; ++n) sums[2 * r + n] = fma(block[r][n], scale[n], sums[2 * r + n]);
}

// Adds one panel's products to sums[row][2].
inline void multiply_fp8(const Matrix& m, int64_t panel, const float* const* in, int64_t rows, Vec* sums) {
  const uint16_t* pairs = m.at<uint16_t>(kCodes, panel, 2);
  const float* scales = m.at<float>(kScales, panel, m.block);
  for (int64_t start = 0; start < m.inputs; start += m.block, scales += kPanel) {
    __builtin_prefetch(scales + 4 * kPanel, 0, 2);
    __builtin_prefetch(scales + 4 * kPanel + kWidth, 0, 2);
    const Vec scale[2] = {load(scales) * kFp8Unit, load(scales + kWidth) * kFp8Unit};
    for (int64_t input = start; input < start + m.block; input += kBlockInputs) {
      Shorts halves[kBlockInputs];
      widen_block(pairs + input / 2 * kPanel, halves);
      if (rows == 1) {
        add_block<1>(halves, scale, in, input, sums);
        continue;
      }
      for_tiles<kTileRows>(rows, [&](int64_t first, auto size) {
        add_block<decltype(size)::value>(halves, scale, in + first, input, sums + 2 * first);
      });
    }
  }
}

}  // namespace farstage
