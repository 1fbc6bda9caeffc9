// Which guesses go in the next window: those whose expected tokens outweigh the time that they take.
//
// Candidates come likeliest first, from every sequence at once, so a window's width, its branching and its sharing
// among requests are all one choice: how many to take.
//
// A *leading* window carries a newest committed token, so its drafts only lengthen a trip that is made anyway. A
// *following* window holds drafts alone, behind windows that have not been answered.
#pragma once

#include "guess_tree.h"
#include "pricing.h"

namespace farstage {

constexpr int kMostMisses = 8;       // Unlikely candidates in a row that bring no gain, after which none will.
constexpr double kSlackPrice = 0.1;  // Slack is an estimate, so even time within it is charged this much.
// Of the time for which TCP holds a following window up, the share that a correction behind it waits too.
constexpr double kHeldUpShare = 0.5;

struct Occasion {
  Load load;  // The rows that the window has anyway.
  Traffic traffic;
  double slack;  // Seconds of work that the pipeline could take before a window would have to queue.
  double now;
  int most_rows;
  int decoding;     // Sequences.
  int may_shorten;  // Whether every sequence may send another window behind this one.
};

struct Candidate {
  Node* node;
  int tree;
  double worth;  // The tokens that sending it now is expected to bring a trip sooner.
  int parent;    // Among the candidates, or kNone if its parent is the root or has been sent.
  int replayed = 0;  // The sent drafts that recurrent layers replay to reach it, past those for earlier candidates.
};

// The unsent nodes of several trees, best first. The trees grow only as far as these are read.
class Candidates {
 public:
  Candidates(GuessTree* const* trees, int count, int most, double least, double now, double trip)
      : most_(most), least_(least), now_(now), trip_(trip) {
    read_.reserve(most);
    for (int tree = 0; tree < count; ++tree) advance(cursors_.emplace_back(Cursor{trees[tree]}));
  }

  bool has(int n) {
    while (n >= int(read_.size()) && read_next()) continue;
    return n < int(read_.size());
  }

  const Candidate& operator[](int n) const { return read_[n]; }

  Load with_first(int count, Load load) const {
    for (int n = 0; n < count; ++n) load = load.plus(read_[n].node->position, read_[n].worth, read_[n].replayed);
    return load;
  }

 private:
  struct Cursor {
    GuessTree* tree;
    Node* next = nullptr;
    int rank = 0;
    int offered = 0;
    int replayed = 0;
  };

  // A node whose fate will soon be known could as well wait for it, and so is worth less.
  void advance(Cursor& cursor) {
    cursor.next = nullptr;
    if (cursor.offered++ == cursor.tree->settings.window) return;
    do cursor.next = cursor.tree->ranked(++cursor.rank, least_);
    while (cursor.next && cursor.next->is_sent);
    if (!cursor.next) return;
    Node& node = *cursor.next;
    const Node& parent = *node.parent;
    if (parent.is_sent) node.worth = node.path_probability * std::clamp((parent.due - now_) / trip_, 0.0, 1.0);
    else node.worth = node.probability * (parent.parent ? parent.worth : 1);
  }

  bool read_next() {
    Cursor* best = nullptr;
    for (Cursor& cursor : cursors_)
      if (cursor.next && (!best || cursor.next->worth > best->next->worth)) best = &cursor;
    if (!best || int(read_.size()) >= most_) return false;
    Node& node = *best->next;
    const bool follows_candidate = node.parent->parent && !node.parent->is_sent;
    node.candidate = read_.size();
    const int parent = follows_candidate ? node.parent->candidate : kNone;
    const int depth = follows_candidate ? 0 : node.parent->position - best->tree->root().position;
    const int replayed = std::max(depth - best->replayed, 0);
    best->replayed += replayed;
    read_.push_back({&node, int(best - cursors_.data()), node.worth, parent, replayed});
    advance(*best);
    return true;
  }

  int most_;
  double least_;
  double now_;
  double trip_;
  std::vector<Cursor> cursors_;
  std::vector<Candidate> read_;
};

class Selection {
 public:
  Selection(GuessTree* const* trees, int count, const Prices& prices, const Occasion& occasion)
      : prices_(prices),
        occasion_(occasion),
        candidates_(trees, count, occasion.most_rows - occasion.load.rows, least_probability(), occasion.now,
                    prices.latency({1, 0, 0})) {}

  const Candidates& candidates() const { return candidates_; }

  // How many of the candidates to send.
  int choose() {
    if (!occasion_.load.rows) return choose_following();
    const auto next = [&](int n) { return candidates_.has(n) ? &candidates_[n] : nullptr; };
    const int count = best_lead(occasion_.load, next, occasion_.traffic).rows - occasion_.load.rows;
    return count && occasion_.may_shorten ? shortened(count) : count;
  }

 private:
  struct Following {
    int rows = 0;
    double gain = 0;  // In tokens.
  };

  // Well below what any further row would have to bring. It saves looking at such guesses.
  double least_probability() const {
    const Load load = occasion_.load.rows ? occasion_.load : Load{1, 0, double(occasion_.decoding)};
    const double latency = prices_.latency(load);
    double each = INFINITY;
    for (int more : {1, 4, 16}) {
      const Load wider{load.rows + more, load.context + more * (load.context / load.rows), 0};
      each = std::min(each, (prices_.latency(wider) - latency) / more);
    }
    return 0.5 * load.tokens / latency * each;
  }

  // The load with the best number of candidates added. next(n) gives the n-th, or null.
  template <class Next>
  Load best_lead(Load load, Next next, const Traffic& traffic) const {
    Load best = load;
    double best_rate = prices_.rate(load, traffic);
    for (int n = 0; const Candidate* candidate = next(n); ++n) {
      if (load.rows - best.rows >= kMostMisses && candidate->worth < 0.5) break;
      load = load.plus(candidate->node->position, candidate->worth, candidate->replayed);
      const double rate = prices_.rate(load, traffic);
      if (rate <= best_rate) continue;
      best = load;
      best_rate = rate;
    }
    return best;
  }

  // The best following window of the candidates from `first` to `end`. If it holds no right row it delays a correction,
  // by all that does not fit in the `slack`. A second is worth `price` tokens.
  // starts_right(candidate) is the probability of a candidate at the top of one of the window's subtrees.
  template <class StartsRight>
  Following best_following(int first, int end, double slack, double price, StartsRight starts_right) {
    Following best;
    Load load{};
    double useful = 0;
    for (int n = first; n < end && candidates_.has(n); ++n) {
      const Candidate& candidate = candidates_[n];
      if (candidate.parent < first) useful = std::min(useful + starts_right(candidate), 1.0);
      load = load.plus(candidate.node->position, candidate.worth, candidate.replayed);
      const double busy = prices_.occupancy(load);
      const double held_up = prices_.held_up(load);
      const double if_useless = std::max(busy - slack, kSlackPrice * busy) + kHeldUpShare * held_up;
      const double delay = useful * (busy + held_up) + (1 - useful) * if_useless;
      if (load.tokens - price * delay > best.gain) best = {load.rows, load.tokens - price * delay};
    }
    return best;
  }

  // Fewer than `count`, if the rest would do better in a window that overlaps this one in the stages.
  int shortened(int count) {
    const double price = prices_.rate(candidates_.with_first(count, occasion_.load));
    const auto worth = [](const Candidate& candidate) { return candidate.worth; };
    int best = count;
    double best_gain = -INFINITY;
    for (int quarters = 4; quarters > 0; --quarters) {
      const int kept = count * quarters / 4;
      const Load load = candidates_.with_first(kept, occasion_.load);
      const double latency = prices_.latency(load);
      const double idle = std::min(occasion_.slack, latency) - prices_.occupancy(load);
      const double behind = idle > 0 ? best_following(kept, 2 * count + 4, idle, price, worth).gain : 0;
      const double gain = load.tokens - price * latency + behind;
      if (gain <= best_gain) continue;
      best = kept;
      best_gain = gain;
    }
    return best;
  }

  // Time is priced at what the likeliest subtree would give each decoding sequence, if it were sent after the reply.
  int choose_following() {
    if (!candidates_.has(0)) return 0;
    const Node& top = *candidates_[0].node;
    std::vector<bool> is_below{true};
    std::vector<Candidate> below;
    for (int n = 1; candidates_.has(n); ++n) {
      const Candidate& own = candidates_[n];
      is_below.push_back(own.parent != kNone && is_below[own.parent]);
      if (is_below[n]) below.push_back({own.node, own.tree, own.node->path_probability / top.path_probability, kNone});
    }
    const auto next = [&](int n) { return n < int(below.size()) ? &below[n] : nullptr; };
    const double price = occasion_.decoding * prices_.rate(best_lead({1, top.position, 1}, next, {}));
    const auto probability = [](const Candidate& candidate) { return candidate.node->path_probability; };
    return best_following(0, occasion_.most_rows, occasion_.slack, price, probability).rows;
  }

  const Prices& prices_;
  const Occasion& occasion_;
  Candidates candidates_;
};

// The end of a chain in flight.
inline Node& tip_of(GuessTree& tree) {
  Node* tip = &tree.root();
  tip->path_probability = 1;
  for (;;) {
    const auto is_sent = [](const Node* child) { return child->is_sent; };
    const auto sent = std::find_if(tip->children.begin(), tip->children.end(), is_sent);
    if (sent == tip->children.end()) return *tip;
    (*sent)->path_probability = tip->path_probability * (*sent)->probability;
    tip = *sent;
  }
}

// For a fixed window: the likeliest token after a node, however unlikely, or null.
inline Node* likeliest_after(GuessTree& tree, Node& node) {
  if (!tree.can_extend(node) || tree.options(node).empty()) return nullptr;
  return tree.take(node, node.options[0]);
}

}  // namespace farstage
