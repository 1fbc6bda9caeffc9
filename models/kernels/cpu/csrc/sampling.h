// The sampler: argmax(filtered logits + Gumbel noise), with no sort. `sampling.py` defines the maths.
#pragma once

#include <iterator>
#include <vector>

#include "rows.h"
#include "threads.h"

namespace farstage {

// One lane's row of the settings table, in the order of `sampling.SETTINGS`.
struct Settings {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, prompt_length, logprobs, biases;
  uint32_t key[2];
};

constexpr int kAlternatives = 3;

struct Sampler {
  const Settings* settings;
  const int32_t* bias_tokens;
  const float* bias_values;
  const int32_t* history;  // The token in each slot.
  const uint32_t* forbidden;  // For each row, a bit for each token that a grammar rules out; or null.
  int64_t vocabulary, most_biases, most_top;
};

struct Sampled {
  int32_t *tokens, *top_tokens;
  float *logprobs, *top_logprobs, *confidences;
  int32_t* alternatives;
  float* alternative_confidences;
  int32_t* ranks;
};

template <class Word>
INLINE Word scramble(Word x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

inline void penalise(std::vector<float>& logits, const Settings& settings, const Rows& rows, int64_t row,
                     const int32_t* history) {
  if (settings.repetition_penalty == 1 && settings.presence_penalty == 0 && settings.frequency_penalty == 0) return;
  std::vector<int32_t> seen(logits.size());  // 1 once a token is in the context, plus its count in the output.
  for (int64_t position = 0; position < rows.length(row); ++position) {
    int32_t& count = seen[history[rows.slot(row, position)]];
    count = std::max(count, 1) + (position >= settings.prompt_length);
  }
  for (size_t token = 0; token < logits.size(); ++token) {
    if (!seen[token]) continue;
    float& logit = logits[token];
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    if (seen[token] > 1) logit -= settings.presence_penalty + settings.frequency_penalty * (seen[token] - 1);
  }
}

inline void forbid(std::vector<float>& scores, const uint32_t* words, int64_t vocabulary) {
  for (int64_t first = 0; first < vocabulary; first += 32) {
    const uint32_t word = words[first / 32];
    if (!word) continue;
    for (int64_t bit = 0, end = std::min<int64_t>(32, vocabulary - first); bit < end; ++bit)
      scores[first + bit] = word >> bit & 1 ? -INFINITY : scores[first + bit];
  }
}

// The total weight of the scores at or above `floor`.
template <class Weight>
INLINE float weight_above(const std::vector<float>& scores, float floor, Weight weight) {
  Vec total = {};
  for (size_t i = 0; i < scores.size(); i += kWidth) {
    const Vec score = load(&scores[i]);
    if (const Ints kept = score >= splat(floor); any(kept)) total += where(kept, weight(score), Vec{});
  }
  return sum(total);
}

// The highest floor that keeps `enough` weight. Scores are at most zero, so the bits of -floor can be bisected.
// A few passes first find a bound, which leaves the bisection only the few scores above it.
template <class Weight>
float floor_keeping(const std::vector<float>& scores, float enough, Weight weight) {
  float depth = 4;
  while (depth < INFINITY && weight_above(scores, -depth, weight) < enough) depth = depth < 32 ? 2 * depth : INFINITY;
  thread_local std::vector<float> above;
  above.clear();
  for (size_t i = 0; i < scores.size(); i += kWidth) {
    if (!any(load(&scores[i]) >= splat(-depth))) continue;
    std::copy_if(&scores[i], &scores[i] + kWidth, std::back_inserter(above), [&](float score) { return score >= -depth; });
  }
  above.resize(round_up(above.size(), kWidth), -INFINITY);
  uint32_t low = 0, high = read<uint32_t>(&depth);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (weight_above(above, -read<float>(&middle), weight) >= enough) high = middle;
    else low = middle + 1;
  }
  return -read<float>(&low);
}

inline void filter_and_perturb(std::vector<float>& scores, const Settings& settings, uint32_t position) {
  const float top = largest(scores.data(), scores.size()), temperature = settings.temperature;
  for (float& score : scores) score = (score - top) / temperature;
  float floor = -INFINITY;
  if (settings.top_k > 0) floor = floor_keeping(scores, settings.top_k, [](Vec) { return splat(1); });
  if (settings.top_p < 1) {
    const auto mass = [](Vec score) { return exp(score); };
    floor = std::max(floor, floor_keeping(scores, settings.top_p * weight_above(scores, floor, mass), mass));
  }
  floor = std::max(floor, std::log(settings.min_p));

  const uint32_t first = scramble(settings.key[0] ^ scramble(position));
  const uint32_t second = scramble(settings.key[1] + scramble(first));
  Words tokens;
  for (int i = 0; i < kWidth; ++i) tokens[i] = i;
  for (size_t i = 0; i < scores.size(); i += kWidth, tokens += kWidth) {
    const Vec score = load(&scores[i]);
    Vec noise = {};
    if (any(score >= splat(floor))) {
      const Ints bits = (Ints)(scramble(scramble(tokens + first) ^ second) >> 9);
      noise = -log(-log((__builtin_convertvector(bits, Vec) + .5f) * 0x1p-23f));
    }
    store(&scores[i], where(score >= splat(floor), score + noise, splat(-INFINITY)));
  }
}

inline float sum_of_exponentials(const std::vector<float>& scores, float top) {
  Vec total = {};
  for (size_t i = 0; i < scores.size(); i += kWidth) total += exp(load(&scores[i]) - top);
  return sum(total);
}

// Writes the likeliest tokens with their logprobs, and returns the log of the softmax's denominator.
inline float rank(const std::vector<float>& logits, int64_t most, int32_t* tokens, float* logprobs) {
  std::fill_n(logprobs, most, -INFINITY);
  std::fill_n(tokens, most, 0);
  for (size_t token = 0; token < logits.size(); ++token) {
    while (token % kWidth == 0 && token + kWidth < logits.size() && !any(load(&logits[token]) > splat(logprobs[most - 1])))
      token += kWidth;
    if (logits[token] <= logprobs[most - 1]) continue;
    int64_t place = most;
    for (; place > 0 && logits[token] > logprobs[place - 1]; --place) {
      if (place < most) tokens[place] = tokens[place - 1], logprobs[place] = logprobs[place - 1];
    }
    if (place < most) tokens[place] = token, logprobs[place] = logits[token];
  }
  const float denominator = logprobs[0] + std::log(sum_of_exponentials(logits, logprobs[0]));
  for (int64_t place = 0; place < most; ++place) logprobs[place] -= denominator;
  return denominator;
}

inline void sample(const float* all_logits, const Rows& rows, const Sampler& sampler, const Sampled& out) {
  parallel(rows.count, [&](int64_t row) {
    thread_local std::vector<float> buffer;
    std::vector<float>& scores = buffer;
    const int64_t lane = rows.lanes[row], top = row * sampler.most_top;
    const Settings& settings = sampler.settings[lane];
    const float* logits = all_logits + row * sampler.vocabulary;
    scores.assign(logits, logits + sampler.vocabulary);
    scores.resize(round_up(sampler.vocabulary, kWidth), -INFINITY);

    Vec poison = {};  // Stays zero while every logit is finite.
    for (int64_t i = 0; i < sampler.vocabulary; i += kWidth) poison += load_some(logits + i, sampler.vocabulary - i) * 0.f;
    out.tokens[row] = 0;
    out.logprobs[row] = NAN;
    out.confidences[row] = 0;
    if (sum(poison) != 0) return;

    const float denominator =
        settings.logprobs ? rank(scores, sampler.most_top, out.top_tokens + top, out.top_logprobs + top) : 0;
    for (int64_t i = lane * sampler.most_biases, end = i + settings.biases; i < end; ++i)
      scores[sampler.bias_tokens[i]] += sampler.bias_values[i];
    penalise(scores, settings, rows, row, sampler.history);
    if (sampler.forbidden) forbid(scores, sampler.forbidden + row * ((sampler.vocabulary + 31) / 32), sampler.vocabulary);
    if (settings.temperature > 0) filter_and_perturb(scores, settings, rows.length(row));
    int32_t best[1 + kAlternatives];
    float shares[1 + kAlternatives];
    rank(scores, 1 + kAlternatives, best, shares);
    out.tokens[row] = best[0], out.confidences[row] = std::exp(shares[0]);
    for (int i = 0; i < kAlternatives; ++i)
      out.alternatives[row * kAlternatives + i] = best[1 + i], out.alternative_confidences[row * kAlternatives + i] = std::exp(shares[1 + i]);
    out.logprobs[row] = settings.logprobs ? logits[out.tokens[row]] - denominator : 0;
    const auto is_likelier = [chosen = logits[out.tokens[row]]](float logit) { return logit > chosen; };
    out.ranks[row] = settings.logprobs ? 1 + std::count_if(logits, logits + sampler.vocabulary, is_likelier) : 0;
  });
}

}  // namespace farstage
