// Weights go from memory to registers, and are decoded there for the tensor cores.
//
// A format's decoder is a struct that holds a lane's two runs as they are stored, and has:
//
//   read(run)                    loads them
//   piece(half, piece, weights)  eight weights as bfloat16, paired as (0, 2), (1, 3), (4, 6), (5, 7)
//   kInFlight                    how many chunks a warp should have asked for, to keep memory busy
//
// A decoder of all zeros must give zeros. A new format needs one such struct, and a line in `bindings.cu`.
#pragma once

#include "planes.h"

namespace farstage {

DEVICE u32 twice(float x) { return pack_bfloat16(x, x); }

// (byte - 128) * scale.
DEVICE float scaled_byte(u32 word, int byte, float scale) {
  return fmaf(byte_above_32768(word, byte), scale, -32896.f * scale);
}

struct Bfloat16Decoder {
  static constexpr int kInFlight = 2;
  Codes<16> codes;

  DEVICE void read(const Run& run) { codes.read(run, run.weights.codes); }

  DEVICE Words piece(int half, int piece, const Weights&) const {
    const Words& x = codes.parts[half][piece];
    Words paired;
    UNROLL for (int i = 0; i < 4; ++i) paired.w[i] = permute_bytes(x.w[i & 2], x.w[i | 1], i % 2 ? 0x7632 : 0x5410);
    return paired;
  }
};

struct Float16Decoder : Bfloat16Decoder {
  DEVICE Words piece(int half, int piece, const Weights& weights) const {
    Words x = Bfloat16Decoder::piece(half, piece, weights);
    UNROLL for (int i = 0; i < 4; ++i) x.w[i] = pack_bfloat16(from_float16(x.w[i]), from_float16(x.w[i] >> 16));
    return x;
  }
};

struct Fp8Decoder {
  static constexpr int kInFlight = 3;
  Codes<8> codes;
  FloatPair scales;

  DEVICE void read(const Run& run) {
    codes.read(run, run.weights.codes);
    scales = run.of_block<FloatPair>(run.weights.scales);
  }

  // A code's bits, moved to a bfloat16's places, are its value over 2^120.
  DEVICE Words piece(int half, int piece, const Weights&) const {
    const u32 scale = twice(scales.v[half] * 0x1p120f);
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 both = codes.word(half, 2 * piece + i / 2) << (i % 2 ? 0 : 8);
      x.w[i] = fma_bfloat16(and_or(both, 0x80008000, both >> 4 & 0x07f007f0), scale, 0x80008000);
    }
    return x;
  }
};

struct Int8Decoder {
  static constexpr int kInFlight = 3;
  Codes<8> codes;
  u32 scales;

  DEVICE void read(const Run& run) {
    codes.read(run, run.weights.codes);
    scales = run.of_block<u32>(run.weights.scales);
  }

  DEVICE Words piece(int half, int piece, const Weights&) const {
    const float scale = from_float16(scales >> 16 * half);
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = codes.word(half, 2 * piece + i / 2);
      x.w[i] = pack_bfloat16(scaled_byte(word, i % 2, scale), scaled_byte(word, i % 2 + 2, scale));
    }
    return x;
  }
};

// Two or four bits in one plane, and any more in a second.
template <int kBits, class Scales>
struct SmallIntDecoder {
  static constexpr int kLowBits = kBits < 4 ? 2 : 4;
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr int kInFlight = kBits <= 4 ? 4 : 3;
  static constexpr int kMiddle = 1 << (kBits - 1);
  Codes<kLowBits> low;
  Codes<kHighBits> high;
  Scales factors;

  DEVICE void read(const Run& run) {
    low.read(run, run.weights.codes);
    factors.read(run);
    high.read(run, run.weights.high);
  }

  // A code in the low bits of 128's is 128 + code. It is centred before it is scaled, which keeps the rounding small.
  DEVICE Words piece(int half, int piece, const Weights& weights) const {
    constexpr u32 kBoth = 0x00010001;
    const float scale = factors.scale(weights, half, piece);
    const u32 shift = twice(fmaf(kMiddle - weights.zero, scale, -factors.minimum(weights, half, piece)));
    Words x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int quad = 2 * piece + i / 2;
      u32 both = and_or(pair_at(low, half, quad, i % 2, 0), ((1 << kLowBits) - 1) * kBoth, 0x4300 * kBoth);
      if constexpr (kHighBits > 0)
        both = and_or(pair_at(high, half, quad, i % 2, kLowBits), ((1 << kBits) - (1 << kLowBits)) * kBoth, both);
      const u32 centred = fma_bfloat16(both, 0x3f80 * kBoth, (0xc300 + kMiddle) * kBoth);
      x.w[i] = fma_bfloat16(centred, twice(scale), shift);
    }
    return x;
  }

  // One plane's bits of codes 4 * quad + odd and 4 * quad + odd + 2, moved to bit `to` of each half of a word.
  template <int kPlaneBits>
  static DEVICE u32 pair_at(const Codes<kPlaneBits>& plane, int half, int quad, int odd, int to) {
    const u32 word = plane.word(half, quad * kPlaneBits / 8);
    const int from = 8 * odd + quad * kPlaneBits % 8;
    return from < to ? word << (to - from) : word >> (from - to);
  }
};

// Four codes' entries in the format's table, plus 128. The table is four words, so that this needs no memory.
DEVICE u32 look_up(const Weights& weights, u32 nibbles) {
  const u32 low = permute_bytes(weights.table0, weights.table1, nibbles & 0x7777);
  const u32 high = permute_bytes(weights.table2, weights.table3, nibbles & 0x7777);
  return permute_bytes(low, high, and_or(nibbles >> 1, 0x4444, 0x3210));
}

// The piece that a word of four-bit codes stands for.
DEVICE Words table_piece(const Weights& weights, u32 codes, float scale) {
  const u32 first = look_up(weights, codes);         // Of codes 0, 4, 1, 5.
  const u32 second = look_up(weights, codes >> 16);  // Of codes 2, 6, 3, 7.
  Words x;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int byte = i % 2 * 2 + i / 2;
    x.w[i] = pack_bfloat16(scaled_byte(first, byte, scale), scaled_byte(second, byte, scale));
  }
  return x;
}

struct TableDecoder {
  static constexpr int kInFlight = 4;
  Codes<4> codes;
  Factors<1> factors;

  DEVICE void read(const Run& run) {
    codes.read(run, run.weights.codes);
    factors.read(run);
  }

  DEVICE Words piece(int half, int piece, const Weights& weights) const {
    return table_piece(weights, codes.word(half, piece), factors.scale(weights, half, piece));
  }
};

// `grids.py` describes the planes. An index stands for kWidth weights.
template <int kWidth>
struct GridDecoder {
  static constexpr int kInFlight = 4;
  static constexpr int kIndexes = kRun / kWidth;
  Codes<kIndexes / 4> indexes;
  Codes<1> signs;
  u32 tops;
  u32 scales;
  u32 subscales;

  DEVICE void read(const Run& run) {
    const Weights& weights = run.weights;
    indexes.read(run, weights.codes);
    if (weights.signs) signs.read(run, weights.signs);
    if (kIndexes * weights.top_bits == 16) tops = run.factors<u32>(weights.tops, weights.runs(), run.index());
    if (kIndexes * weights.top_bits == 8) tops = run.factors<u16>(weights.tops, weights.runs(), run.index());
    scales = run.of_block<u32>(weights.scales);
    const int shift = weights.group == kRun;  // Then two runs share a byte.
    subscales = run.factors<u16>(weights.subscales, weights.runs() >> shift, run.index() >> shift);
  }

  DEVICE Words piece(int half, int piece, const Weights& weights) const {
    u32 codes;
    if constexpr (kWidth == kPiece) codes = entry(weights, half, piece);
    else codes = entry(weights, half, 2 * piece) | entry(weights, half, 2 * piece + 1) << 4;
    codes = and_or(signs.word(half, 0) << (3 - piece), 0x88888888, codes);

    const int upper = weights.group == kRun ? fragment_column() % 2 : piece / 2;
    const u32 subscale = subscales >> (8 * half + 4 * upper) & 15;
    return table_piece(weights, codes, from_float16(scales >> 16 * half) * weights.subscale_unit * (2 * subscale + 1));
  }

  DEVICE u32 entry(const Weights& weights, int half, int place) const {
    const u32 low = indexes.word(half, place / 4) >> (place % 4 * 8) & 255;
    const u32 top = tops >> ((kIndexes * half + place) * weights.top_bits) & ((1 << weights.top_bits) - 1);
    return load(weights.codebook + (top << 8 | low));
  }
};

}  // namespace farstage
