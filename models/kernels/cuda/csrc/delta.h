// The gated delta rule. `DeltaWeights` in operands.py has the maths, and tape.py the order of the work.
//
// A block runs the whole tape for one head, with the state in its registers. It takes the tape in *runs* of an entry
// for each warp, so that the costly work on their inputs is done side by side, in these phases:
//
//   fetch     a warp loads its entry's inputs, one run ahead
//   convolve  a thread takes four channels through the run, and keeps their history and their part of each record
//   prepare   a warp works out its entry's query, key, value, decays and beta
//   advance   every thread takes its part of the matrix through the run
//   finish    a warp normalises and gates its entry's output
//
// No sum depends on an entry's place in a run. Each word of a state or a record belongs to one thread, and so the
// tape's order holds in global memory with no fence.
#pragma once

#include "activations.h"

namespace farstage {

constexpr int kNoPlace = -1;  // As in limits.py.
constexpr int kFirstTemporary = -2;

struct alignas(16) TapeEntry {
  int row;
  int record;
  int source;
  int target;
};

// As in cache.py. A state is its matrix, as [key_size / 4, value_size / 16, 4 keys, 16 columns], and then the history,
// as [taps - 1, channels].
struct DeltaShape {
  int heads;
  int key_heads;
  int key_size;  // It and the next are multiples of 16, up to 128.
  int value_size;
  int taps;
  int by_channel;
  int tiled;
  int state_size;
  int record_size;
  ARGUMENTS(heads, key_heads, key_size, value_size, taps, by_channel, tiled, state_size, record_size)

  DEVICE int channels() const { return 2 * key_size + value_size; }
};

struct DeltaRule : Kernel<256> {
  static constexpr int kRunEntries = kThreads / kWarp;
  static constexpr int kMostTaps = 4;
  static constexpr int kSlices = 8;  // Neighbouring lanes that have the same four columns, and share their keys out.
  static constexpr int kSliceQuads = kWarp / kSlices;
  static constexpr int kHeld = 1 << 30;  // As a source, the state that is in the registers.
  static constexpr float kLengthEpsilon = 1e-6f;

  // An entry's inputs, in the order of a record. Each of the first four is a quad of features for each lane.
  enum Part { kQuery, kKey, kValue, kDecays, kScalars };
  // In quads, an entry's shared memory is its parts, itself, and each slice's share of its output.
  static constexpr int kEntryOffset = kScalars * kWarp + 1;
  static constexpr int kOutputOffset = kEntryOffset + 1;
  static constexpr int kOutputStride = kWarp + 1;  // Odd, so that the slices use all the banks.
  static constexpr int kEntryQuads = kOutputOffset + kSlices * kOutputStride;

  DeltaShape shape;
  Ptr<const int> live;
  Ptr<const TapeEntry> entries;
  Ptr<const float> qkv;
  Ptr<const float> decays;
  Ptr<const float> betas;
  Ptr<const float> gates;
  Ptr<const float> convolution;
  Ptr<const float> log_rates;
  Ptr<const float> decay_bias;
  Ptr<const float> gain;
  float epsilon;
  float lower_bound;
  int silu_gate;
  Ptr<float> states;
  Ptr<float> temporaries;
  Ptr<u16> records;
  Ptr<float> y;
  ARGUMENTS(shape, live, entries, qkv, decays, betas, gates, convolution, log_rates, decay_bias, gain, epsilon,
            lower_bound, silu_gate, states, temporaries, records, y)

  dim3 grid() const { return dim3(shape.heads); }
  int shared_bytes() const { return kRunEntries * kEntryQuads * sizeof(Floats); }

  DEVICE void run() const {
    const int count = load(live);
    if (count == 0) return leave_idle();
    TapeEntry next = look_up(warp_index(), count);
    const HeadWeights weights = read_weights();
    await_inputs();

    Inputs inputs = fetch(next);
    Floats history[kMostTaps - 1] = {};
    Matrix matrix = {};
    UNROLL_BY(1) for (int first = 0; first < count; first += kRunEntries) {
      const int size = min(count - first, kRunEntries);
      const TapeEntry own = next;
      const Floats gate = inputs.gate;
      share(own, inputs);
      next = look_up(first + kRunEntries + warp_index(), count);
      __syncthreads();
      if (warp_index() < kScalars && has_features(warp_index())) convolve(size, weights, history);
      if (thread_index() == kScalars * kWarp) record_scalars(size);
      __syncthreads();
      inputs = fetch(next);
      if (warp_index() < size) prepare(weights);
      __syncthreads();
      if (4 * column_quad() < shape.value_size)
        UNROLL_BY(1) for (int index = 0; index < size; ++index) advance(index, matrix);
      __syncthreads();
      if (own.row >= 0) finish(own.row, gate, weights);
    }
  }

 private:
  using Matrix = Floats[4 * kSliceQuads];  // Four columns, for each of a slice's keys.

  struct Inputs {
    Floats parts[kScalars];
    FloatPair scalars;  // Beta, and the decay if a head has only one.
    Floats gate;
  };

  // A lane's features of them.
  struct HeadWeights {
    Floats taps[kMostTaps];  // Of the part that its warp convolves. A shorter convolution starts with zeros.
    Floats decay_bias;
    Floats gain;
    float rate;
  };

  static DEVICE int head() { return blockIdx.x; }
  static DEVICE int feature() { return 4 * lane_index(); }
  static DEVICE int slice() { return lane_index() % kSlices; }
  static DEVICE int column_quad() { return thread_index() / kSlices; }
  static DEVICE int key_quad(int own) { return own * kSlices + slice(); }

  static DEVICE Ptr<Floats> shared(int index, int at) { return shared_memory<Floats>() + (index * kEntryQuads + at); }
  static DEVICE Ptr<Floats> shared_part(int index, int part, int quad) { return shared(index, part * kWarp + quad); }
  static DEVICE Ptr<FloatPair> shared_scalars(int index) { return cast<FloatPair>(shared_part(index, kScalars, 0)); }
  static DEVICE Ptr<TapeEntry> shared_entry(int index) { return cast<TapeEntry>(shared(index, kEntryOffset)); }
  static DEVICE Ptr<Floats> shared_output(int index, int slice, int quad) {
    return shared(index, kOutputOffset + slice * kOutputStride + quad);
  }

  DEVICE bool has_features(int part) const {
    return feature() < (part == kValue ? shape.value_size : shape.key_size) && (part != kDecays || shape.by_channel);
  }

  // Where a lane's features of the query, key or value are among the channels of all heads.
  DEVICE int channel_of(int part) const {
    const int key_head = shape.tiled ? head() % shape.key_heads : head() * shape.key_heads / shape.heads;
    const int start = part == kValue ? head() * shape.value_size : key_head * shape.key_size;
    return part * shape.key_heads * shape.key_size + start + feature();
  }

  DEVICE Ptr<float> state_at(int place) const {
    const int64_t line = place >= 0 ? place : kFirstTemporary - place;
    return (place >= 0 ? states : temporaries) + (line * shape.heads + head()) * shape.state_size;
  }

  DEVICE Ptr<u16> record_at(int64_t line) const { return records + (line * shape.heads + head()) * shape.record_size; }

  DEVICE HeadWeights read_weights() const {
    HeadWeights own = {};
    if (warp_index() < kDecays && has_features(warp_index())) {
      const Ptr<const float> from = convolution + channel_of(warp_index()) * shape.taps;
      UNROLL for (int tap = 0; tap < kMostTaps; ++tap)
        UNROLL for (int i = 0; i < 4; ++i)
          if (const int stored = tap + shape.taps - kMostTaps; stored >= 0)
            own.taps[tap].v[i] = load(from + (i * shape.taps + stored));
    }
    if (has_features(kDecays)) own.decay_bias = load_as<Floats>(decay_bias + (head() * shape.key_size + feature()));
    if (!shape.by_channel) own.decay_bias.v[0] = load(decay_bias + head());
    if (has_features(kValue)) own.gain = load_as<Floats>(gain + feature());
    own.rate = expf(load(log_rates + head()));
    return own;
  }

  // The entry without its needless load or store. A state that it does load starts on its way to L2.
  DEVICE TapeEntry look_up(int index, int count) const {
    if (index >= count) return {-1, -1, kNoPlace, kNoPlace};
    TapeEntry entry = load(entries + index);
    const int held = index > 0 ? load(entries + (index - 1)).target : kNoPlace;
    const int overwritten = index + 1 < count ? load(entries + (index + 1)).target : kNoPlace;
    if (entry.target == overwritten) entry.target = kNoPlace;
    if (entry.source == held && held != kNoPlace) {
      entry.source = kHeld;
    } else if (entry.source >= 0) {
      constexpr int kStep = kCacheLineBytes / sizeof(float);
      const Ptr<float> state = state_at(entry.source);
      UNROLL_BY(1) for (int i = kStep * lane_index(); i < shape.state_size; i += kStep * kWarp)
        prefetch_to_l2(state + i);
    }
    return entry;
  }

  // Zeros for an entry with no row, and past the end of a part.
  DEVICE Inputs fetch(TapeEntry entry) const {
    Inputs own = {};
    if (entry.row < 0) return own;
    const int64_t row_size = 2 * shape.key_heads * shape.key_size + shape.heads * shape.value_size;
    const int64_t line = int64_t(entry.row) * shape.heads + head();
    UNROLL for (int part = 0; part < kDecays; ++part)
      if (has_features(part)) own.parts[part] = load_as<Floats>(qkv + (entry.row * row_size + channel_of(part)));
    if (has_features(kDecays)) own.parts[kDecays] = load_as<Floats>(decays + (line * shape.key_size + feature()));
    if (has_features(kValue)) own.gate = load_as<Floats>(gates + (line * shape.value_size + feature()));
    own.scalars.v[0] = load(betas + line);
    if (!shape.by_channel) own.scalars.v[1] = load(decays + line);
    return own;
  }

  static DEVICE void share(TapeEntry entry, const Inputs& inputs) {
    UNROLL for (int part = 0; part < kScalars; ++part)
      store(shared_part(warp_index(), part, lane_index()), inputs.parts[part]);
    if (lane_index() > 0) return;
    store(shared_scalars(warp_index()), inputs.scalars);
    store(shared_entry(warp_index()), entry);
  }

  // Warp p has part p. The decays are only rounded and recorded.
  DEVICE void convolve(int size, const HeadWeights& weights, Floats (&history)[kMostTaps - 1]) const {
    const int part = warp_index();
    const int channel = (part == kDecays ? shape.channels() : part * shape.key_size) + feature();
    const int missing = kMostTaps - shape.taps;
    const auto history_at = [&](int place, int tap) {
      return state_at(place) + (shape.key_size * shape.value_size + (tap - missing) * shape.channels() + channel);
    };
    UNROLL_BY(1) for (int index = 0; index < size; ++index) {
      const TapeEntry entry = load(shared_entry(index));
      const Ptr<Floats> own = shared_part(index, part, lane_index());
      const Floats given = load(own);
      WordPair rounded{{pack_bfloat16(given.v[0], given.v[1]), pack_bfloat16(given.v[2], given.v[3])}};
      if (entry.row < 0) rounded = load_as<WordPair>(record_at(entry.record) + channel);
      else if (entry.record >= 0) store_as(record_at(entry.record) + channel, rounded);
      const Floats newest = widened(rounded);
      if (part == kDecays) {
        store(own, newest);
        continue;
      }

      if (entry.source != kHeld)
        UNROLL for (int tap = 0; tap < kMostTaps - 1; ++tap) {
          const bool is_stored = entry.source != kNoPlace && tap >= missing;
          history[tap] = is_stored ? load_as<Floats>(history_at(entry.source, tap)) : Floats{};
        }
      Floats total = {};
      UNROLL for (int tap = 0; tap < kMostTaps; ++tap) {
        const Floats x = tap < kMostTaps - 1 ? history[tap] : newest;
        UNROLL for (int i = 0; i < 4; ++i) total.v[i] = fmaf(x.v[i], weights.taps[tap].v[i], total.v[i]);
        if (tap > 0) history[tap - 1] = x;
      }
      store(own, total);
      if (entry.target != kNoPlace)
        UNROLL for (int tap = 0; tap < kMostTaps - 1; ++tap)
          if (tap >= missing) store_as(history_at(entry.target, tap), history[tap]);
    }
  }

  // They are one word of a record, after its last quad.
  DEVICE void record_scalars(int size) const {
    const int offset = shape.channels() + (shape.by_channel ? shape.key_size : 0);
    UNROLL_BY(1) for (int index = 0; index < size; ++index) {
      const TapeEntry entry = load(shared_entry(index));
      const FloatPair given = load(shared_scalars(index));
      u32 rounded = pack_bfloat16(given.v[0], given.v[1]);
      if (entry.row < 0) rounded = load_as<u32>(record_at(entry.record) + offset);
      else if (entry.record >= 0) store_as(record_at(entry.record) + offset, rounded);
      store(shared_scalars(index), widened(rounded));
    }
  }

  DEVICE float decay_of(float g, float rate) const {
    return expf(lower_bound ? lower_bound * sigmoid(rate * g) : -rate * (fmaxf(g, 0) + log1pf(expf(-fabsf(g)))));
  }

  // In place. Past `key_size` the query and key are zeros, and so are those lines of the matrix.
  DEVICE void prepare(const HeadWeights& weights) const {
    const int index = warp_index();
    Floats parts[kScalars];
    UNROLL for (int part = 0; part < kScalars; ++part) parts[part] = load(shared_part(index, part, lane_index()));
    const FloatPair scalars = load(shared_scalars(index));
    UNROLL for (int part = 0; part < kDecays; ++part) parts[part] = parts[part] * sigmoid(parts[part]);
    parts[kQuery] = parts[kQuery] * rsqrtf((warp_sum(add_squares(0, parts[kQuery])) + kLengthEpsilon) * shape.key_size);
    parts[kKey] = parts[kKey] * rsqrtf(warp_sum(add_squares(0, parts[kKey])) + kLengthEpsilon);
    Floats& own = parts[kDecays];
    if (shape.by_channel) {
      UNROLL for (int i = 0; i < 4; ++i) own.v[i] = decay_of(own.v[i] + weights.decay_bias.v[i], weights.rate);
    } else {
      own = Floats{{1, 1, 1, 1}} * decay_of(scalars.v[1] + weights.decay_bias.v[0], weights.rate);
    }
    UNROLL for (int part = 0; part < kScalars; ++part) store(shared_part(index, part, lane_index()), parts[part]);
    sync_warp();
    if (lane_index() == 0) store(shared_scalars(index), FloatPair{{sigmoid(scalars.v[0]), 0}});
  }

  // The only exchange on the way to the next entry is the sum of what the slices recall.
  DEVICE void advance(int index, Matrix& matrix) const {
    const TapeEntry entry = load(shared_entry(index));
    const auto line_at = [&](Ptr<float> state, int quad, int i) {
      const int first = key_quad(quad) * shape.value_size + 16 * warp_index() + column_quad() % 4;
      return cast<Floats>(state) + first + 4 * i;
    };
    if (entry.source != kHeld) {
      const Ptr<float> from = state_at(entry.source == kNoPlace ? 0 : entry.source);
      const int stored_keys = entry.source == kNoPlace ? 0 : shape.key_size;
      UNROLL for (int quad = 0; quad < kSliceQuads; ++quad)
        UNROLL for (int i = 0; i < 4; ++i)
          matrix[4 * quad + i] = 4 * key_quad(quad) < stored_keys ? load(line_at(from, quad, i)) : Floats{};
    }

    Floats keys[kSliceQuads];
    Floats recalled = {};
    UNROLL for (int quad = 0; quad < kSliceQuads; ++quad) {
      keys[quad] = load(shared_part(index, kKey, key_quad(quad)));
      const Floats own_decays = load(shared_part(index, kDecays, key_quad(quad)));
      UNROLL for (int i = 0; i < 4; ++i) {
        Floats& line = matrix[4 * quad + i];
        line = line * own_decays.v[i];
        recalled = add_scaled(recalled, line, keys[quad].v[i]);
      }
    }
    const Floats value = load(shared_part(index, kValue, column_quad()));
    const float beta = load(shared_scalars(index)).v[0];
    UNROLL for (int mask = 1; mask < kSlices; mask *= 2)
      UNROLL for (int i = 0; i < 4; ++i) recalled.v[i] += shuffle_xor(recalled.v[i], mask);
    const Floats update = add_scaled(value, recalled, -1) * beta;

    Floats output = {};
    UNROLL for (int quad = 0; quad < kSliceQuads; ++quad) {
      const Floats queries = load(shared_part(index, kQuery, key_quad(quad)));
      UNROLL for (int i = 0; i < 4; ++i) {
        Floats& line = matrix[4 * quad + i];
        line = add_scaled(line, update, keys[quad].v[i]);
        output = add_scaled(output, line, queries.v[i]);
      }
    }
    store(shared_output(index, slice(), column_quad()), output);

    if (entry.target == kNoPlace) return;
    const Ptr<float> to = state_at(entry.target);
    UNROLL for (int quad = 0; quad < kSliceQuads; ++quad)
      if (4 * key_quad(quad) < shape.key_size)
        UNROLL for (int i = 0; i < 4; ++i) store(line_at(to, quad, i), matrix[4 * quad + i]);
  }

  DEVICE void finish(int64_t row, Floats gate, const HeadWeights& weights) const {
    Floats output = {};
    if (has_features(kValue))
      UNROLL for (int slice = 0; slice < kSlices; ++slice)
        output = output + load(shared_output(warp_index(), slice, lane_index()));
    const float factor = rsqrtf(warp_sum(add_squares(0, output)) / shape.value_size + epsilon);
    const Floats gated = output * factor * weights.gain * sigmoid(gate);
    if (has_features(kValue))
      store_as(y + ((row * shape.heads + head()) * shape.value_size + feature()), silu_gate ? gated * gate : gated);
  }
};

}  // namespace farstage
