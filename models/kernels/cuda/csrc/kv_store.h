// From projections to what attention reads: the norms of queries and keys, RoPE, and the write to each row's slot.
#pragma once

#include "activations.h"
#include "rows.h"

namespace farstage {

// One layer's KV, as [slots, kv_heads, line]. A line is a key and then a value; or, if latent, a latent and then a
// rotated key. Each is padded with zeros to a size that the attention kernel has been compiled for.
struct KvCache {
  Ptr<char> kv;          // bfloat16, or int8 if there are scales.
  Ptr<float> kv_scales;  // [slots, kv_heads, 2], or [slots, 1, 1] if latent.
  int kv_heads;
  ARGUMENTS(kv, kv_scales, kv_heads)
};

// What the two kernels below share. A warp writes one head, of which a lane has four features in every 128.
struct HeadWriter {
  Rows rows;
  KvCache cache;
  Ptr<const float> cos_sin;
  int pairs;
  int heads;
  int padded;  // The features of a query, and of a key, in memory.
  float scale;
  Ptr<u16> queries;  // [rows, heads, padded], scaled so that a score is an exponent of two.
  ARGUMENTS(rows, cache, cos_sin, pairs, heads, padded, scale, queries)

  static constexpr int kWarps = kLineThreads / kWarp;

  static DEVICE int first_feature(int part) { return 4 * (part * kWarp + lane_index()); }

  // What RoPE multiplies a feature by, and its partner by.
  DEVICE FloatPair rotation(int row, int pair, bool is_second) const {
    const float sin = load(cos_sin + ((2 * row + 1) * pairs + pair));
    return {{load(cos_sin + (2 * row * pairs + pair)), is_second ? sin : -sin}};
  }

  template <int kParts>
  DEVICE void write_query(int row, int head, const Floats (&features)[kParts]) const {
    write_bfloat16(queries + (int64_t(row) * heads + head) * padded, features, scale * 1.44269504f);
  }

  // `entry` counts keys and values through the whole layer.
  template <int kParts>
  DEVICE void write_entry(int64_t entry, const Floats (&features)[kParts]) const {
    if (!cache.kv_scales) return write_bfloat16(cast<u16>(cache.kv) + entry * padded, features, 1);
    u32 most = 0;  // As bits, infinity and NaN are the largest, and so reach the scale.
    UNROLL for (int i = 0; i < 4 * kParts; ++i) most = max(most, as_bits(features[i / 4].v[i % 4]) & 0x7fffffffu);
    const float step = as_float(warp_max(most)) / 127;
    if (lane_index() == 0) store(cache.kv_scales + entry, step);
    UNROLL for (int part = 0; part < kParts; ++part) {
      u32 codes = 0;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int code = step > 0 && isfinite(step) ? int(rintf(features[part].v[i] / step)) : 0;
        codes |= u32(code & 255) << 8 * i;
      }
      if (first_feature(part) < padded) store_as(cache.kv + (entry * padded + first_feature(part)), codes);
    }
  }

 private:
  template <int kParts>
  DEVICE void write_bfloat16(Ptr<u16> to, const Floats (&features)[kParts], float factor) const {
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Floats x = features[part] * factor;
      const WordPair words{{pack_bfloat16(x.v[0], x.v[1]), pack_bfloat16(x.v[2], x.v[3])}};
      if (first_feature(part) < padded) store_as(to + first_feature(part), words);
    }
  }
};

// Rows of a tile read each other's values with a weight of zero, which would not hide a NaN. A row that has one
// still spoils its descendants, through its key.
DEVICE Floats finite_or_zero(Floats x) {
  UNROLL for (int i = 0; i < 4; ++i) x.v[i] = isfinite(x.v[i]) ? x.v[i] : 0;
  return x;
}

// Grouped-query attention. A row of `qkv` is its query heads, its key heads and its value heads, and a block has heads
// of one of those kinds. All but `qkv` is loaded before `await_inputs`. A head has at most kParts * 128 features.
template <int kParts>
struct StoreGrouped : Kernel<kLineThreads> {
  static constexpr int kWarps = HeadWriter::kWarps;

  HeadWriter writer;
  Ptr<const float> qkv;
  int size;
  Ptr<const float> query_gain;  // Each norm covers one head or the whole projection, as its size says.
  Ptr<const float> key_gain;
  int query_norm_size;
  int key_norm_size;
  float epsilon;
  ARGUMENTS(writer, qkv, size, query_gain, key_gain, query_norm_size, key_norm_size, epsilon)

  HOST_DEVICE int query_blocks() const { return ceil_div(writer.heads, kWarps); }
  HOST_DEVICE int key_blocks() const { return ceil_div(writer.cache.kv_heads, kWarps); }
  dim3 grid() const { return dim3(writer.rows.bucket, query_blocks() + 2 * key_blocks()); }
  int shared_bytes() const { return kReductionBytes; }

  DEVICE void run() const {
    const int row = blockIdx.x;
    if (row >= load(writer.rows.live)) return leave_idle();
    const int kv_heads = writer.cache.kv_heads;
    const int after_queries = int(blockIdx.y) - query_blocks();
    const bool is_query = after_queries < 0;
    const bool is_value = after_queries >= key_blocks();
    const int head = (is_query ? blockIdx.y : after_queries % key_blocks()) * kWarps + warp_index();
    const bool has_head = head < (is_query ? writer.heads : kv_heads);
    const int first_head = is_query ? 0 : writer.heads + is_value * kv_heads;
    const Ptr<const float> projection = qkv + (int64_t(row) * (writer.heads + 2 * kv_heads) + first_head) * size;
    const int norm_size = is_value ? 0 : is_query ? query_norm_size : key_norm_size;
    const Ptr<const float> gain = (is_query ? query_gain : key_gain) + (norm_size > size ? head * size : 0);

    // A lane's features are numbered i, four for each part.
    const auto feature = [](int i) { return HeadWriter::first_feature(i / 4) + i % 4; };
    const auto has_part = [&](int part) { return has_head && feature(4 * part) < size; };
    const int pairs = is_value ? 0 : writer.pairs;
    const auto is_rotated = [&](int i) { return has_head && feature(i) < 2 * pairs; };
    const auto partner = [&](int i) { return feature(i) + (feature(i) < pairs ? pairs : -pairs); };
    Floats own_factors[kParts];
    Floats partner_factors[kParts] = {};
    UNROLL for (int part = 0; part < kParts; ++part)
      own_factors[part] =
          has_part(part) && norm_size ? load_as<Floats>(gain + feature(4 * part)) : Floats{{1, 1, 1, 1}};
    UNROLL for (int i = 0; i < 4 * kParts; ++i) {
      if (!is_rotated(i)) continue;
      const FloatPair rotation = writer.rotation(row, min(feature(i), partner(i)), feature(i) >= pairs);
      own_factors[i / 4].v[i % 4] *= rotation.v[0];
      partner_factors[i / 4].v[i % 4] = (norm_size ? load(gain + partner(i)) : 1) * rotation.v[1];
    }
    const int64_t slot = is_query ? 0 : writer.rows.own_slot(row);
    await_inputs();

    const Ptr<const float> x = projection + head * size;
    Floats features[kParts];
    Floats partners[kParts] = {};
    UNROLL for (int part = 0; part < kParts; ++part)
      features[part] = has_part(part) ? load_as<Floats>(x + feature(4 * part)) : Floats{};
    UNROLL for (int i = 0; i < 4 * kParts; ++i)
      if (is_rotated(i)) partners[i / 4].v[i % 4] = load(x + partner(i));
    float squares = 0;
    UNROLL for (int part = 0; part < kParts; ++part) squares = add_squares(squares, features[part]);
    float factor = 1;
    if (norm_size > size) factor = inverse_rms(projection, norm_size, epsilon);
    else if (norm_size) factor = rsqrtf(warp_sum(squares) / size + epsilon);
    if (!has_head) return;
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Floats rotated = (features[part] * own_factors[part] + partners[part] * partner_factors[part]) * factor;
      features[part] = is_value ? finite_or_zero(features[part]) : rotated;
    }
    if (is_query) writer.write_query(row, head, features);
    else writer.write_entry((slot * kv_heads + head) * 2 + is_value, features);
  }
};

// Latent attention. RoPE pairs neighbours here, and the last warp writes the row's one entry.
struct StoreLatent : Kernel<kLineThreads> {
  static constexpr int kLatentParts = 4;  // The rotated features come after these, whatever the rank.

  HeadWriter writer;
  Ptr<const float> absorbed;   // [rows, heads, rank]: each query's plain features times its head's key matrix.
  Ptr<const float> projected;  // [rows, heads, plain + 2 * pairs]: the queries. Null if there are no pairs.
  int plain;
  Ptr<const float> compressed;  // Each row's latent, and then its key.
  int compressed_stride;
  int rank;
  Ptr<const float> gain;
  float epsilon;
  ARGUMENTS(writer, absorbed, projected, plain, compressed, compressed_stride, rank, gain, epsilon)

  dim3 grid() const { return dim3(writer.rows.bucket, ceil_div(writer.heads + 1, HeadWriter::kWarps)); }

  DEVICE void run() const {
    const int row = blockIdx.x;
    const int head = blockIdx.y * HeadWriter::kWarps + warp_index();
    if (row >= load(writer.rows.live) || head > writer.heads) return leave_idle();
    const bool is_query = head < writer.heads;
    const auto part_of = [&](Ptr<const float> from, int part) {
      const int first = HeadWriter::first_feature(part);
      return first < rank ? load_as<Floats>(from + first) : Floats{};
    };
    Floats gains[kLatentParts] = {};
    UNROLL for (int part = 0; part < kLatentParts; ++part)
      if (!is_query) gains[part] = part_of(gain, part);
    const int first = HeadWriter::first_feature(0);
    const bool is_rotated = first < 2 * writer.pairs;
    FloatPair rotations[4] = {};
    UNROLL for (int i = 0; i < 4; ++i)
      if (is_rotated) rotations[i] = writer.rotation(row, (first + i) / 2, i % 2);
    const int slot = is_query ? 0 : writer.rows.own_slot(row);
    await_inputs();

    const Ptr<const float> own = compressed + int64_t(row) * compressed_stride;
    const int64_t line = int64_t(row) * writer.heads + head;
    const Ptr<const float> latent = is_query ? absorbed + line * rank : own;
    const Ptr<const float> rotary = is_query ? projected + (line * (plain + 2 * writer.pairs) + plain) : own + rank;
    Floats features[kLatentParts + 1];
    UNROLL for (int part = 0; part < kLatentParts; ++part) features[part] = part_of(latent, part);
    const Floats x = is_rotated ? load_as<Floats>(rotary + first) : Floats{};
    UNROLL for (int i = 0; i < 4; ++i)
      features[kLatentParts].v[i] = x.v[i] * rotations[i].v[0] + x.v[i ^ 1] * rotations[i].v[1];
    if (is_query) return writer.write_query(row, head, features);

    float squares = 0;
    UNROLL for (int part = 0; part < kLatentParts; ++part) squares = add_squares(squares, features[part]);
    const float factor = rsqrtf(warp_sum(squares) / rank + epsilon);
    UNROLL for (int part = 0; part < kLatentParts; ++part)
      features[part] = finite_or_zero(features[part] * factor * gains[part]);
    writer.write_entry(slot, features);
  }
};

}  // namespace farstage
