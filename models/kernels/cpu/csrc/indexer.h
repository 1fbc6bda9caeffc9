// The indexer of sparse attention: it scores one key for each position, and selects each row's best blocks.
//
// A position has a SIMD lane to itself, so its score does not depend on where it is stored or on its neighbours.
// With pooling, what is scored is a group of positions. A *candidate* is a position or such a group.
#pragma once

#include <numeric>

#include "kv_pool.h"
#include "rowwise.h"
#include "word_products.h"

namespace farstage {

// As `Sparsity` and `IndexWeights` describe, with a window's projections.
struct Index {
  const float *queries, *keys, *cos_sin, *gain, *bias, *pool_bias;
  int64_t heads, size, key_stride, pairs, top_k, pool, block, local;
  float epsilon;
  bool by_head, centred, interleaved;

  int64_t selections() const { return by_head ? heads : 1; }
  int64_t wanted() const { return top_k / pool; }
  int64_t listed() const { return top_k + pool - 1; }

  void rotated(int64_t row, const float* in, float* out) const {
    const float* table = cos_sin + 2 * row * pairs;
    if (!interleaved) return rotate(in, table, pairs, size, out);
    for (int64_t j = 0; j < pairs; ++j) {
      out[2 * j] = in[2 * j] * table[j] - in[2 * j + 1] * table[pairs + j];
      out[2 * j + 1] = in[2 * j + 1] * table[j] + in[2 * j] * table[pairs + j];
    }
    std::copy(in + 2 * pairs, in + size, out + 2 * pairs);
  }

  void normalised_key(int64_t row, float* out) const {
    const float* in = keys + row * key_stride;
    float mean = 0, squares = 0;
    if (centred) mean = std::accumulate(in, in + size, 0.f) / size;
    for (int64_t d = 0; d < size; ++d) squares += (in[d] - mean) * (in[d] - mean);
    const float factor = 1 / std::sqrt(squares / size + epsilon);
    for (int64_t d = 0; d < size; ++d) out[d] = (in[d] - mean) * factor * gain[d] + bias[d];
  }
};

template <class T>
class Indexer {
 public:
  Indexer(const Index& index, const Pool<T>& pool, const Rows& rows)
      : index_(index), pool_(pool), rows_(rows), words_(ceil_div(index.size, A::kCodes)) {}

  // Stores the rows' keys, and writes their `Selection`.
  void run(int32_t* blocks, int32_t* lengths) const {
    store_keys();
    if (index_.pool > 1) pool_keys();
    std::vector<int64_t> choosing;
    for (int64_t row = 0; row < rows_.count; ++row) {
      const int64_t first = first_block(row), count = end_block(row) - first;
      lengths[row] = index_.pool > 1
                         ? std::min(count, index_.wanted()) * index_.pool + visible(row) % index_.pool
                         : (std::min(count, index_.top_k) - 1) * index_.block + rows_.positions[row] % index_.block + 1;
      if (count > index_.wanted()) choosing.push_back(row);
      else for (int64_t own = 0; own < index_.selections(); ++own) {
        int32_t* const list = blocks + (row * index_.selections() + own) * index_.listed();
        if (index_.pool > 1) std::iota(list, list + lengths[row], rows_.first(row));
        else std::iota(list, list + count, first);
      }
    }
    thread_local std::vector<Scored> kept;
    const int64_t wave_rows = std::max<int64_t>(kWaveRows, Threads::shared().size());
    for_spans(choosing.size(), wave_rows, [&](int64_t first, int64_t count) {
      grow(kept, count);
      Scored* const wave = kept.data();
      parallel_rows(count, index_.heads * index_.size, [&](int64_t i) { prepare(wave[i], choosing[first + i]); });
      score_wave(wave, count);
      const int64_t each = index_.selections();
      parallel_rows(count * each, 8 * end_block(wave->row), [&](int64_t i) {
        const Scored& own = wave[i / each];
        int32_t* const list = blocks + (own.row * each + i % each) * index_.listed();
        pick(own, i % each, list);
        if (index_.pool > 1) list_positions(own.row, list);
      });
    });
  }

 private:
  using A = WordsFor<T>;
  using Code = typename A::Code;

  static constexpr int kWaveRows = 32;    // Whose scores are kept at once.
  static constexpr int kTaskRows = 16;    // That share each page of keys,
  static constexpr int kTaskPages = 32;   // of this many.
  static constexpr int kStepPages = 2;    // Scored together.
  static constexpr int kStep = kStepPages * kPage;
  static constexpr int kHeadsAtOnce = std::min(A::kSums / 2, 8);

  struct Scored {
    int64_t row, stride;
    std::vector<Code> codes;     // Of its queries, as [word][head].
    std::vector<float> factors;  // Each head's scale, times any weight.
    Buffer<float> scores;        // [selection][position]
  };

  // The keys of one step's positions.
  struct Keys {
    const Code* codes[kStepPages];
    const float* scales[kStepPages];
    Buffer<Code> packed[kStepPages];
    std::vector<T> copied_codes[kStepPages];
    float copied_scales[kStepPages][kPage];
  };

  int64_t visible(int64_t row) const { return rows_.length(row) - rows_.first(row); }
  int64_t candidates(int64_t row) const { return index_.pool > 1 ? visible(row) / index_.pool : rows_.length(row); }
  int64_t first_block(int64_t row) const { return index_.pool > 1 ? 0 : rows_.first(row) / index_.block; }
  int64_t end_block(int64_t row) const { return ceil_div(candidates(row), index_.block); }

  // The position that holds a candidate's key.
  int64_t keeper(int64_t row, int64_t candidate) const {
    return index_.pool > 1 ? rows_.first(row) + (candidate + 1) * index_.pool - 1 : candidate;
  }

  void store_keys() const {
    parallel_rows(ceil_div(rows_.count, kPage), 8 * kPage * index_.size, [&](int64_t task) {
      std::vector<float> normalised(index_.size), line(round_up(index_.size, kWidth));
      for (int64_t row = task * kPage; row < std::min(rows_.count, (task + 1) * kPage); ++row) {
        index_.normalised_key(row, normalised.data());
        index_.rotated(row, normalised.data(), line.data());
        pool_.keep(line.data(), rows_.slot(row, rows_.positions[row]), 0, false);
        if (index_.pool == 1) continue;
        std::copy_n(index_.keys + row * index_.key_stride + index_.size + index_.heads, index_.size, line.data());
        pool_.keep(line.data(), rows_.slot(row, rows_.positions[row]), 1, false);
      }
    });
  }

  // A row that ends a group replaces its own key by the group's. No other row needs the first.
  void pool_keys() const {
    const int64_t pool = index_.pool, size = index_.size;
    parallel_rows(rows_.count, 8 * size, [&](int64_t row) {
      if (visible(row) % pool) return;
      std::vector<float> line(round_up(size, kWidth));
      int64_t slots[kPage];
      for (int64_t i = 0; i < pool; ++i) slots[i] = rows_.slot(row, rows_.length(row) - pool + i);
      const auto stored = [&](int64_t i, int entry, int64_t d) {
        const Lines<T> lines = pool_.lines(slots[i] / kPage, entry, false);
        return lines.codes[d * kPage + slots[i] % kPage] * lines.scales[slots[i] % kPage];
      };
      for (int64_t d = 0; d < size; ++d) {
        float logits[kPage], shares[kPage];
        for (int64_t i = 0; i < pool; ++i) logits[i] = stored(i, 1, d) + index_.pool_bias[i * size + d];
        softmax(logits, pool, shares);
        for (int64_t i = 0; i < pool; ++i) line[d] += shares[i] * stored(i, 0, d);
      }
      pool_.keep(line.data(), slots[pool - 1], 0, false);
    });
  }

  // Replaces the chosen groups by their positions, and adds those of the unfinished group.
  void list_positions(int64_t row, int32_t* list) const {
    const int64_t pool = index_.pool, first = rows_.first(row);
    std::iota(list + index_.top_k, list + index_.listed(), first + candidates(row) * pool);
    for (int64_t i = index_.wanted() - 1; i >= 0; --i) std::iota(list + i * pool, list + (i + 1) * pool, first + list[i] * pool);
  }

  void prepare(Scored& own, int64_t row) const {
    own.row = row, own.stride = round_up(candidates(row), kStep);
    own.codes.resize(words_ * index_.heads * A::kCodes), own.factors.resize(index_.heads);
    grow(own.scores, index_.selections() * own.stride);
    std::vector<float> line(round_up(index_.size, kWidth));
    for (int64_t head = 0; head < index_.heads; ++head) {
      index_.rotated(row, index_.queries + (row * index_.heads + head) * index_.size, line.data());
      const float weight = index_.by_head ? 1 : index_.keys[row * index_.key_stride + index_.size + head];
      own.factors[head] = encode<Code>(line.data(), index_.size) * weight;
      for (int64_t d = 0; d < words_ * A::kCodes; ++d)
        own.codes[(d / A::kCodes * index_.heads + head) * A::kCodes + d % A::kCodes] = Code(line[d]);
    }
  }

  void score_wave(Scored* wave, int64_t count) const {
    struct Task {
      Scored *begin, *end;  // Of one lane.
      int64_t first_position;
    };
    std::vector<Task> tasks;
    for (int64_t first = 0, end = 0; first < count; first = end) {
      int64_t length = 0;
      const int32_t lane = rows_.lanes[wave[first].row];
      for (; end < std::min<int64_t>(count, first + kTaskRows) && rows_.lanes[wave[end].row] == lane; ++end)
        length = std::max(length, candidates(wave[end].row));
      for (int64_t at = 0; at < length; at += kTaskPages * kPage) tasks.push_back({wave + first, wave + end, at});
    }
    parallel(tasks.size(), [&](int64_t i) {
      thread_local Keys shared, own;
      const Task& task = tasks[i];
      for (int64_t at = task.first_position; at < task.first_position + kTaskPages * kPage; at += kStep) {
        bool has_shared = false;
        for (Scored* scored = task.begin; scored < task.end; ++scored) {
          if (at >= candidates(scored->row)) continue;
          const bool is_paged = keeper(scored->row, at + kStep - 1) < rows_.paged[scored->row];
          Keys& keys = is_paged ? shared : own;
          if (!is_paged || !std::exchange(has_shared, true)) find_keys(keys, scored->row, at);
          score(*scored, keys, at);
        }
      }
    });
  }

  // A page of groups, or one that has any of the row's branch, is put together from single slots. Past the row's
  // own, any key will do.
  void find_keys(Keys& keys, int64_t row, int64_t position) const {
    const int64_t last = candidates(row) - 1, paged = index_.pool > 1 ? 0 : rows_.paged[row];
    for (int page = 0; page < kStepPages; ++page) {
      const int64_t first = std::min(position / kPage + page, last / kPage) * kPage;
      Lines<T> lines;
      if (paged > std::min(last, first + kPage - 1)) {
        lines = pool_.lines(rows_.pages(row)[first / kPage], 0, false);
      } else {
        grow(keys.copied_codes[page], index_.size * kPage);
        lines = {keys.copied_codes[page].data(), keys.copied_scales[page]};
        for (int64_t at = first; at <= std::min(last, first + kPage - 1); ++at) {
          const int64_t slot = rows_.slot(row, keeper(row, at));
          pool_.lines(slot / kPage, 0, false).copy_line(index_.size, slot % kPage, lines, at - first);
        }
      }
      if (first + kStep < paged) {
        const T* ahead = pool_.lines(rows_.pages(row)[first / kPage + kStepPages], 0, false).codes;
        for (int64_t d = 0; d < index_.size * kPage; d += 64 / sizeof(T)) __builtin_prefetch(ahead + d, 0, 2);
      }
      grow(keys.packed[page], words_ * A::kCodes * kPage);
      keys.codes[page] = pack_keys(lines.codes, index_.size, keys.packed[page].data());
      keys.scales[page] = lines.scales;
    }
  }

  __attribute__((noinline)) void score(Scored& own, const Keys& keys, int64_t position) const {
    const int64_t heads = index_.heads;
    for (int slot = 0; slot < kPage; slot += kWidth) {
      Vec totals[kStepPages] = {};
      const auto write = [&](int64_t selection, int page, Vec scores) {
        store(&own.scores[selection * own.stride + position + page * kPage + slot], scores * load(keys.scales[page] + slot));
      };
      for_tiles<kHeadsAtOnce>(heads, [&](int64_t first, auto size) {
        constexpr int P = decltype(size)::value;
        typename A::Sum sums[P][kStepPages] = {};
        const Code* queries = &own.codes[first * A::kCodes];
        for (int64_t word = 0, words = words_; word < words; ++word, queries += heads * A::kCodes) {
          Words lanes[kStepPages];
          UNROLL for (int page = 0; page < kStepPages; ++page)
            lanes[page] = read<Words>(keys.codes[page] + (word * kPage + slot) * A::kCodes);
          add_products<A, 1>(sums, lanes, queries);
        }
        UNROLL for (int p = 0; p < P; ++p)
          UNROLL for (int page = 0; page < kStepPages; ++page) {
            const Vec products = A::floats(sums[p][page]);
            if (index_.by_head) write(first + p, page, products * own.factors[first + p]);
            else totals[page] = fma(max(products, Vec{}), splat(own.factors[first + p]), totals[page]);
          }
      });
      for (int page = 0; page < kStepPages && !index_.by_head; ++page) write(0, page, totals[page]);
    }
  }

  // An unsigned integer in the float's order, in which -0 is 0.
  static uint32_t ordered(float score) {
    score += 0.f;
    const uint32_t bits = read<uint32_t>(&score);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
  }

  // It finds the least score that is kept, a byte at a time, and then lists the blocks in order.
  void pick(const Scored& own, int64_t selection, int32_t* chosen) const {
    thread_local std::vector<uint32_t> all, running;
    const int64_t block = index_.block, first = first_block(own.row), count = end_block(own.row) - first;
    const int64_t contested = count - index_.local;
    const float* scores = &own.scores[selection * own.stride + first * block];
    grow(all, count), grow(running, count);
    uint32_t* const keys = all.data();
    if (block == 1) std::transform(scores, scores + contested, keys, ordered);
    else for (int64_t i = 0; i < contested; ++i) keys[i] = ordered(largest(scores + i * block, block));
    std::fill(keys + contested, keys + count, UINT32_MAX);

    uint32_t* const left = running.data();
    int64_t wanted = index_.wanted(), size = count;
    const uint32_t* from = keys;
    for (int shift = 24; shift >= 0; shift -= 8, from = left) {
      int32_t counts[256] = {};
      for (int64_t i = 0; i < size; ++i) ++counts[from[i] >> shift & 255];
      uint32_t byte = 255;
      for (; counts[byte] < wanted; --byte) wanted -= counts[byte];
      int64_t kept = 0;
      for (int64_t i = 0; i < size; ++i) {
        const uint32_t key = left[kept] = from[i];
        kept += (key >> shift & 255) == byte;
      }
      size = kept;
    }
    const uint32_t least = left[0];
    for (int64_t i = 0, listed = 0; listed < index_.wanted(); ++i) {
      chosen[listed] = first + i;
      listed += keys[i] == least ? wanted-- > 0 : keys[i] > least;
    }
  }

  const Index& index_;
  const Pool<T>& pool_;
  const Rows& rows_;
  const int64_t words_;
};

}  // namespace farstage
