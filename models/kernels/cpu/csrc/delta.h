// The gated delta rule. `DeltaWeights` in operands.py has the maths, and tape.py the order of the work.
//
// A task runs the whole tape for one head. A column of the state has a SIMD lane to itself and meets the entries one
// by one, so a row has the same bits wherever it is. The columns are kept in tiles, and a run of entries passes through
// one tile while that is in the first-level cache.
#pragma once

#include "kv_pool.h"
#include "rowwise.h"

namespace farstage {

constexpr int kNoPlace = -1, kFirstTemporary = -2, kTemporaries = 10;  // As in limits.py.

struct TapeEntry {
  int32_t row, record, source, target;
};

struct DeltaShape {
  int64_t heads, key_heads, key_size, value_size, taps, by_channel, tiled;

  int64_t channels() const { return 2 * key_size + value_size; }
  int64_t decays() const { return by_channel ? key_size : 1; }
  int64_t matrix_size() const { return key_size * value_size; }
  int64_t state_size() const { return matrix_size() + (taps - 1) * channels(); }
  int64_t record_size() const { return round_up(channels() + decays() + 1, 16); }
};

template <class Stored>
struct DeltaLayer {
  DeltaShape shape;
  const float *qkv, *decays, *betas, *gates;
  const float *convolution, *log_rates, *decay_bias, *gain;
  float epsilon, lower_bound;
  bool silu_gate;
  float* states;
  Stored* records;
  float* y;
};

template <class Stored>
class DeltaHead {
 public:
  DeltaHead(const DeltaLayer<Stored>& layer, int64_t head) : layer_(layer), shape_(layer.shape), head_(head) {
    const int64_t key_head = shape_.tiled ? head % shape_.key_heads : head * shape_.key_heads / shape_.heads;
    const int64_t keys = shape_.key_heads * shape_.key_size;
    parts_[0] = {key_head * shape_.key_size, 0, shape_.key_size};
    parts_[1] = {keys + key_head * shape_.key_size, shape_.key_size, shape_.key_size};
    parts_[2] = {2 * keys + head * shape_.value_size, 2 * shape_.key_size, shape_.value_size};
    qkv_stride_ = 2 * keys + shape_.heads * shape_.value_size;
    rate_ = std::exp(layer.log_rates[head]);
    for (const Part& part : parts_)
      for (int64_t tap = 0; tap < shape_.taps; ++tap)
        for (int64_t i = 0; i < part.size; ++i)
          taps_[tap][part.own + i] = layer.convolution[(part.among_all + i) * shape_.taps + tap];
    thread_local Buffer<float> temporaries;
    thread_local Buffer<Step> steps(kRun);
    grow(temporaries, kTemporaries * shape_.state_size());
    temporaries_ = temporaries.data(), steps_ = steps.data();
  }

  void run(const TapeEntry* tape, int64_t count) {
    for (int64_t first = 0; first < count; first += kRun) {
      const int64_t size = std::min<int64_t>(kRun, count - first);
      for (int64_t i = 0; i < size; ++i) {
        if (first + i + kAhead < count) prefetch(tape[first + i + kAhead].row);
        prepare(tape[first + i], steps_[i]);
      }
      for_tiles<kTile>(shape_.value_size / kWidth, [&](int64_t vector, auto vectors) {
        constexpr int N = decltype(vectors)::value;
        for (int64_t i = 0; i < size; ++i)
          if (tape[first + i].row < 0) advance<N, false>(steps_[i], vector * kWidth);
          else advance<N, true>(steps_[i], vector * kWidth);
      });
      for (int64_t i = 0; i < size; ++i)
        if (tape[first + i].row >= 0) finish(steps_[i], tape[first + i].row);
    }
  }

 private:
  static constexpr int kMostSize = 128, kMostTaps = 4;  // As in layers/delta.py.
  static constexpr int kRun = 16;                       // Entries.
  static constexpr int kTile = 4;                       // Vectors of columns.
  static constexpr int kAhead = 3;
  static constexpr float kLengthEpsilon = 1e-6f;

  struct Part {
    int64_t among_all, own, size;  // Where its channels start in a row, and among the head's.
  };

  struct Step {
    alignas(64) float qkv[3 * kMostSize];  // The query ends up times the decay, and the value becomes the output.
    alignas(64) float decay[kMostSize];
    alignas(64) float decayed_key[kMostSize];
    float beta, overlap;  // The second is q . k.
    const float* source;
    float* target;
  };

  float* place(int32_t number) const {
    if (number == kNoPlace) return nullptr;
    if (number < 0) return temporaries_ + (kFirstTemporary - number) * shape_.state_size();
    return layer_.states + (number * shape_.heads + head_) * shape_.state_size();
  }

  void prefetch(int64_t row) const {
    if (row < 0) return;
    const auto fetch = [](const float* from, int64_t size) {
      for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(from + i, 0, 2);
    };
    for (const Part& part : parts_) fetch(layer_.qkv + row * qkv_stride_ + part.among_all, part.size);
    fetch(layer_.decays + (row * shape_.heads + head_) * shape_.decays(), shape_.decays());
    fetch(layer_.gates + (row * shape_.heads + head_) * shape_.value_size, shape_.value_size);
  }

  // The inputs of an entry, as a record lays them out.
  void read_inputs(const TapeEntry& entry, float* inputs) const {
    const int64_t size = shape_.record_size(), own = entry.row * shape_.heads + head_;
    Stored* const record = entry.record < 0 ? nullptr : layer_.records + (entry.record * shape_.heads + head_) * size;
    if (entry.row < 0) {
      for (int64_t i = 0; i < size; i += kWidth) store(inputs + i, load(record + i));
      return;
    }
    std::fill_n(inputs + size - 16, 16, 0.f);
    for (const Part& part : parts_)
      for (int64_t i = 0; i < part.size; i += kWidth)
        store(inputs + part.own + i, load(layer_.qkv + entry.row * qkv_stride_ + part.among_all + i));
    std::copy_n(layer_.decays + own * shape_.decays(), shape_.decays(), inputs + shape_.channels());
    inputs[shape_.channels() + shape_.decays()] = layer_.betas[own];
    for (int64_t i = 0; i < size && std::is_same_v<Stored, Bfloat16>; i += kWidth) {
      const Words bits = read<Words>(inputs + i);
      store(inputs + i, (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u));
    }
    for (int64_t i = 0; record && i < size; ++i) narrow(inputs[i], record + i);
  }

  INLINE Vec decay_of(Vec g) const {
    if (layer_.lower_bound) return exp(layer_.lower_bound * sigmoid(rate_ * g));
    return exp(-rate_ * (max(Vec{}, g) + log(1.f + exp(-max(g, -g)))));
  }

  // All of an entry that does not need the matrix.
  void prepare(const TapeEntry& entry, Step& step) const {
    alignas(64) static const float kZeros[kMostSize * (kMostSize + 3 * kMostTaps)] = {};
    alignas(64) float inputs[4 * kMostSize + 16];
    const int64_t size = shape_.key_size, channels = shape_.channels(), last_tap = shape_.taps - 1;
    read_inputs(entry, inputs);
    step.source = entry.source == kNoPlace ? kZeros : place(entry.source);
    step.target = place(entry.target);

    const float* const history = step.source + shape_.matrix_size();
    float* const next_history = step.target ? step.target + shape_.matrix_size() : nullptr;
    for (int64_t i = 0; i < channels; i += kWidth) {
      Vec total = load(history + i) * load(taps_[0] + i);
      for (int64_t tap = 1; tap <= last_tap; ++tap) {
        const Vec x = load(tap < last_tap ? history + tap * channels + i : inputs + i);
        total = fma(x, load(taps_[tap] + i), total);
        if (next_history) store(next_history + (tap - 1) * channels + i, x);
      }
      store(step.qkv + i, total * sigmoid(total));
    }

    float *const query = step.qkv, *const key = step.qkv + size;
    const float query_factor = 1 / std::sqrt((dot(query, query, size) + kLengthEpsilon) * size);
    const float key_factor = 1 / std::sqrt(dot(key, key, size) + kLengthEpsilon);
    step.overlap = dot(query, key, size) * query_factor * key_factor;
    step.beta = sigmoid(splat(inputs[channels + shape_.decays()]))[0];
    const float* const bias = layer_.decay_bias + head_ * shape_.decays();
    Vec decay = shape_.by_channel ? Vec{} : decay_of(splat(inputs[channels] + *bias));
    for (int64_t i = 0; i < size; i += kWidth) {
      if (shape_.by_channel) decay = decay_of(load(inputs + channels + i) + load(bias + i));
      store(step.decay + i, decay);
      store(query + i, load(query + i) * query_factor * decay);
      store(key + i, load(key + i) * key_factor);
      store(step.decayed_key + i, load(key + i) * decay);
    }
  }

  // The output comes from the state before, so that a leaf of a tree only reads.
  template <int N, bool kHasOutput>
  __attribute__((noinline)) void advance(Step& step, int64_t column) const {
    const int64_t size = shape_.key_size;
    const float* const from = step.source + column * size;
    const float *const query = step.qkv, *const key = step.qkv + size;
    float* const value = step.qkv + 2 * size + column;
    Vec recalled[N] = {}, output[N] = {}, update[N];
    for (int64_t i = 0; i < size; ++i) {
      const Vec k = splat(step.decayed_key[i]), q = splat(query[i]);
      UNROLL for (int n = 0; n < N; ++n) {
        const Vec state = load(from + (i * N + n) * kWidth);
        recalled[n] = fma(k, state, recalled[n]);
        if (kHasOutput) output[n] = fma(q, state, output[n]);
      }
    }
    UNROLL for (int n = 0; n < N; ++n) {
      update[n] = (load(value + n * kWidth) - recalled[n]) * step.beta;
      if (kHasOutput) store(value + n * kWidth, fma(splat(step.overlap), update[n], output[n]));
    }
    if (!step.target) return;
    float* const to = step.target + column * size;
    for (int64_t i = 0; i < size; ++i) {
      const Vec k = splat(key[i]), decay = splat(step.decay[i]);
      UNROLL for (int n = 0; n < N; ++n)
        store(to + (i * N + n) * kWidth, fma(k, update[n], load(from + (i * N + n) * kWidth) * decay));
    }
  }

  void finish(const Step& step, int64_t row) const {
    const int64_t size = shape_.value_size, first = (row * shape_.heads + head_) * size;
    const float* const output = step.qkv + 2 * shape_.key_size;
    const float factor = 1 / std::sqrt(dot(output, output, size) / size + layer_.epsilon);
    for (int64_t i = 0; i < size; i += kWidth) {
      const Vec gate = load(layer_.gates + first + i);
      const Vec gated = load(output + i) * factor * load(layer_.gain + i) * sigmoid(gate);
      store(layer_.y + first + i, layer_.silu_gate ? gated * gate : gated);
    }
  }

  const DeltaLayer<Stored>& layer_;
  const DeltaShape shape_;
  const int64_t head_;
  Part parts_[3];
  int64_t qkv_stride_;
  float rate_;
  alignas(64) float taps_[kMostTaps][3 * kMostSize];
  float* temporaries_;
  Step* steps_;
};

template <class Stored>
void delta_rule(const DeltaLayer<Stored>& layer, const TapeEntry* tape, int64_t count) {
  if (!count) return;
  parallel_products(layer.shape.heads, count * layer.shape.heads * layer.shape.matrix_size(),
                    [&](int64_t head) { DeltaHead<Stored>(layer, head).run(tape, count); });
}

}  // namespace farstage
