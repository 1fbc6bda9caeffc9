// The product of integer codes with inputs rounded to eight bits, 32 at a time. Dot products of bytes are exact, and
// each output adds its blocks in order, so a row's result still depends on no other row.
#pragma once

#include "matrix_units.h"

namespace farstage {

// One row's inputs, as a scale times small integers.
struct Block {
  int8_t codes[kBlockInputs];
  float scale, halves[2], whole;  // The sums of the rounded inputs, for a format's zero and minimum.
};

// Written for the compiler to vectorise. As bits, infinity and NaN are the largest, and so reach the scale.
INLINE void round_block(const float* x, Block& block) {
  int32_t top = 0, codes[kBlockInputs], sums[2] = {};
  for (int i = 0; i < kBlockInputs; ++i) top = std::max(top, read<int32_t>(x + i) & 0x7fffffff);
  const float scale = read<float>(&top) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
  for (int i = 0; i < kBlockInputs; ++i) {
    const float shifted = x[i] * inverse + kRounder;
    codes[i] = int32_t(read<uint32_t>(&shifted) - 0x4b400000u);
  }
  for (int i = 0; i < kBlockInputs; ++i) block.codes[i] = codes[i];
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < kBlockInputs / 2; ++i) sums[half] += int8_t(codes[half * kBlockInputs / 2 + i]);
  block.scale = scale, block.halves[0] = scale * sums[0], block.halves[1] = scale * sums[1];
  block.whole = scale * (sums[0] + sums[1]);
}

// `dot<Bits, N>(codes, x)` sums, in each lane, N words of four codes times the four inputs that go with each word.
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kRounds = true;

template <int Bits, int N>
INLINE Ints dot(const Words* codes, const int8_t* x) {
  Ints total = {};
  UNROLL for (int quad = 0; quad < N; ++quad) {
    const Ints inputs = Ints{} + read<int32_t>(x + 4 * quad);
#if defined(__AVX512VNNI__)
    total = (Ints)_mm512_dpbusd_epi32((__m512i)total, (__m512i)codes[quad], (__m512i)inputs);
#elif defined(__x86_64__)
    total = (Ints)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)codes[quad], (__m256i)inputs);
#else
    const Words centred = Bits == 8 ? codes[quad] ^ 0x80808080u : codes[quad];  // Arm's operands are both signed.
    total = (Ints)vdotq_s32((int32x4_t)total, (int8x16_t)centred, (int8x16_t)inputs);
#endif
  }
  return total;
}
#elif defined(__AVX512BW__) || (defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__))
constexpr bool kRounds = true;

INLINE Shorts multiply_pairs(Words codes, Ints inputs) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#else
  return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#endif
}

INLINE Ints add_pairs(Shorts sums, int16_t factor) {
#if defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(factor));
#else
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(factor));
#endif
}

// Products add up in 16 bits for as long as they cannot overflow. Eight-bit codes would at once, and go by nibbles.
template <int Bits, int N>
INLINE Ints dot(const Words* codes, const int8_t* x) {
  constexpr int kRun = Bits == 8 ? N : std::min(N, 128 >> Bits);
  Ints total = {};
  UNROLL for (int first = 0; first < N; first += kRun) {
    Shorts low = {}, high = {};
    UNROLL for (int quad = first; quad < first + kRun; ++quad) {
      const Ints inputs = Ints{} + read<int32_t>(x + 4 * quad);
      low += multiply_pairs(Bits == 8 ? codes[quad] & 0x0f0f0f0fu : codes[quad], inputs);
      if (Bits == 8) high += multiply_pairs(codes[quad] >> 4 & 0x0f0f0f0fu, inputs);
    }
    total += add_pairs(low, 1);
    if (Bits == 8) total += add_pairs(high, 16);
  }
  return total;
}
#else
constexpr bool kRounds = false;

template <int Bits, int N>
Ints dot(const Words* codes, const int8_t* x) { return Ints{}; }
#endif

#if defined(__aarch64__)
constexpr int kCentred = 128;  // What `dot` has taken off an eight-bit code.
#else
constexpr int kCentred = 0;
#endif

// Adds the products of one group of a block's inputs.
template <int Groups>
INLINE Vec add_group(Vec total, Ints products, Vec scale, Vec shift, const Block& block, int group) {
  total = fma(to_floats((Words)products), scale * block.scale, total);
  return fma(shift, splat(Groups == 1 ? block.whole : block.halves[group]), total);
}

template <class Decoder>
INLINE FactorsOf<Decoder> factors_for_bytes(const Matrix& m, int64_t panel) {
  return FactorsOf<Decoder>(m, panel, m.zero + Decoder::kOffset - (Decoder::kBits == 8 ? kCentred : 0));
}

// As `multiply_blocks`, below. The matrix unit takes as many rows as it can.
template <class Decoder>
__attribute__((noinline)) void multiply_on_matrix_unit(Decoder codes, const Matrix& m, int64_t panel, const Block* x,
                                                       int64_t rows, Vec* sums) {
  constexpr int Groups = Decoder::kGroups;
  const MatrixUnit<Groups> unit{};
  const int64_t taken = rows - rows % unit.kRows;
  auto factors = factors_for_bytes<Decoder>(m, panel);
  BlockProducts<Groups> products;
  for (int64_t k = 0, inputs = m.inputs; k < inputs; k += kBlockInputs, x += rows, codes.next()) {
    Words quads[2][kQuads];
    UNROLL for (int n = 0; n < 2; ++n) codes.unpack(n, quads[n]);
    unit.template multiply<Decoder::kBits>(quads, x->codes, sizeof(Block), taken, products);
    for (int64_t row = taken; row < rows; ++row)
      UNROLL for (int i = 0; i < 2 * Groups; ++i) {
        const int quad = i / 2 * kQuads / Groups;
        products[i / 2][i % 2][row] = dot<Decoder::kBits, kQuads / Groups>(quads[i % 2] + quad, x[row].codes + 4 * quad);
      }
    Vec scale[Groups][2], shift[Groups][2];
    factors.next(scale, shift);
    for (int64_t row = 0; row < rows; ++row)
      UNROLL for (int n = 0; n < 2; ++n) {
        Vec total = sums[2 * row + n];
        UNROLL for (int group = 0; group < Groups; ++group)
          total = add_group<Groups>(total, products[group][n][row], scale[group][n], shift[group][n], x[row], group);
        sums[2 * row + n] = total;
      }
  }
}

// Adds one panel's products to sums[row][2]. `x` has a block for each row, then the next block for each, and so on.
// A block's codes are unpacked once and serve every row, whose sums stay in the cache. So there are no tiles.
template <class Decoder>
__attribute__((noinline)) void multiply_blocks(Decoder codes, const Matrix& m, int64_t panel, const Block* x,
                                               int64_t rows, Vec* sums) {
  constexpr int Bits = Decoder::kBits;
  constexpr int Groups = Decoder::kGroups;
  constexpr int kTogether = kRegisters == 32 ? 2 : 1;  // The panel's vectors that share each load of the inputs.
  if constexpr (MatrixUnit<Groups>::kRows > 0)
    if (rows >= 16 && uses_matrix_unit) return multiply_on_matrix_unit(codes, m, panel, x, rows, sums);
  auto factors = factors_for_bytes<Decoder>(m, panel);
  for (int64_t k = 0, inputs = m.inputs; k < inputs; k += kBlockInputs, x += rows, codes.next()) {
    Vec scale[Groups][2], shift[Groups][2];
    factors.next(scale, shift);
    UNROLL for (int first = 0; first < 2; first += kTogether) {
      Words quads[kTogether][kQuads];
      UNROLL for (int n = 0; n < kTogether; ++n) codes.unpack(first + n, quads[n]);
      for (int64_t row = 0; row < rows; ++row) {
        const Block& block = x[row];
        Vec totals[kTogether];
        UNROLL for (int n = 0; n < kTogether; ++n) {
          totals[n] = sums[2 * row + first + n];
          UNROLL for (int group = 0; group < Groups; ++group) {
            const int quad = group * kQuads / Groups;
            const Ints products = dot<Bits, kQuads / Groups>(quads[n] + quad, block.codes + 4 * quad);
            totals[n] = add_group<Groups>(totals[n], products, scale[group][first + n], shift[group][first + n], block, group);
          }
        }
        UNROLL for (int n = 0; n < kTogether; ++n) sums[2 * row + first + n] = totals[n];
      }
    }
  }
}

}  // namespace farstage
