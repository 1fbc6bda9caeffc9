// The two kinds of arithmetic that attention has. Both multiply each lane's word by one word, and add that to a sum.
#pragma once

#include "simd.h"

namespace farstage {

// A word is a float.
struct FloatWords {
  using Code = float;
  using Sum = Vec;
  static constexpr int kCodes = 1;  // In a word.
  static constexpr int kSums = kRegisters == 32 ? 24 : 8;  // That the registers hold, beside their operands.

  static INLINE void add(Sum& sum, Words a, Words b) { sum = fma((Vec)a, (Vec)b, sum); }
  static INLINE Vec floats(Sum sum) { return sum; }
};

// A word is two 16-bit integers. On x86 that has twice the rate of float32, with or without VNNI.
struct PairWords {
  using Code = int16_t;
  static constexpr int kCodes = 2;

#if defined(__aarch64__)
  struct Sum {
    int32x4_t low, high;
  };
  static constexpr int kSums = 8;

  static INLINE void add(Sum& sum, Words a, Words b) {
    sum.low = vmlal_s16(sum.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    sum.high = vmlal_high_s16(sum.high, (int16x8_t)a, (int16x8_t)b);
  }
  static INLINE Vec floats(Sum sum) { return to_floats((Words)vpaddq_s32(sum.low, sum.high)); }
#else
  using Sum = Ints;
  static constexpr int kSums = FloatWords::kSums;

  // With the intrinsics, GCC copies each sum to another register and back.
  static INLINE void add(Sum& sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX512BW__)
    sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
    sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sum));
#else
    sum += ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
  }
  static INLINE Vec floats(Sum sum) { return to_floats((Words)sum); }
#endif
};

// For a pool of codes of type T.
template <class T>
using WordsFor = std::conditional_t<std::is_same_v<T, float>, FloatWords, PairWords>;

// sums[p][n] += lanes[n] times word p, where the words are `Stride` apart.
template <class A, int Stride, int P, int N>
INLINE void add_products(typename A::Sum (&sums)[P][N], const Words* lanes, const typename A::Code* words) {
  Words own[N];
  UNROLL for (int n = 0; n < N; ++n) own[n] = lanes[n];
  UNROLL for (int p = 0; p < P; ++p) {
    const Words word = Words{} + read<uint32_t>(words + p * Stride * A::kCodes);
    UNROLL for (int n = 0; n < N; ++n) A::add(sums[p][n], own[n], word);
  }
}

}  // namespace farstage
