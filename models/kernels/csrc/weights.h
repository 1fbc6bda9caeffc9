// Reads a panel of weights in any format as vectors of floats. `formats.py` defines the formats.
//
// A panel is two vectors of outputs. Each of its planes is stored input by input, and so streams from
// memory in one run.
#pragma once

#include "simd.h"

namespace farstage {

constexpr int kPanel = 2 * kWidth;
constexpr int64_t kPrefetchBytes = 4096;

enum Kind : int64_t { kFloat32, kBfloat16, kFloat16, kFp8, kInteger, kTable };

struct Description {
  int64_t kind, bits, zero, block, group, has_minimums, inputs, outputs;
};

// A stack of matrices. Its panels are numbered through the whole stack.
struct Matrix : Description {
  const void *codes, *high = nullptr, *scales = nullptr, *minimums = nullptr;
  const void *subscales = nullptr, *subminimums = nullptr;

  // `next()` gives the planes that the format has, in order.
  template <class Next>
  Matrix(const Description& description, Next next) : Description(description), codes(next()) {
    if (kind < kFp8) return;
    if (bits % 4) high = next();
    scales = next();
    if (has_minimums) minimums = next();
    if (group) subscales = next();
    if (group && has_minimums) subminimums = next();
  }

  int64_t panels() const { return ceil_div(outputs, kPanel); }

  // Where a panel starts in a plane that has an entry for every `covers` inputs.
  template <class T>
  const T* at(const void* plane, int64_t panel, int64_t covers) const {
    return plane ? static_cast<const T*>(plane) + panel * (inputs / covers) * kPanel : nullptr;
  }
};

template <class T>
INLINE void load_panel(const T* from, Vec* to) {
  to[0] = load(from);
  to[1] = load(from + kWidth);
}

// Each word holds a column of the first vector in its low half and one of the second in its high half.
INLINE void load_panel(const Bfloat16* from, Vec* to) {
  const Words words = read<Words>(from);
  to[0] = (Vec)(words << 16);
  to[1] = (Vec)(words & 0xffff0000u);
}

alignas(64) constexpr float kTableValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
alignas(64) constexpr float kNibbleValues[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// What a code stands for. Its bits are the lowest of `low`, and any more the lowest of `high`.
template <Kind K, int Bits>
INLINE Vec value_of(Words low, Words high) {
  if constexpr (K == kFp8) return small_float<4, 3>(low);
  else if constexpr (K == kTable) return look_up(kTableValues, low);
  else if constexpr (Bits == 4 && kWidth == 16) return look_up(kNibbleValues, low);  // One instruction, not two.
  else if constexpr (Bits % 4 == 0) return __builtin_convertvector((Ints)(low & ((1 << Bits) - 1)), Vec);
  else return __builtin_convertvector((Ints)((low & 15) | (high << 4 & ((1 << Bits) - 16))), Vec);
}

// Calls use(input, two vectors of weights) for each input of a quantised panel, in order.
template <Kind K, int Bits, class Use>
INLINE void decode(const Matrix& m, int64_t panel, Use use) {
  using Scale = std::conditional_t<K == kFp8, float, Half>;
  constexpr int kLow = Bits == 8 ? 8 : 4, kHigh = Bits - kLow, kStep = 16;  // No group is shorter than a step.
  const uint32_t* codes = m.at<uint32_t>(m.codes, panel, 32 / kLow);
  const uint32_t* high = m.at<uint32_t>(m.high, panel, 32 / std::max(kHigh, 1));
  const Scale* scales = m.at<Scale>(m.scales, panel, m.block);
  const Half* minimums = m.at<Half>(m.minimums, panel, m.block);
  const int8_t* subscales = m.at<int8_t>(m.subscales, panel, m.group);
  const int8_t* subminimums = m.at<int8_t>(m.subminimums, panel, m.group);
  const int64_t inputs = m.inputs, block = m.block, group = m.group ? m.group : m.block;
  const float zero = m.zero;
  Vec block_scale[2] = {}, block_minimum[2] = {}, scale[2] = {}, shift[2] = {};
  for (int64_t k = 0, block_end = 0, group_end = 0; k < inputs; k += kStep, codes += kStep * kLow / 32 * kPanel) {
    if (k == block_end) {
      load_panel(scales, block_scale), scales += kPanel, block_end += block;
      if (minimums) load_panel(minimums, block_minimum), minimums += kPanel;
    }
    if (k == group_end) {
      Vec fine[2] = {splat(1), splat(1)}, fine_minimum[2] = {splat(1), splat(1)};
      if (subscales) load_panel(subscales, fine), subscales += kPanel;
      if (subminimums) load_panel(subminimums, fine_minimum), subminimums += kPanel;
      UNROLL for (int n = 0; n < 2; ++n) {
        scale[n] = block_scale[n] * fine[n];
        shift[n] = -(scale[n] * zero + block_minimum[n] * fine_minimum[n]);
      }
      group_end += group;
    }
    UNROLL for (int line = 0; line < kStep * kLow / 8 * kPanel; line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(codes) + kPrefetchBytes + line, 0, 2);
    Words top[2] = {};
    if constexpr (kHigh > 0) {
      UNROLL for (int n = 0; n < 2; ++n)
        top[n] = read<Words>(high + k * kHigh / 32 * kPanel + n * kWidth) >> uint32_t(k * kHigh % 32 / 4);
    }
    UNROLL for (int j = 0; j < kStep; ++j) {
      const int word = j * kLow / 32, place = j % (32 / kLow);
      Vec weights[2];
      UNROLL for (int n = 0; n < 2; ++n) {
        const Words low = read<Words>(codes + word * kPanel + n * kWidth) >> (place % 4 * 8 + place / 4 * kLow);
        weights[n] = fma(value_of<K, Bits>(low, top[n] >> (j % 4 * 8 + j / 4 * kHigh)), scale[n], shift[n]);
      }
      use(k + j, weights);
    }
  }
}

// Calls `body` with a quantised matrix's kind and bits as compile-time constants.
template <class Body>
void with_codes(const Matrix& m, Body body) {
  using std::integral_constant;
  if (m.kind == kFp8) return body(integral_constant<Kind, kFp8>{}, integral_constant<int, 8>{});
  if (m.kind == kTable) return body(integral_constant<Kind, kTable>{}, integral_constant<int, 4>{});
  if (m.bits == 8) return body(integral_constant<Kind, kInteger>{}, integral_constant<int, 8>{});
  with_constant<3>(m.bits - 3, [&](auto extra) {
    body(integral_constant<Kind, kInteger>{}, integral_constant<int, 3 + decltype(extra)::value>{});
  });
}

}  // namespace farstage
