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
  int64_t rounds;  // Whether its inputs may be rounded: to eight bits for integer codes, or to bfloat16.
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

// Asks for the memory some way past these `Count` words.
template <int Count>
INLINE void prefetch(const uint32_t* words, int64_t ahead = kPrefetchBytes) {
  UNROLL for (int line = 0; line < 4 * Count; line += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(words) + ahead + line, 0, 2);
}

// Reads a panel's scales and minimums, a group of inputs at a time. A weight is its code times `scale`, plus `shift`.
template <class Scale>
class Factors {
 public:
  INLINE Factors(const Matrix& m, int64_t panel, float zero)
      : scales_(m.at<Scale>(m.scales, panel, m.block)), minimums_(m.at<Half>(m.minimums, panel, m.block)),
        subscales_(m.at<int8_t>(m.subscales, panel, m.group)), subminimums_(m.at<int8_t>(m.subminimums, panel, m.group)),
        groups_(m.group ? m.block / m.group : 1), zero_(zero) {}

  INLINE void next(Vec* scale, Vec* shift) {
    if (left_-- == 0) {
      left_ = groups_ - 1;
      take(scales_, block_scale_), take(minimums_, block_minimum_);
    }
    Vec fine[2] = {splat(1), splat(1)}, fine_minimum[2] = {splat(1), splat(1)};
    take(subscales_, fine), take(subminimums_, fine_minimum);
    UNROLL for (int n = 0; n < 2; ++n) {
      scale[n] = block_scale_[n] * fine[n];
      shift[n] = fma(scale[n], splat(-zero_), -(block_minimum_[n] * fine_minimum[n]));
    }
  }

 private:
  template <class T>
  static INLINE void take(const T*& plane, Vec* to) {
    if (!plane) return;
    __builtin_prefetch(plane + 16 * kPanel, 0, 2);
    load_panel(plane, to), plane += kPanel;
  }

  const Scale* scales_;
  const Half* minimums_;
  const int8_t *subscales_, *subminimums_;
  int64_t groups_, left_ = 0;
  float zero_;
  Vec block_scale_[2] = {}, block_minimum_[2] = {};
};

// Calls use(input, two vectors of weights) for each input of a quantised panel, in order.
template <Kind K, int Bits, class Use>
INLINE void decode(const Matrix& m, int64_t panel, Use use) {
  constexpr int kLow = Bits == 8 ? 8 : 4, kHigh = Bits - kLow, kStep = 16;  // No group is shorter than a step.
  const uint32_t* codes = m.at<uint32_t>(m.codes, panel, 32 / kLow);
  const uint32_t* high = m.at<uint32_t>(m.high, panel, 32 / std::max(kHigh, 1));
  const int64_t inputs = m.inputs, group = m.group ? m.group : m.block;
  Factors<std::conditional_t<K == kFp8, float, Half>> factors(m, panel, m.zero);
  Vec scale[2] = {}, shift[2] = {};
  for (int64_t k = 0, group_end = 0; k < inputs; k += kStep, codes += kStep * kLow / 32 * kPanel) {
    if (k == group_end) factors.next(scale, shift), group_end += group;
    prefetch<kStep * kLow / 32 * kPanel>(codes);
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
