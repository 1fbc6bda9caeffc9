// One vector type for AVX-512, AVX2 and NEON, and the arithmetic that the kernels share.
//
// Every lane of every function here depends on that lane alone, and the build turns off implicit
// fused multiply-adds. So a value's result does not depend on which tile or thread computed it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace farstage {

#if defined(__AVX512F__)
constexpr int kWidth = 16, kRegisters = 32;
#elif defined(__AVX2__) && defined(__FMA__)
constexpr int kWidth = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kWidth = 4, kRegisters = 32;
#else
constexpr int kWidth = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));
typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
using Bfloat16 = uint16_t;
enum class Half : uint16_t {};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.

// Keeps whole vectors within cache lines.
template <class T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  LineAllocator() = default;
  template <class Other>
  LineAllocator(const LineAllocator<Other>&) {}
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* data, size_t) { ::operator delete(data, kAlignment); }
  bool operator==(const LineAllocator&) const { return true; }
  bool operator!=(const LineAllocator&) const { return false; }
};
template <class T>
using Buffer = std::vector<T, LineAllocator<T>>;

template <class To>
INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Loads that give each narrow integer a word.
INLINE Words load_words(const uint16_t* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__) && defined(__FMA__)
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#elif defined(__aarch64__)
  return (Words)vmovl_u16(vld1_u16(from));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Words load_words(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32(read<__m128i>(from));
#elif defined(__AVX2__) && defined(__FMA__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Vec load(const Bfloat16* from) { return (Vec)(load_words(from) << 16); }
INLINE Vec to_floats(Words small) { return __builtin_convertvector((Ints)small, Vec); }

INLINE Vec where(Ints mask, Vec yes, Vec no) { return (Vec)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // It is `b` if either is NaN.

// The float in the lowest bits of each word. It makes no float32 subnormal on the way, which XLA would flush.
template <int Exponent, int Mantissa>
INLINE Vec small_float(Words bits) {
  constexpr int kBits = Exponent + Mantissa, kBias = (1 << (Exponent - 1)) - 1;
  const Vec normal = (Vec)(((bits & ((1 << kBits) - 1)) << (23 - Mantissa)) + ((127 - kBias) << 23));
  const Vec subnormal = normal + normal - 2.f / (1 << kBias);
  return (Vec)((Words)where(subnormal < normal, subnormal, normal) | (bits << (31 - kBits) & 0x80000000u));
}

INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return (Vec)vcvt_f32_f16(read<float16x4_t>(from));
#else
  return small_float<5, 10>(load_words(reinterpret_cast<const uint16_t*>(from)));
#endif
}

INLINE Ints load_ints(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(__AVX2__) && defined(__FMA__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

INLINE Vec load(const int8_t* from) { return to_floats((Words)load_ints(from)); }

// Replaces each byte of `codes`, which is below 16, by that entry of a table. Every 16 bytes of `table` are a copy of it.
INLINE Words look_up_bytes(Words table, Words codes) {
#if defined(__AVX512BW__)
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  typedef uint8_t Bytes __attribute__((vector_size(4 * kWidth)));
  Bytes found = (Bytes)codes;
  for (int i = 0; i < 4 * kWidth; ++i) found[i] = ((Bytes)table)[found[i]];
  return (Words)found;
#endif
}

// words[index], lane by lane.
INLINE Words gather(const uint32_t* words, Words index) {
#if defined(__AVX512F__)
  return (Words)_mm512_i32gather_epi32((__m512i)index, words, 4);
#elif defined(__AVX2__) && defined(__FMA__)
  return (Words)_mm256_i32gather_epi32(reinterpret_cast<const int*>(words), (__m256i)index, 4);
#else
  return Words{words[index[0]], words[index[1]], words[index[2]], words[index[3]]};
#endif
}

// Drops a line from every cache.
INLINE void evict(const void* line) {
#if defined(__CLFLUSHOPT__)
  _mm_clflushopt(const_cast<void*>(line));
#elif defined(__x86_64__)
  _mm_clflush(line);
#elif defined(__aarch64__) && defined(__linux__)
  __asm__ volatile("dc civac, %0" ::"r"(line) : "memory");
#endif
}

// Loads and stores that may meet the end of a row, `left` values away.
template <class T>
INLINE Vec load_some(const T* from, int64_t left) {
  if (left >= kWidth) return load(from);
  T padded[kWidth] = {};
  std::memcpy(padded, from, left * sizeof(T));
  return load(padded);
}

INLINE void store_some(float* to, Vec v, int64_t left) {
  if (left >= kWidth) return store(to, v);
  float all[kWidth];
  store(all, v);
  if (left > 0) std::memcpy(to, all, left * sizeof(float));
}

INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, int8_t* to) { *to = std::isnan(x) ? 0 : int8_t(std::nearbyint(x)); }
INLINE void narrow(float x, Bfloat16* to) {  // To nearest, ties to even.
  const uint32_t bits = read<uint32_t>(&x);
  *to = std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__) && defined(__FMA__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE float sum(Vec v) {
  float total = 0;
  for (int i = 0; i < kWidth; ++i) total += v[i];
  return total;
}

INLINE float largest(Vec v) {
  float top = v[0];
  for (int i = 1; i < kWidth; ++i) top = std::max(top, float(v[i]));
  return top;
}

// The largest of `size` values, `size` being a multiple of the width.
INLINE float largest(const float* values, int64_t size) {
  Vec best = splat(-INFINITY);
  for (int64_t i = 0; i < size; i += kWidth) best = max(load(values + i), best);
  return largest(best);
}

// 2^x = 2^n 2^r with |r| <= 1/2, and a polynomial for 2^r that is within 2e-7. It is 1 at 0, and zero below -126.5.
INLINE Vec exp2_up_to_0(Vec x) {
  x = max(splat(-127.f), x);
  const Vec shifted = x + (kRounder + 127), r = x - (shifted - (kRounder + 127));
  Vec series = splat(1.32647272e-03f);
  UNROLL for (float term : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.f}) series = fma(series, r, splat(term));
  return series * (Vec)((Words)shifted << 23);
}

// e^x = 2^n e^r with |r| <= ln(2)/2, and Taylor's series for e^r. Zero below -87.
INLINE Vec exp(Vec x) {
  const Ints tiny = x < splat(-87.f);
  x = where(x > splat(88.f), splat(88.f), x);
  const Vec shifter = splat(kRounder);
  const Vec shifted = fma(x, splat(1.44269504f), shifter), n = shifted - shifter;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  Vec series = splat(1.f / 5040);
  UNROLL for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = fma(series, r, splat(term));
  return where(tiny, Vec{}, series * (Vec)(((Words)shifted + 127) << 23));
}

// ln(2^n m) = n ln(2) + 2 atanh((m - 1) / (m + 1)) with m near 1, for positive normal numbers.
INLINE Vec log(Vec x) {
  const Ints n = ((Ints)x - 0x3f3504f3) >> 23;
  const Vec m = (Vec)((Words)x - ((Words)n << 23));
  const Vec s = (m - 1.f) / (m + 1.f);
  Vec series = splat(2.f / 9);
  UNROLL for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fma(series, s * s, splat(term));
  return fma(__builtin_convertvector(n, Vec), splat(0.693147181f), series * s);
}

// The register tile behind every product: sums[r][n] += rows[r][k] * columns(k)[n], in order of k.
template <int R, int N, class Columns>
INLINE void accumulate(Vec (&sums)[R][N], const float* const* rows, int64_t begin, int64_t end,
                       Columns columns) {
  const float* row[R];
  UNROLL for (int r = 0; r < R; ++r) row[r] = rows[r];
  for (int64_t k = begin; k < end; ++k) {
    Vec column[N];
    columns(k, column);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec x = splat(row[r][k]);
      UNROLL for (int n = 0; n < N; ++n) sums[r][n] = fma(x, column[n], sums[r][n]);
    }
  }
}

// Calls `body` with `size`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(int64_t size, Body body) {
  if constexpr (Most > 1) {
    if (size < Most) return with_constant<Most - 1>(size, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Cuts `count` things into even spans of at most `most`, and calls body(first, size).
template <class Body>
INLINE void for_spans(int64_t count, int64_t most, Body body) {
  for (int64_t first = 0, left = ceil_div(count, most); left > 0; --left) {
    const int64_t size = ceil_div(count - first, left);
    body(first, size);
    first += size;
  }
}

// The same, with the size as a compile-time constant.
template <int Most, class Body>
INLINE void for_tiles(int64_t count, Body body) {
  for_spans(count, Most, [&](int64_t first, int64_t size) __attribute__((always_inline)) {
    with_constant<Most>(size, [&](auto constant) { body(first, constant); });
  });
}

}  // namespace farstage
