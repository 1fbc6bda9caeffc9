// From a lane's two runs, as they are stored, to bfloat16 for the tensor cores.
//
// A code of up to eight bits, taken as a bfloat16, is a subnormal number or one of the first normal ones: the code
// times 2^-133. So a mask and one fused multiply-add make two weights. Their scale would overflow at 2^133 times its
// size, so such weights come out too small by `kResultScale`, which the sums get back.
#pragma once

#include "staging.h"

namespace farstage {

constexpr bool kHasCodes = kKind == Kind::integer || kKind == Kind::table || kKind == Kind::grid;
constexpr float kResultScale = kHasCodes ? 0x1p24f : 1;

DEVICE u32 twice(float x) { return pack_bfloat16(x, x); }

// Makes pairs of weights that are (code - middle) * scale + centre.
class Scaler {
 public:
  // The scale is rounded about the middle code, where its error is least.
  DEVICE Scaler(float scale, int middle, float centre)
      : scale_(twice(scale * (0x1p109f))),
        shift_(twice(fmaf(as_float(scale_ & 0xffff0000) * 0x1p-109f, -middle / kResultScale, centre / kResultScale))) {}

  // Each half of `codes` has one code, from bit `place` up, and is otherwise zero.
  DEVICE u32 pair(u32 codes, int place = 0) const {
    constexpr u32 kMinusZero = 0x80008000;
    const u32 scale = place ? fma_bfloat16(scale_, (127 - place) * 0x00800080, kMinusZero) : scale_;
    return fma_bfloat16(codes, scale, shift_);
  }

  // Of bytes 0 and 2 of a word, or of bytes 1 and 3.
  DEVICE u32 bytes(u32 word, int odd) const { return pair(odd ? permute_bytes(word, 0, 0x4341) : word & 0x00ff00ff); }

 private:
  u32 scale_;
  u32 shift_;
};

class Decoder {
 public:
  DEVICE explicit Decoder(Ptr<const Words> stage)
      : codes_(stage), high_(stage), signs_(stage), tops_(stage), scales_(stage), minimums_(stage), zeros_(stage),
        subscales_(stage), subminimums_(stage) {}

  // Eight weights, paired as (0, 2), (1, 3), (4, 6), (5, 7). A stage of zeros gives finite ones.
  DEVICE Words piece(int half, int piece, const Weights& weights) const {
    if constexpr (kKind == Kind::fp8) return fp8_piece(half, piece);
    else if constexpr (kKind == Kind::integer) return integer_piece(half, piece, weights);
    else if constexpr (kKind == Kind::grid) return grid_piece(half, piece, weights);
    else if constexpr (kKind == Kind::table) return table_piece(codes_.word(half, piece), scale(half, piece), weights);
    else return float_piece(half, piece);
  }

 private:
  static constexpr int kLowBits = run_bytes(kCodes) * 8 / kRun;
  static constexpr int kHighBits = run_bytes(kHigh) * 8 / kRun;

  DEVICE Words float_piece(int half, int piece) const {
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 first = codes_.word(half, 4 * piece + (i & 2));
      const u32 both = permute_bytes(first, codes_.word(half, 4 * piece + (i | 1)), i % 2 ? 0x7632 : 0x5410);
      x.w[i] = kKind == Kind::float16 ? pack_bfloat16(from_float16(both), from_float16(both >> 16)) : both;
    }
    return x;
  }

  // A code's bits, moved to a bfloat16's places, are its value over 2^120.
  DEVICE Words fp8_piece(int half, int piece) const {
    const u32 scale = twice(block_scale(half) * 0x1p120f);
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 both = codes_.word(half, 2 * piece + i / 2) << (i % 2 ? 0 : 8);
      x.w[i] = fma_bfloat16(and_or(both, 0x80008000, both >> 4 & 0x07f007f0), scale, 0x80008000);
    }
    return x;
  }

  // A *quad* is four codes, one in each byte of a word.
  DEVICE Words integer_piece(int half, int piece, const Weights& weights) const {
    constexpr int kMiddle = 1 << (kLowBits + kHighBits) >> 1;
    constexpr u32 kLowMask = (1 << kLowBits) - 1;
    const float step = scale(half, piece);
    const Scaler scaler(step, kMiddle, fmaf(kMiddle - weights.zero, step, -minimum(half, piece)));
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int quad = 2 * piece + i / 2;
      const u32 low = codes_.word(half, quad * kLowBits / 8);
      const int place = quad * kLowBits % 8;
      if constexpr (kHighBits > 0) {
        const u32 high = high_.word(half, quad * kHighBits / 8);
        const int from = quad * kHighBits % 8;
        const u32 moved = from < kLowBits ? high << (kLowBits - from) : high >> (from - kLowBits);
        constexpr u32 kHighMask = ((1 << kHighBits) - 1) << kLowBits;
        x.w[i] = scaler.bytes(and_or(low >> place, kLowMask * 0x01010101, moved & kHighMask * 0x01010101), i % 2);
      } else if constexpr (kLowBits == 8) {
        x.w[i] = scaler.bytes(low, i % 2);
      } else {
        x.w[i] = scaler.pair(low >> i % 2 * 8 & (kLowMask << place) * 0x00010001, place);
      }
    }
    return x;
  }

  // Four codes' entries in the format's table, plus 128. The table is four words, so that this needs no memory.
  static DEVICE u32 look_up(u32 nibbles, const Weights& weights) {
    const u32 low = permute_bytes(weights.table0, weights.table1, nibbles & 0x7777);
    const u32 high = permute_bytes(weights.table2, weights.table3, nibbles & 0x7777);
    return permute_bytes(low, high, and_or(nibbles >> 1, 0x4444, 0x3210));
  }

  // The piece that a word of four-bit codes stands for.
  static DEVICE Words table_piece(u32 codes, float scale, const Weights& weights) {
    const Scaler scaler(scale, 128, 0);
    const u32 first = look_up(codes, weights);         // Of codes 0, 4, 1, 5.
    const u32 second = look_up(codes >> 16, weights);  // Of codes 2, 6, 3, 7.
    Words x;
    UNROLL for (int i = 0; i < 4; ++i)
      x.w[i] = scaler.bytes(permute_bytes(first, second, i / 2 ? 0x7531 : 0x6420), i % 2);
    return x;
  }

  // `grids.py` describes the planes. An index is a byte and any top bits, and stands for four or eight weights.
  DEVICE Words grid_piece(int half, int piece, const Weights& weights) const {
    constexpr int kIndexes = run_bytes(kCodes);
    constexpr int kTopBits = run_bytes(kTops) * 8 / kIndexes;
    const auto entry = [&](int place) {
      const u32 low = codes_.word(half, place / 4) >> place % 4 * 8 & 255;
      const u32 top = tops_.bits(half) >> place * kTopBits & ((1 << kTopBits) - 1);
      return load(weights.codebook + (top << 8 | low));
    };
    u32 codes = kIndexes == kPieces ? entry(piece) : entry(2 * piece) | entry(2 * piece + 1) << 4;
    if constexpr (run_bytes(kSigns) > 0) codes = and_or(signs_.word(half, 0) << (3 - piece), 0x88888888, codes);
    const float subscale = 2 * fine(subscales_, half, piece) + 1;
    return table_piece(codes, block_scale(half) * weights.subscale_unit * subscale, weights);
  }

  DEVICE float block_scale(int half) const {
    const u32 bits = scales_.bits(half);
    if (kScaleKind == Kind::float32) return as_float(bits);
    if (kScaleKind == Kind::e8m0) return as_float((bits & 255) << 23);
    return kScaleKind == Kind::bfloat16 ? as_float(bits << 16) : from_float16(bits);
  }

  DEVICE float scale(int half, int piece) const {
    if constexpr (kSubscaleKind == Kind::fp8) {
      // An E4M3 code's bits, moved to a float16's places, are its value over 256.
      const u32 code = subscales_.bits(half, piece * kRun / kGroup / kPieces);
      return block_scale(half) * 256 * from_float16((code << 8 & 0x8000) | (code << 7 & 0x3f80));
    }
    return kGroup ? block_scale(half) * fine(subscales_, half, piece) : block_scale(half);
  }

  DEVICE float minimum(int half, int piece) const {
    if (run_bytes(kZeros)) return block_scale(half) * int8_t(zeros_.bits(half));
    if (!run_bytes(kMinimums)) return 0;
    const float coarse = from_float16(minimums_.bits(half));
    return kGroup ? coarse * fine(subminimums_, half, piece) : coarse;
  }

  // A piece's subscale or subminimum. With four bits, a byte has those of a run's two groups, or of two runs.
  template <class Bytes>
  static DEVICE float fine(const Bytes& bytes, int half, int piece) {
    if (kSubscaleBits == 8) return int8_t(bytes.bits(half, piece * Bytes::kCount / kPieces));
    return bytes.bits(half) >> 4 * (kGroup == kRun ? fragment_column() % 2 : piece / 2) & 15;
  }

  Codes<kCodes> codes_;
  Codes<kHigh> high_;
  Codes<kSigns> signs_;
  Factors<kTops> tops_;
  Factors<kScales> scales_;
  Factors<kMinimums> minimums_;
  Factors<kZeros> zeros_;
  Factors<kSubscales, 1> subscales_;
  Factors<kSubminimums, 1> subminimums_;
};

// One piece of a panel, as the left operands of two `mma`.
struct Fragments {
  Words operands[2];

  static DEVICE Fragments of(const Decoder& decoder, int piece, const Weights& weights) {
    const Words low = decoder.piece(0, piece, weights);
    const Words high = decoder.piece(1, piece, weights);
    return {{{{low.w[0], high.w[0], low.w[1], high.w[1]}}, {{low.w[2], high.w[2], low.w[3], high.w[3]}}}};
  }

  DEVICE void multiply(float (&sums)[4], Words inputs) const {
    mma(sums, operands[0], inputs.w[0], inputs.w[1]);
    mma(sums, operands[1], inputs.w[2], inputs.w[3]);
  }
};

}  // namespace farstage
