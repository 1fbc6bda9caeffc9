// The indexer of sparse attention: it stores a key for each position, scores them, and selects each row's best blocks.
//
// With pooling, a slot has a key and then a gate. A *block* is then a whole group, which is scored by the key in its
// last slot, and counted from the row's first visible position.
#pragma once

#include "kv_store.h"
#include "selection.h"

namespace farstage {

constexpr int kIndexSize = 128;  // Of a query and of a key, with padding.

// A warp normalises and rotates one query, or the row's key. With pooling, one more copies the gate.
struct StoreIndex : Kernel<kLineThreads> {
  HeadWriter writer;
  Ptr<const float> index_queries;
  Ptr<const float> keys;
  Ptr<const float> gates;  // With the keys' stride, or null.
  int key_stride;
  int size;
  Ptr<const float> query_gain;  // Or null, if queries have no norm.
  Ptr<const float> key_gain;
  Ptr<const float> key_bias;  // With one, the key's norm is a LayerNorm.
  float epsilon;
  int interleaved;
  ARGUMENTS(writer, index_queries, keys, gates, key_stride, size, query_gain, key_gain, key_bias, epsilon, interleaved)

  HOST_DEVICE int warps() const { return writer.heads + writer.cache.kv_heads; }
  dim3 grid() const { return dim3(writer.rows.bucket, ceil_div(warps(), HeadWriter::kWarps)); }

  DEVICE void run() const {
    const int row = blockIdx.x;
    const int head = blockIdx.y * HeadWriter::kWarps + warp_index();
    if (row >= load(writer.rows.live) || head >= warps()) return leave_idle();
    await_inputs();
    if (head > writer.heads) return store_gate(row);
    const bool is_query = head < writer.heads;
    const Ptr<const float> x =
        is_query ? index_queries + (int64_t(row) * writer.heads + head) * size : keys + int64_t(row) * key_stride;
    const Ptr<const float> gain = is_query ? query_gain : key_gain;
    const bool is_centred = !is_query && key_bias;
    const int first = HeadWriter::first_feature(0);
    const int end = min(first + 4, size);

    float sum = 0;
    for (int d = first; d < end; ++d) sum += load(x + d);
    const float mean = is_centred ? warp_sum(sum) / size : 0;
    float squares = 0;
    for (int d = first; d < end; ++d) squares = fmaf(load(x + d) - mean, load(x + d) - mean, squares);
    const float factor = rsqrtf(warp_sum(squares) / size + epsilon);
    const auto normalised = [&](int d) {
      if (!gain) return load(x + d);
      return fmaf((load(x + d) - mean) * factor, load(gain + d), is_centred ? load(key_bias + d) : 0);
    };

    const int pairs = writer.pairs;
    Floats features[1] = {};
    UNROLL for (int i = 0; i < 4; ++i) {
      const int d = first + i;
      if (d < size) features[0].v[i] = normalised(d);
      if (d >= 2 * pairs) continue;
      const int partner = interleaved ? d ^ 1 : d < pairs ? d + pairs : d - pairs;
      const FloatPair rotation = writer.rotation(row, interleaved ? d / 2 : min(d, partner), d > partner);
      features[0].v[i] = fmaf(features[0].v[i], rotation.v[0], normalised(partner) * rotation.v[1]);
    }
    if (is_query) writer.write_query(row, head, features);
    else writer.write_entry(int64_t(writer.rows.own_slot(row)) * writer.cache.kv_heads, features);
  }

 private:
  DEVICE void store_gate(int64_t row) const {
    Floats features[1] = {};
    UNROLL for (int i = 0; i < 4; ++i)
      if (const int d = HeadWriter::first_feature(0) + i; d < size)
        features[0].v[i] = load(gates + (row * key_stride + d));
    writer.write_entry(2 * int64_t(writer.rows.own_slot(row)) + 1, features);
  }
};

// A warp has a row. If that ends a group, it replaces the row's key by the group's, which no other warp reads.
struct PoolIndex : Kernel<kLineThreads> {
  static constexpr int kBatch = 4;  // Members whose loads are in flight together.

  HeadWriter writer;
  Ptr<const int> first_visible;
  int pool;
  int size;
  Ptr<const float> bias;  // [pool, size]
  ARGUMENTS(writer, first_visible, pool, size, bias)

  dim3 grid() const { return dim3(ceil_div(writer.rows.bucket, HeadWriter::kWarps)); }

  DEVICE void run() const {
    const int row = blockIdx.x * HeadWriter::kWarps + warp_index();
    if (row >= load(writer.rows.live)) return leave_idle();
    const int end = load(writer.rows.positions + row) + 1;
    const int visible = end - (first_visible ? load(first_visible + row) : 0);
    if (visible < pool || visible % pool) return leave_idle();
    await_inputs();

    // An online softmax for each feature.
    Floats top = Floats{{1, 1, 1, 1}} * -INFINITY;
    Floats weight = {};
    Floats mean[1] = {};
    UNROLL_BY(kBatch) for (int member = 0; member < pool; ++member) {
      const int64_t slot = writer.rows.slot(row, end - pool + member);
      const Floats key = read_entry(2 * slot);
      const Floats gate = read_entry(2 * slot + 1);
      UNROLL for (int i = 0; i < 4; ++i) {
        const int d = HeadWriter::first_feature(0) + i;
        const float logit = (gate.v[i] + (d < size ? load(bias + (member * size + d)) : 0)) * 1.44269504f;
        const float new_top = fmaxf(top.v[i], logit);
        const float fade = fast_exp2(top.v[i] - new_top);
        const float share = fast_exp2(logit - new_top);
        top.v[i] = new_top;
        weight.v[i] = fmaf(weight.v[i], fade, share);
        mean[0].v[i] = fmaf(mean[0].v[i], fade, share * key.v[i]);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) mean[0].v[i] /= weight.v[i];
    sync_warp();  // Every lane has read the scale that one is about to replace.
    writer.write_entry(2 * int64_t(writer.rows.own_slot(row)), mean);
  }

 private:
  DEVICE Floats read_entry(int64_t entry) const {
    const KvCache& cache = writer.cache;
    const int64_t first = entry * kIndexSize + HeadWriter::first_feature(0);
    if (!cache.kv_scales) return widened(load_as<WordPair>(cast<const u16>(cache.kv) + first));
    const u32 codes = load_as<u32>(cache.kv + first);
    Floats x;
    UNROLL for (int i = 0; i < 4; ++i) x.v[i] = int8_t(codes >> 8 * i);
    return x * load(cache.kv_scales + entry);
  }
};

// What the two kernels below share. They take a window in waves of rows, which bounds the memory of the scores.
struct IndexWave {
  Rows rows;
  Ptr<const int> first_visible;
  int first_row;
  int wave_rows;
  int selections;
  int top_k;
  int block;
  int local;
  int pool;  // The positions of a group, or 1. `top_k` counts groups.
  Ptr<float> scores;  // [wave_rows, selections, most_blocks]
  int most_blocks;
  ARGUMENTS(rows, first_visible, first_row, wave_rows, selections, top_k, block, local, pool, scores, most_blocks)

  DEVICE int row() const { return first_row + blockIdx.x; }
  DEVICE int position() const { return load(rows.positions + row()); }
  DEVICE int first_position() const { return first_visible ? load(first_visible + row()) : 0; }
  DEVICE int origin() const { return pool > 1 ? first_position() : 0; }  // Where block 0 starts.
  DEVICE int first_block() const { return pool > 1 ? 0 : first_position() / block; }
  DEVICE int end_block() const { return pool > 1 ? (position() + 1 - origin()) / pool : position() / block + 1; }
  DEVICE Ptr<float> scores_of(int selection) const {
    return scores + (int64_t(blockIdx.x) * selections + selection) * most_blocks;
  }
};

// One `mma` multiplies 16 heads by the keys of 8 positions. A sum may take its features in any order, so each lane has
// a quarter of a line in one piece, and nothing goes through shared memory.
struct ScoreIndex : Kernel<128> {
  static constexpr int kHeadTiles = 2;
  static constexpr int kPieces = kIndexSize / 4 / kPiece;  // That a lane has of a line.
  static constexpr int kOctet = 8;

  IndexWave wave;
  KvCache cache;
  Ptr<const u16> queries;
  int heads;
  Ptr<const float> head_weights;  // Or null, if each head has a selection.
  int weight_stride;
  int spans;  // The blocks of threads that share a row.
  ARGUMENTS(wave, cache, queries, heads, head_weights, weight_stride, spans)

  dim3 grid() const { return dim3(wave.wave_rows, spans); }

  DEVICE void run() const {
    const int row = wave.row();
    if (row >= load(wave.rows.live) || wave.end_block() - wave.first_block() <= wave.top_k) return leave_idle();
    // A warp takes a *run* of positions at a time: a block, or an octet of blocks of one position.
    const int run_size = max(wave.block, kOctet);
    const int runs = ceil_div((wave.end_block() - wave.local) * wave.block, run_size);
    constexpr int kWarps = kThreads / kWarp;
    if (int(blockIdx.y) * kWarps >= runs) return leave_idle();
    await_inputs();

    Words own[kHeadTiles][2][kPieces];
    float weights[kHeadTiles][2];
    UNROLL for (int i = 0; i < 2 * kHeadTiles; ++i) {
      const int head = kOctet * i + fragment_row();
      const Ptr<const Words> from = cast<const Words>(queries + (int64_t(row) * heads + min(head, heads - 1)) * kIndexSize);
      UNROLL for (int piece = 0; piece < kPieces; ++piece)
        own[i / 2][i % 2][piece] = load(from + (fragment_column() * kPieces + piece));
      weights[i / 2][i % 2] = head_weights && head < heads ? load(head_weights + (int64_t(row) * weight_stride + head)) : 0;
    }

    const int last = wave.pool > 1 ? wave.end_block() - 1 : wave.position();
    const int first_scored = wave.origin() + wave.pool - 1;
    UNROLL_BY(1) for (int run = blockIdx.y * kWarps + warp_index(); run < runs; run += spans * kWarps) {
      float best[2 * kHeadTiles];
      UNROLL for (int i = 0; i < 2 * kHeadTiles; ++i) best[i] = -INFINITY;
      UNROLL_BY(2) for (int first = run * run_size; first < (run + 1) * run_size; first += kOctet) {
        Words key[kPieces];
        const int64_t slot = wave.rows.slot(row, first_scored + min(first + fragment_row(), last) * wave.pool);
        read_key(slot * cache.kv_heads, key);
        float products[kHeadTiles][4] = {};
        UNROLL for (int tile = 0; tile < kHeadTiles; ++tile)
          if (2 * kOctet * tile < heads) multiply(products[tile], own[tile], key);
        if (head_weights) write_sums(products, weights, first, last);
        UNROLL for (int i = 0; i < 4 * kHeadTiles; ++i) best[i / 2] = fmaxf(best[i / 2], products[i / 4][i % 4]);
      }
      if (!head_weights) write_best(best, run);
    }
  }

 private:
  DEVICE void read_key(int64_t entry, Words (&key)[kPieces]) const {
    const int64_t first = entry * kIndexSize + fragment_column() * kPieces * kPiece;
    if (!cache.kv_scales) {
      UNROLL for (int piece = 0; piece < kPieces; ++piece)
        key[piece] = load_as<Words>(cast<const u16>(cache.kv) + (first + piece * kPiece));
      return;
    }
    const float scale = load(cache.kv_scales + entry);
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      const WordPair codes = load_as<WordPair>(cache.kv + (first + piece * kPiece));
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 two = codes.w[i / 2] >> 16 * (i % 2);
        key[piece].w[i] = pack_bfloat16(int8_t(two) * scale, int8_t(two >> 8) * scale);
      }
    }
  }

  static DEVICE void multiply(float (&products)[4], const Words (&own)[2][kPieces], const Words (&key)[kPieces]) {
    UNROLL for (int step = 0; step < 2 * kPieces; ++step) {
      const int piece = step / 2;
      const int word = step % 2 * 2;
      const Words left{{own[0][piece].w[word], own[1][piece].w[word], own[0][piece].w[word + 1], own[1][piece].w[word + 1]}};
      mma(products, left, key[piece].w[word], key[piece].w[word + 1]);
    }
  }

  DEVICE void write_sums(const float (&products)[kHeadTiles][4], const float (&weights)[kHeadTiles][2], int first,
                         int last) const {
    UNROLL for (int column = 0; column < 2; ++column) {
      float sum = 0;
      UNROLL for (int i = 0; i < 2 * kHeadTiles; ++i)
        sum = fmaf(fmaxf(products[i / 2][i % 2 * 2 + column], 0), weights[i / 2][i % 2], sum);
      UNROLL for (int mask = 4; mask < kWarp; mask *= 2) sum += shuffle_xor(sum, mask);
      const int position = first + 2 * fragment_column() + column;
      if (fragment_row() == 0 && position <= last) store(wave.scores_of(0) + position, sum);
    }
  }

  DEVICE void write_best(float (&best)[2 * kHeadTiles], int block) const {
    UNROLL for (int i = 0; i < 2 * kHeadTiles; ++i) {
      if (kOctet * i >= heads) break;
      UNROLL for (int mask = 1; mask < 4; mask *= 2) best[i] = fmaxf(best[i], shuffle_xor(best[i], mask));
      const int head = kOctet * i + fragment_row();
      if (fragment_column() == 0 && head < heads) store(wave.scores_of(head) + block, best[i]);
    }
  }
};

// A block of threads has one selection. It finds the least score that is kept, a byte at a time, and then each thread
// lists what is kept of its own stretch.
struct PickBlocks : Kernel<256> {
  IndexWave wave;
  Ptr<int> selected_blocks;
  Ptr<int> selected_lengths;
  ARGUMENTS(wave, selected_blocks, selected_lengths)

  dim3 grid() const { return dim3(wave.wave_rows, wave.selections); }
  int shared_bytes() const { return kReductionBytes + sizeof(WordPair) + kThreads * sizeof(u32); }

  DEVICE void run() const {
    const int row = wave.row();
    if (row >= load(wave.rows.live)) return leave_idle();
    await_inputs();
    const int first = wave.first_block();
    const int count = wave.end_block() - first;
    const int kept = min(count, wave.top_k);
    const int pool = wave.pool;
    const int origin = wave.origin();
    const int unfinished = (wave.position() + 1 - origin) % pool;
    if (thread_index() == 0 && blockIdx.y == 0)
      store(selected_lengths + row,
            pool > 1 ? kept * pool + unfinished : (kept - 1) * wave.block + wave.position() % wave.block + 1);
    // A group is listed as its positions, and those of the unfinished one come last.
    const int list_size = (wave.top_k + 1) * pool - 1;
    const Ptr<int> list = selected_blocks + (int64_t(row) * wave.selections + blockIdx.y) * list_size;
    if (thread_index() < unfinished)
      store(list + (kept * pool + thread_index()), origin + count * pool + thread_index());
    if (count <= wave.top_k) {
      for (int i = thread_index(); i < count * pool; i += kThreads) store(list + i, origin + first + i);
      return;
    }

    const Ptr<float> scores = wave.scores_of(blockIdx.y) + first;
    const auto key_of = [&](int i) { return i < count - wave.local ? to_ordered(load(scores + i) + 0.f) : ~0u; };
    u32 ties = wave.top_k;
    const u32 least = find_least(count, key_of, ties);

    const int each = ceil_div(count, kThreads);
    const int begin = min(thread_index() * each, count);
    const int end = min(begin + each, count);
    u64 counts = 0;  // Of greater keys, and above that of equal ones.
    for (int i = begin; i < end; ++i) counts += key_of(i) == least ? 1ull << 32 : key_of(i) > least;
    const u64 before = block_scan(counts).before;
    u32 equal = before >> 32;
    int listed = u32(before) + min(equal, ties);
    for (int i = begin; i < end; ++i) {
      if (key_of(i) == least ? equal++ >= ties : key_of(i) < least) continue;
      UNROLL_BY(1) for (int member = 0; member < pool; ++member)
        store(list + (listed * pool + member), origin + (first + i) * pool + member);
      ++listed;
    }
  }

 private:
  // Afterwards `wanted` is how many keys that equal the least are kept.
  template <class KeyOf>
  static DEVICE u32 find_least(int count, KeyOf key_of, u32& wanted) {
    const Ptr<WordPair> found = shared_memory<WordPair>(kReductionBytes);
    const Ptr<u32> bins = cast<u32>(found + 1);  // The greatest byte first.
    u32 prefix = 0;
    UNROLL_BY(1) for (int shift = 24; shift >= 0; shift -= 8) {
      store(bins + thread_index(), 0u);
      __syncthreads();
      UNROLL_BY(4) for (int i = thread_index(); i < count; i += kThreads) {
        const u32 leading = key_of(i) >> shift;
        if (leading >> 8 == prefix) atomic_add(bins + (~leading & 255), 1u);
      }
      __syncthreads();
      const u32 own = load(bins + thread_index());
      const u32 before = block_scan(own).before;
      if (before < wanted && wanted <= before + own) store(found, WordPair{{~u32(thread_index()) & 255, wanted - before}});
      __syncthreads();
      const WordPair result = load(found);
      prefix = prefix << 8 | result.w[0];
      wanted = result.w[1];
    }
    return prefix;
  }
};

}  // namespace farstage
