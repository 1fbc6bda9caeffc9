// Where a lane's weights are in each plane, and how it loads them. `layouts.py` packs them.
//
// A *panel* is 16 outputs. In each chunk of its inputs, lane 4g + t owns run t of outputs g and g + 8, which are the
// lane's two *halves*. Nothing here computes with what it has just loaded, so that several runs can be in flight.
#pragma once

#include "activations.h"

namespace farstage {

constexpr int kPanel = 16;

// One layer's matrices. A plane that the format lacks is null.
struct Weights {
  Ptr<const u32> codes;
  Ptr<const u32> high;
  Ptr<const uint8_t> tops;
  Ptr<const u32> signs;
  Ptr<const u16> scales;
  Ptr<const u16> minimums;
  Ptr<const int8_t> zeros;
  Ptr<const int8_t> subscales;
  Ptr<const int8_t> subminimums;
  int inputs;
  int outputs;
  int zero;
  int block;
  int group;
  bool bfloat16_scales;
  u32 table0, table1, table2, table3;  // Sixteen bytes: each entry of the format's table, plus 128.

  // Of a grid.
  Ptr<const u32> codebook;
  int top_bits;
  float subscale_unit;
  ARGUMENTS(codes, high, tops, signs, scales, minimums, zeros, subscales, subminimums, inputs, outputs, zero, block, group,
            bfloat16_scales, table0, table1, table2, table3, codebook, top_bits, subscale_unit)

  HOST_DEVICE int runs() const { return ceil_div(inputs, kRun); }
  HOST_DEVICE int chunks() const { return ceil_div(inputs, kChunk); }
  HOST_DEVICE int panels() const { return ceil_div(outputs, kPanel); }
};

// Where one lane's run is in each kind of plane. Panels are numbered through the layer's members.
struct Run {
  const Weights& weights;
  int panel;
  int chunk;

  DEVICE int index() const { return 4 * chunk + fragment_column(); }

  // A plane in which a run is kParts values. A chunk is [part][output][run], and the last may have fewer runs.
  template <class Value, int kParts>
  DEVICE Ptr<const Value> part(Ptr<const u32> plane, int half, int part) const {
    const int width = min(4, weights.runs() - 4 * chunk);
    const int first = (panel * weights.runs() + 4 * chunk) * kPanel * kParts;
    return cast<const Value>(plane) + (first + (part * kPanel + 8 * half + fragment_row()) * width + fragment_column());
  }

  // A plane of `count` factors for each output, as [factor][g][half]. `Both` holds the lane's two halves.
  template <class Both, class T>
  DEVICE Both factors(Ptr<const T> plane, int count, int factor) const {
    return load(cast<const Both>(plane) + ((panel * count + factor) * 8 + fragment_row()));
  }

  template <class Both, class T>
  DEVICE Both of_block(Ptr<const T> plane) const {
    return factors<Both>(plane, u32(weights.inputs) / weights.block, u32(kRun * index()) / weights.block);
  }
};

struct Word {
  u32 w[1];
};

// Both halves' runs of a plane that has kBits for each input.
template <int kBits>
struct Codes {
  using Part = std::conditional_t<kBits == 1, Word, std::conditional_t<kBits == 2, WordPair, Words>>;
  static constexpr int kPartWords = sizeof(Part) / sizeof(u32);
  static constexpr int kParts = kBits / kPartWords;
  Part parts[2][kParts];

  DEVICE void read(const Run& run, Ptr<const u32> plane) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        const Ptr<const Part> from = run.part<Part, kParts>(plane, half, part);
        if constexpr (kBits >= 4) parts[half][part] = load_streaming(from);
        else parts[half][part] = load(from);
      }
    }
  }

  DEVICE u32 word(int half, int index) const { return parts[half][index / kPartWords].w[index % kPartWords]; }
};

template <>
struct Codes<0> {
  DEVICE void read(const Run&, Ptr<const u32>) {}
};

// The scales of the integer and table formats, with kGroups subscales for a run, each in a byte.
template <int kGroups>
struct Factors {
  u32 scales;
  u32 minimums;
  u32 subscales[kGroups];
  u32 multiples;  // The subminimums; or the zero points, which are multiples of the scale.

  DEVICE void read(const Run& run) {
    constexpr u32 kOnes = 0x0101;
    const Weights& weights = run.weights;
    scales = run.of_block<u32>(weights.scales);
    minimums = weights.minimums ? run.of_block<u32>(weights.minimums) : 0;
    UNROLL for (int group = 0; group < kGroups; ++group) {
      const int index = kGroups * run.index() + group;
      subscales[group] =
          weights.subscales ? run.factors<u16>(weights.subscales, kGroups * weights.runs(), index) : kOnes;
    }
    if (weights.zeros) multiples = run.of_block<u16>(weights.zeros);
    else multiples = weights.subminimums ? run.factors<u16>(weights.subminimums, weights.runs(), run.index()) : kOnes;
  }

  DEVICE float scale(const Weights& weights, int half, int piece) const {
    return block_scale(weights, half) * int8_t(subscales[piece * kGroups / kPieces] >> 8 * half);
  }

  DEVICE float minimum(const Weights& weights, int half, int) const {
    const float unit = weights.zeros ? block_scale(weights, half) : from_float16(minimums >> 16 * half);
    return unit * int8_t(multiples >> 8 * half);
  }

 private:
  DEVICE float block_scale(const Weights& weights, int half) const {
    const u32 bits = scales >> 16 * half;
    return weights.bfloat16_scales ? as_float(bits << 16) : from_float16(bits);
  }
};

// The scales of Q2_K: a run has two subscales in one byte, and two subminimums in another.
struct NibbleFactors {
  u32 scales;
  u32 minimums;
  u32 subscales;
  u32 subminimums;

  DEVICE void read(const Run& run) {
    const Weights& weights = run.weights;
    scales = run.of_block<u32>(weights.scales);
    minimums = run.of_block<u32>(weights.minimums);
    subscales = run.factors<u16>(weights.subscales, weights.runs(), run.index());
    subminimums = run.factors<u16>(weights.subminimums, weights.runs(), run.index());
  }

  DEVICE float scale(const Weights&, int half, int piece) const { return product(scales, subscales, half, piece); }
  DEVICE float minimum(const Weights&, int half, int piece) const { return product(minimums, subminimums, half, piece); }

 private:
  static DEVICE float product(u32 coarse, u32 fine, int half, int piece) {
    return from_float16(coarse >> 16 * half) * (fine >> (8 * half + piece / 2 * 4) & 15);
  }
};

}  // namespace farstage
