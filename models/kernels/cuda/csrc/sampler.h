// The sampler: argmax(filtered logits + Gumbel noise). `sampling.py` defines the maths.
//
// It goes through the vocabulary three times when greedy or under a filter, and four times at a plain temperature.
// Biases or penalties add one pass, and logprobs three.
#pragma once

#include "rows.h"
#include "selection.h"

namespace farstage {

// One lane's row of the settings table, in the order of `sampling.SETTINGS`.
struct Settings {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, prompt_length, logprobs, biases;
  u32 key_low, key_high;

  DEVICE bool penalises() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
};

DEVICE u32 scramble(u32 x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

struct Sample : Kernel<kSamplerThreads> {
  static constexpr int kAlternatives = 3;

  Rows rows;
  Ptr<const float> logits;
  int vocabulary;
  Ptr<const u32> settings;
  Ptr<const int> bias_tokens;
  Ptr<const float> bias_values;
  int most_biases;
  Ptr<const int> history;    // The token in each slot.
  Ptr<const u32> forbidden;  // For each row, a bit for each token that a grammar rules out; or null.
  Ptr<float> scores;         // [rows, vocabulary] of scratch.
  Ptr<int> room;             // The same: first the penalties' counts, and later the list of candidates.
  int most_top;
  Ptr<int> tokens;
  Ptr<float> logprobs;
  Ptr<int> top_tokens;
  Ptr<float> top_logprobs;
  Ptr<float> confidences;
  Ptr<int> alternatives;
  Ptr<float> alternative_confidences;
  Ptr<int> ranks;
  ARGUMENTS(rows, logits, vocabulary, settings, bias_tokens, bias_values, most_biases, history, forbidden, scores, room,
            most_top, tokens, logprobs, top_tokens, top_logprobs, confidences, alternatives, alternative_confidences,
            ranks)

  dim3 grid() const { return dim3(rows.bucket); }
  int shared_bytes() const { return DepthSearch::kSharedBytes; }

  DEVICE void run() const {
    await_inputs();
    if (row() >= load(rows.live)) return;
    const Settings own = read_settings();
    const bool is_adjusted = own.biases || own.penalises();
    if (is_adjusted) add_biases_and_count(own);
    const Extremes extremes = write_scores(own, is_adjusted);
    if (!extremes.all_finite || extremes.top == -INFINITY) return write_nothing(extremes.all_finite ? 0 : NAN);

    const float log_denominator = own.logprobs ? write_top_logprobs() : 0;
    Candidates candidates = everything();
    if (own.temperature > 0) filter_and_perturb(own, extremes.top, candidates);
    const int token = write_choice(candidates);
    if (thread_index() == 0) store(logprobs + row(), own.logprobs ? load(of_row(logits) + token) - log_denominator : 0);
    if (own.logprobs) count_likelier(token);
  }

 private:
  struct Extremes {
    float top;
    bool all_finite;
  };

  static DEVICE int row() { return blockIdx.x; }
  DEVICE int lane() const { return load(rows.lanes + row()); }
  DEVICE Candidates everything() const { return {{}, vocabulary}; }

  template <class T>
  DEVICE Ptr<T> of_row(Ptr<T> array) const {
    return array + int64_t(row()) * vocabulary;
  }

  DEVICE Settings read_settings() const {
    constexpr int kWords = sizeof(Settings) / sizeof(u32);
    u32 words[kWords];
    UNROLL for (int i = 0; i < kWords; ++i) words[i] = load(settings + (lane() * kWords + i));
    Settings own;
    memcpy(&own, words, sizeof own);
    return own;
  }

  // A token's count is twice its uses in the output, plus one if it is in the prompt.
  DEVICE void add_biases_and_count(const Settings& own) const {
    everything().for_each(of_row(logits), [&](int token, float logit) {
      store(of_row(scores) + token, logit);
      store(of_row(room) + token, 0);
    });
    __syncthreads();
    for (int i = thread_index(); i < own.biases; i += kThreads) {
      const int place = lane() * most_biases + i;
      atomic_add(of_row(scores) + load(bias_tokens + place), load(bias_values + place));
    }
    const int length = own.penalises() ? load(rows.positions + row()) + 1 : 0;
    for (int position = thread_index(); position < length; position += kThreads) {
      const Ptr<int> count = of_row(room) + load(history + rows.slot(row(), position));
      if (position < own.prompt_length) atomic_or(count, 1);
      else atomic_add(count, 2);
    }
    __syncthreads();
  }

  static DEVICE float penalised(float score, int count, const Settings& own) {
    if (count) score = score > 0 ? score / own.repetition_penalty : score * own.repetition_penalty;
    return count / 2 ? score - (own.presence_penalty + own.frequency_penalty * (count / 2)) : score;
  }

  DEVICE Extremes write_scores(const Settings& own, bool is_adjusted) const {
    constexpr u32 kNotFinite = ~0u;
    const int words = ceil_div(vocabulary, 32);
    u32 top = 0;
    if (forbidden) prefetch_all_to_l1(forbidden + row() * words, words);
    everything().for_each(of_row(logits), [&](int token, float logit) {
      float score = is_adjusted ? penalised(load(of_row(scores) + token), load(of_row(room) + token), own) : logit;
      if (forbidden && load(forbidden + (row() * words + token / 32)) >> token % 32 & 1) score = -INFINITY;
      store(of_row(scores) + token, score);
      top = max(top, isfinite(logit) && score < INFINITY ? to_ordered(score) : kNotFinite);
    });
    top = warp_max(exchange_among_warps(warp_max(top)));
    return {from_ordered(top), top != kNotFinite};
  }

  // Returns the log of the softmax's denominator.
  DEVICE float write_top_logprobs() const {
    u64 best;
    const u64 found = find_best(everything(), of_row(logits), most_top, best);
    const float top = score_of(best);
    const float log_denominator = top + logf(softmax_denominator(everything(), of_row(logits), top));
    if (thread_index() < most_top) {
      store(top_tokens + (row() * most_top + thread_index()), index_of(found));
      store(top_logprobs + (row() * most_top + thread_index()), score_of(found) - log_denominator);
    }
    return log_denominator;
  }

  DEVICE void count_likelier(int token) const {
    const float chosen = load(of_row(logits) + token);
    u64 likelier = 0;
    everything().for_each(of_row(logits), [&](int, float logit) { likelier += logit > chosen; });
    likelier = block_scan(likelier).total;
    if (thread_index() == 0) store(ranks + row(), 1 + int(likelier));
  }

  // A token's depth is how far below the top its score is, after the temperature.
  DEVICE void filter_and_perturb(const Settings& own, float top, Candidates& candidates) const {
    const auto depth_of = [&](float score) { return fabsf((top - score) / own.temperature); };
    float limit = INFINITY;
    UNROLL_BY(1) for (int by_mass = 0; by_mass < 2; ++by_mass) {  // Top-k, and then top-p among what that keeps.
      if (by_mass ? own.top_p >= 1 : own.top_k <= 0 || own.top_k >= vocabulary) continue;
      const auto weight_of = [&](float depth) { return !by_mass ? 1u : depth <= limit ? mass_at(depth) : 0u; };
      const auto enough = [&](u64 total) {
        return by_mass ? min(max(u64(ceil(double(own.top_p) * total)), u64(1)), total) : u64(own.top_k);
      };
      limit = DepthSearch::find(candidates, of_row(scores), of_row(room), depth_of, weight_of, enough);
    }
    limit = fminf(limit, -logf(own.min_p));

    const u32 first = scramble(own.key_low ^ scramble(load(rows.positions + row()) + 1));
    const u32 second = scramble(own.key_high + scramble(first));
    candidates.for_each(of_row(scores), [&](int token, float score) {
      const float depth = depth_of(score);
      const float uniform = (float(scramble(scramble(token + first) ^ second) >> 9) + 0.5f) * 0x1p-23f;
      store(of_row(scores) + token, depth <= limit ? -depth - logf(-logf(uniform)) : -INFINITY);
    });
    __syncthreads();
  }

  DEVICE int write_choice(const Candidates& candidates) const {
    u64 best;
    const u64 found = find_best(candidates, of_row(scores), 1 + kAlternatives, best);
    const float denominator = softmax_denominator(candidates, of_row(scores), score_of(best));
    const bool is_kept = found && score_of(found) > -INFINITY;
    write_rank(is_kept ? index_of(found) : 0, is_kept ? expf(score_of(found) - score_of(best)) / denominator : 0);
    return index_of(best);
  }

  DEVICE void write_nothing(float logprob) const {
    write_rank(0, 0);
    if (thread_index() == 0) store(logprobs + row(), logprob);
  }

  // Thread 0 has the winner, and the next ones the runners-up.
  DEVICE void write_rank(int token, float confidence) const {
    if (thread_index() > kAlternatives) return;
    const int runner = row() * kAlternatives + thread_index() - 1;
    store(thread_index() ? alternatives + runner : tokens + row(), token);
    store(thread_index() ? alternative_confidences + runner : confidences + row(), confidence);
  }
};

}  // namespace farstage
