// From the proposers' votes to each token's acceptance probability, learnt from every committed token.
//
// A vote gives a token odds against "none of these". The odds are corrected by weights for the vote's features, which
// gradient steps on the log-likelihood keep calibrated: a multinomial logistic model.
#pragma once

#include "suffix_index.h"

namespace farstage {

// `Source` in `engine/window.py`, in its order. The first three have a suffix index each.
enum Source { kNgram, kHistory, kPrediction, kRecycled, kHead, kDraftModel, kGrammar, kSources };
constexpr int kIndexes = 3;
constexpr int kKinds = 32;
constexpr int kMostVotes = 24;

struct Vote {
  int token;
  double odds;
  Source source;
  int kind;  // A source's votes of one kind are right about equally often.
};
using Votes = Few<Vote, kMostVotes>;

// A token that may follow a node.
struct Option {
  int token;
  double probability;  // Of being right if all before it are.
  Source source;       // Of its first vote, which gets the credit.
  Vote strongest;
  int witnesses;  // A bit for the source of each of its other votes.
};

class Calibration {
 public:
  static constexpr double kLearningRate = 0.15;
  // A model's confidences are nearly right as they come, so quick learning would add more noise than it removed.
  static constexpr double kModelLearningRate = 0.04;
  static constexpr double kLimit = 6;  // Of a weight, so that no run of luck takes long to unlearn.
  // Proposers often err alike, so a further vote multiplies the odds by at most one more than this.
  static constexpr double kSecondWitness = 1.5;

  // Likeliest first.
  void weigh(const Votes& votes, std::vector<Option>& options) {
    Few<Option, kMostVotes> merged;
    for (const Vote& vote : votes) add(merged, vote);
    double total = 1;
    for (Option& option : merged) {
      double correction = 0;
      for_each_weight(option, [&](double weight) { correction += weight; });
      option.probability *= option.strongest.odds * std::exp(correction);
      total += option.probability;
    }
    for (Option& option : merged) option.probability /= total;
    merged.sort_by([](const Option& option) { return option.probability; });
    options.assign(merged.begin(), merged.end());
  }

  void learn(const std::vector<Option>& options, int token) {
    for (const Option& option : options) {
      const bool is_of_model = option.strongest.source == kHead || option.strongest.source == kDraftModel;
      const double rate = is_of_model ? kModelLearningRate : kLearningRate;
      const double step = rate * ((option.token == token ? 1 : 0) - option.probability);
      for_each_weight(option, [&](double& weight) { weight = std::clamp(weight + step, -kLimit, kLimit); });
    }
  }

 private:
  // Until `weigh` is done, an option's probability is only the factor that its witnesses bring.
  static void add(Few<Option, kMostVotes>& options, Vote vote) {
    for (Option& option : options) {
      if (option.token != vote.token) continue;
      if (vote.odds > option.strongest.odds) std::swap(vote, option.strongest);
      option.probability *= 1 + std::min(vote.odds, kSecondWitness);
      option.witnesses |= 1 << vote.source;
      return;
    }
    options.push_back({vote.token, 1, vote.source, vote, 0});
  }

  template <class Use>
  void for_each_weight(const Option& option, Use use) {
    const Source source = option.strongest.source;
    if (source == kGrammar) return;
    use(of_source_[source]);
    use(of_kind_[source][option.strongest.kind]);
    for (int witness = 0; option.witnesses >> witness; ++witness)
      if (option.witnesses >> witness & 1) use(of_witness_[source][witness]);
  }

  double of_source_[kSources] = {};
  double of_kind_[kSources][kKinds] = {};
  double of_witness_[kSources][kSources] = {};
};

}  // namespace farstage
