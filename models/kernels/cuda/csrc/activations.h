// From float32 activations to the bfloat16 inputs of a product, with any norm or SwiGLU on the way.
//
// A *line* is one row, or one row's share for one head or one expert. A *packed* line has its values in the order in
// which the lanes of a product read them: see `packed_offset`.
#pragma once

#include "kernel.h"

namespace farstage {

constexpr int kRun = 32;          // Inputs that one lane multiplies in a row. No quantised block is shorter.
constexpr int kChunk = 4 * kRun;  // Inputs that a warp multiplies at a time: a run for each of four neighbouring lanes.
constexpr int kPiece = 8;         // Inputs in one 16-byte load.
constexpr int kPieces = kRun / kPiece;
constexpr int kChunkPieces = kChunk / kPiece;
constexpr int kLineThreads = 256;  // Every kernel that takes a line's norm has this many, so that all sum alike.

HOST_DEVICE int packed_size(int inputs) { return round_up(inputs, kChunk); }

// A chunk is packed as [piece][run][8], so that four neighbouring lanes read 64 neighbouring bytes.
DEVICE int packed_offset(int input) {
  const int run = input % kChunk / kRun;
  const int piece = input % kRun / kPiece;
  return input / kChunk * kChunk + (4 * piece + run) * kPiece + input % kPiece;
}

// Four inputs are paired as (0, 2) and (1, 3), which is how one shift and one mask take four-bit codes from a word.
DEVICE void store_packed(Ptr<u16> line, int input, Floats x) {
  store_as(line + packed_offset(input), WordPair{{pack_bfloat16(x.v[0], x.v[2]), pack_bfloat16(x.v[1], x.v[3])}});
}

// A packed line, with zeros for the runs that its last chunk lacks. So many threads share the work.
DEVICE void copy_packed(Ptr<u16> to, Ptr<const u16> from, int size, int thread = thread_index(),
                        int threads = kLineThreads) {
  constexpr int kBatch = 3;  // Loads that are in flight together.
  const int pieces = packed_size(size) / kPiece;
  UNROLL_BY(1) for (int first = thread; first < pieces; first += kBatch * threads) {
    Words x[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const int piece = first + i * threads;
      const bool exists = piece / kChunkPieces * kChunk + piece % 4 * kRun < size;
      x[i] = exists ? load(cast<const Words>(from) + piece) : Words{};
    }
    UNROLL for (int i = 0; i < kBatch; ++i)
      if (first + i * threads < pieces) store(cast<Words>(to) + (first + i * threads), x[i]);
  }
}

// As `Gating` in operands.py. With no arguments it is plain SwiGLU.
struct Gating {
  float alpha;
  float limit;
  float up_offset;
  ARGUMENTS(alpha, limit, up_offset)

  DEVICE Floats swiglu(Floats gate, Floats up) const {
    if (limit) {
      UNROLL for (int i = 0; i < 4; ++i) {
        if (gate.v[i] > limit) gate.v[i] = limit;
        up.v[i] = (fabsf(up.v[i]) > limit ? copysignf(limit, up.v[i]) : up.v[i]) + up_offset;
      }
    }
    const float slope = limit ? -alpha : -1;
    UNROLL for (int i = 0; i < 4; ++i) gate.v[i] = gate.v[i] / (1 + expf(slope * gate.v[i])) * up.v[i];
    return gate;
  }
};

DEVICE float add_squares(float total, Floats x) {
  UNROLL for (int i = 0; i < 4; ++i) total = fmaf(x.v[i], x.v[i], total);
  return total;
}

// From bfloat16, in the order of memory.
DEVICE FloatPair widened(u32 two) { return {{as_float(two << 16), as_float(two & 0xffff0000)}}; }

DEVICE Floats widened(WordPair four) {
  Floats x;
  UNROLL for (int i = 0; i < 4; ++i) x.v[i] = widened(four.w[i / 2]).v[i % 2];
  return x;
}

DEVICE Floats add_scaled(Floats total, Floats x, float factor) {
  UNROLL for (int i = 0; i < 4; ++i) total.v[i] = fmaf(x.v[i], factor, total.v[i]);
  return total;
}

DEVICE float sigmoid(float x) { return 1 / (1 + fast_exp2(-1.44269504f * x)); }

DEVICE Floats sigmoid(Floats x) {
  UNROLL for (int i = 0; i < 4; ++i) x.v[i] = sigmoid(x.v[i]);
  return x;
}

// 1 / RMS of `size` values, a multiple of four. The whole block takes part.
DEVICE float inverse_rms(Ptr<const float> x, int size, float epsilon) {
  float squares = 0;
  UNROLL_BY(6) for (int i = 4 * thread_index(); i < size; i += 4 * kLineThreads)
    squares = add_squares(squares, load_as<Floats>(x + i));
  return rsqrtf(block_sum(squares) / size + epsilon);
}

struct Lines {
  Ptr<const float> x;
  int size;  // A multiple of four, as the strides are.
  int row_stride;
  int lines_per_row;
  int line_stride;
  Ptr<const float> gain;  // Of an RMS norm, if there is one.
  float epsilon;
  int gated;  // Whether a line holds a gate's values and then an up projection's.
  Prefixed<Gating> line_gating;
  ARGUMENTS(x, size, row_stride, lines_per_row, line_stride, gain, epsilon, gated, line_gating)

  // A gain is read once a step, and so comes from memory unless it is asked for before `await_inputs`.
  DEVICE void prefetch_gain() const {
    if (gain) prefetch_all_to_l2(gain, size);
  }

  // Calls use(index, four values) over a line, and with zeros on to `end`. The whole block takes part.
  template <class Use>
  DEVICE void read(int line, int end, Use use) const {
    const Ptr<const float> from = x + (int64_t(line / lines_per_row) * row_stride + line % lines_per_row * line_stride);
    // A load from L2 takes a third of a microsecond, so a thread has a batch in flight. The first is asked for before
    // the norm's sum. A batch is of values and their gains or up values, or else of twice as many values.
    constexpr int kBatch = 3;
    constexpr int kStep = 4 * kLineThreads;
    const bool is_paired = gain || gated;
    const Ptr<const float> second = gain ? gain : gated ? from + size : from;
    const int skip = is_paired ? 0 : kBatch * kStep;
    Floats values[2][kBatch];
    const auto fetch = [&](int first) {
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kStep;
        values[0][i] = at < size ? load_as<Floats>(from + at) : Floats{};
        values[1][i] = at + skip < size ? load_as<Floats>(second + (at + skip)) : Floats{};
      }
    };
    fetch(4 * thread_index());
    float factor = 1;
    if (gain) {
      float squares = 0;
      UNROLL for (int i = 0; i < kBatch; ++i) squares = add_squares(squares, values[0][i]);
      UNROLL_BY(3) for (int at = 4 * thread_index() + kBatch * kStep; at < size; at += kStep)
        squares = add_squares(squares, load_as<Floats>(from + at));
      factor = rsqrtf(block_sum(squares) / size + epsilon);
    }
    UNROLL_BY(1) for (int first = 4 * thread_index(); first < end; first += kBatch * kStep + skip) {
      if (first >= kStep) fetch(first);
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int at = first + i * kStep;
        Floats own = values[0][i];
        if (gain) own = own * factor * values[1][i];
        else if (gated) own = line_gating.swiglu(own, values[1][i]);
        if (at < end) use(at, own);
        if (!is_paired && at + skip < end) use(at + skip, values[1][i]);
      }
    }
  }

  DEVICE void pack(int line, Ptr<u16> to) const {
    read(line, packed_size(size), [&](int i, Floats values) { store_packed(to, i, values); });
  }
};

// A block for each line. It writes the line packed, or else in float32.
struct PrepareLines : Kernel<kLineThreads> {
  Lines lines;
  Ptr<const int> live;
  int rows;
  Ptr<u16> packed;
  Ptr<float> y;
  ARGUMENTS(lines, live, rows, packed, y)

  dim3 grid() const { return dim3(rows * lines.lines_per_row); }
  int shared_bytes() const { return kReductionBytes; }

  DEVICE void run() const {
    const int64_t line = blockIdx.x;
    if (line >= load(live) * lines.lines_per_row) return leave_idle();
    if (line == 0) lines.prefetch_gain();
    await_inputs();
    if (packed) return lines.pack(line, packed + line * packed_size(lines.size));
    lines.read(line, lines.size, [&](int i, Floats values) { store_as(y + (line * lines.size + i), values); });
  }
};

// `--residual-dtype`, as `residual.py` defines it. A warp has one group of a row.
struct RoundResidual : Kernel<kLineThreads> {
  Ptr<const float> x;
  Ptr<const int> live;
  int rows;
  int hidden;
  int to_int8;
  Ptr<float> y;
  ARGUMENTS(x, live, rows, hidden, to_int8, y)

  dim3 grid() const { return dim3(ceil_div(hidden, kThreads), rows); }

  DEVICE void run() const {
    if (int(blockIdx.y) >= load(live)) return leave_idle();
    await_inputs();
    const int feature = blockIdx.x * kThreads + thread_index();
    const int64_t place = int64_t(blockIdx.y) * hidden + feature;
    const float value = feature < hidden ? load(x + place) : 0;
    const float rounded = to_int8 ? on_grid(value) : to_bfloat16(value);
    if (feature < hidden) store(y + place, rounded);
  }

 private:
  static DEVICE float to_bfloat16(float value) { return as_float(pack_bfloat16(0, value)); }

  static DEVICE float on_grid(float value) {
    const float scale = to_bfloat16(as_float(warp_max(as_bits(value) & 0x7fffffffu)) / 127);
    const float code = fminf(fmaxf(rintf(value / (scale == 0 ? 1 : scale)), -127), 127);
    return (code == 0 ? 0 : code) * scale;
  }
};

}  // namespace farstage
