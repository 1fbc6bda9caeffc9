// Reads a quantised panel's scales and minimums, a block of 32 inputs at a time.
#pragma once

#include "weights.h"

namespace farstage {

// How a subscale is stored: in a byte; in half of one; as a grid's, where s counts as (2s + 1) / divisor; or as E4M3,
// under a float32 scale.
enum class Subscales { kBytes, kNibbles, kOddNibbles, kE4m3 };

// A panel's E4M3 codes, over `kFp8Unit`.
INLINE void load_e4m3(const uint8_t* from, Vec* to) {
  typedef uint16_t Lanes __attribute__((vector_size(sizeof(Shorts))));
#if defined(__AVX512BW__)
  const Lanes codes = (Lanes)_mm512_cvtepu8_epi16(read<__m256i>(from));
#elif defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  const Lanes codes = (Lanes)_mm256_cvtepu8_epi16(read<__m128i>(from));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kPanel)));
  const Lanes codes = __builtin_convertvector(read<Bytes>(from), Lanes);
#endif
  const Shorts halves = to_halves((Shorts)(codes << 8));
  Half apart[kPanel];
  std::memcpy(apart, &halves, sizeof apart);
  load_panel(apart, to);
}

// A block has `Groups` groups of inputs. In each, a weight is its code times `scale`, plus `shift`.
template <int Groups, Subscales Form>
class Factors {
 public:
  INLINE Factors(const Matrix& m, int64_t panel, float zero)
      : scales_(m.at<Scale>(kScales, panel, m.block)),
        minimums_(m.at<Half>(kMinimums, panel, m.block)),
        zeros_(m.at<int8_t>(kZeros, panel, m.block)),
        subscales_(m.at<Subscale>(kSubscales, panel, kGroupsPerByte * m.group)),
        subminimums_(m.at<Subscale>(kSubminimums, panel, kGroupsPerByte * m.group)),
        blocks_(m.block / kBlockInputs),
        bfloat16_scales_(m.scale_kind == kBfloat16),
        unit_(Form == Subscales::kOddNibbles ? 1.f / m.divisor : 1),
        zero_{splat(zero), splat(zero)} {}

  INLINE void next(Vec (&scale)[Groups][2], Vec (&shift)[Groups][2]) {
    if (left_-- == 0) read_scales();
    UNROLL for (int group = 0; group < Groups; ++group) {
      Vec fine[2] = {splat(1), splat(1)};
      Vec fine_minimum[2] = {splat(1), splat(1)};
      take_subscales(subscales_, group, fine);
      if (kMayHaveMinimums) take_subscales(subminimums_, group, fine_minimum);
      UNROLL for (int n = 0; n < 2; ++n) {
        scale[group][n] = block_scale_[n] * fine[n];
        if (Form == Subscales::kE4m3) shift[group][n] = scale[group][n] * -zero_[n];
        else shift[group][n] = fma(scale[group][n], -zero_[n], -(block_minimum_[n] * fine_minimum[n]));
      }
    }
    odd_block_ = !odd_block_;
  }

 private:
  using Subscale = std::conditional_t<Form == Subscales::kBytes, int8_t, uint8_t>;
  using Scale = std::conditional_t<Form == Subscales::kE4m3, float, uint16_t>;
  static constexpr int kGroupsPerByte = Form == Subscales::kBytes || Form == Subscales::kE4m3 ? 1 : 2;
  static constexpr bool kMayHaveMinimums = Form == Subscales::kBytes || Form == Subscales::kNibbles;

  INLINE void read_scales() {
    left_ = blocks_ - 1;
    __builtin_prefetch(scales_ + 16 * kPanel, 0, kCodesLocality);
    UNROLL for (int n = 0; n < 2; ++n) {
      const Scale* bits = scales_ + n * kWidth;
      if constexpr (Form == Subscales::kE4m3) block_scale_[n] = load(bits) * kFp8Unit;
      else block_scale_[n] = bfloat16_scales_ ? load(bits) : load(reinterpret_cast<const Half*>(bits));
      if (Form == Subscales::kOddNibbles) block_scale_[n] *= unit_;
    }
    scales_ += kPanel;
    take(minimums_, block_minimum_);
    take(zeros_, zero_);
  }

  template <class T>
  static INLINE void take(const T*& plane, Vec* to) {
    if (!plane) return;
    __builtin_prefetch(plane + 16 * kPanel, 0, kCodesLocality);
    load_panel(plane, to);
    plane += kPanel;
  }

  INLINE void take_subscales(const Subscale*& plane, int group, Vec* to) {
    if constexpr (Form == Subscales::kBytes) {
      take(plane, to);
    } else if constexpr (Form == Subscales::kE4m3) {
      __builtin_prefetch(plane + 32 * kPanel, 0, kCodesLocality);
      load_e4m3(plane, to);
      plane += kPanel;
    } else {
      const bool upper = Groups == 2 ? group : odd_block_;
      UNROLL for (int n = 0; n < 2; ++n) {
        const Words both = load_words(plane + n * kWidth);
        const Words nibbles = upper ? both >> 4 : both & 15;
        to[n] = to_floats(Form == Subscales::kOddNibbles ? nibbles + nibbles + 1 : nibbles);
      }
      if (!upper) return;
      __builtin_prefetch(plane + 16 * kPanel, 0, kCodesLocality);
      plane += kPanel;
    }
  }

  const Scale* scales_;
  const Half* minimums_;
  const int8_t* zeros_;
  const Subscale* subscales_;
  const Subscale* subminimums_;
  int64_t blocks_;  // That share a scale.
  bool bfloat16_scales_;
  float unit_;
  Vec zero_[2];
  int64_t left_ = 0;
  bool odd_block_ = false;
  Vec block_scale_[2] = {};
  Vec block_minimum_[2] = {};
};

}  // namespace farstage
