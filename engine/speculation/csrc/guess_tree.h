// One sequence's guesses: a tree that grows, likeliest path first, from its last committed token.
//
// Nothing here can change a reply's text. The scheduler keeps its own tree, of the guesses that have slots.
#pragma once

#include <deque>

#include "votes.h"

namespace farstage {

constexpr double kHopeless = 0.015;  // No pipeline makes a draft below this path probability pay.
constexpr int kNodeBudget = 8192;    // Twice what the knobs allow in flight.
constexpr int kRootId = 0;           // Outside this library, whichever node is the root has this id.

// What a grammar says of the token after a path: a token that it forces, or one of these.
constexpr int kMasked = -1;  // It has set `mask`, which is null if every token is allowed.
constexpr int kDeadEnd = -2;
using Constrain = int (*)(int root_position, const int* path, int length, const uint8_t** mask);

struct TreeSettings {
  int window;  // The most drafts in a window.
  int ngram_size;
  int ngram_min_match;
  int recycles;
  int model_source;
};

struct Node {
  int id;
  int token;
  int position;
  Node* parent;
  std::vector<Node*> children;
  Match matches[kIndexes];
  bool has_distribution;
  DraftDistribution distribution;  // A model's, of the token after it.
  std::vector<Option> options;
  int weighed_at;  // The root's position when `options` were worked out, or kNone.

  Source source;
  double probability;       // Of being right if its parent is.
  double path_probability;  // Of being right.
  bool is_sent;
  double due;     // If sent: when its window's reply is expected.
  double worth;   // Selection's scratch,
  int candidate;  // as is this.
};

// A match and a model that named different tokens.
struct Conflict {
  int match_length;  // Rounded down to a power of two.
  int winner;        // A source, or kNone.
};

class GuessTree {
 public:
  static constexpr double kAcceptanceMemory = 0.95;

  const TreeSettings settings;
  const int end;                 // No node is at or past this position.
  double acceptance_rate = 0.6;  // How often the model's first guess has lately been right.

  GuessTree(TenantMemory& memory, TreeSettings settings, Constrain constrain, int token, int position, int end)
      : settings(settings), end(end), memory_(memory), calibration_(memory.calibration), constrain_(constrain) {
    root_ = &new_node(token, position, nullptr);
  }

  Node& root() { return *root_; }
  Node& node(int id) { return id == kRootId ? *root_ : nodes_[id - 1]; }
  int id_of(const Node& node) const { return &node == root_ ? kRootId : node.id; }
  bool can_extend(const Node& node) const { return node.position + 1 < end; }

  // The n-th likeliest node, the root first, or null if that is below `least`. The tree grows only as far as this asks.
  Node* ranked(int n, double least) {
    if (ranked_.empty()) {
      root_->path_probability = 1;
      rank(*root_);
    }
    while (n >= int(ranked_.size()) && !frontier_.empty() && frontier_.front().path_probability >= least) {
      std::pop_heap(frontier_.begin(), frontier_.end());
      const Opening best = frontier_.back();
      frontier_.pop_back();
      if (Node* next = take(*best.parent, best.parent->options[best.option])) rank(*next);
    }
    return n < int(ranked_.size()) && (n == 0 || ranked_[n]->path_probability >= least) ? ranked_[n] : nullptr;
  }

  // Likeliest first. Deep in flight, weighing again after every token would cost more than it could change.
  const std::vector<Option>& options(Node& node) {
    const bool is_current = node.weighed_at == root_->position;
    if (node.weighed_at == kNone || (!is_current && (!node.is_sent || &node == root_))) weigh(node);
    return node.options;
  }

  // The child for an option, or null if the budget is spent.
  Node* take(Node& parent, const Option& option) {
    Node* own = find_child(parent, option.token);
    if (!own && int(nodes_.size() - free_.size()) >= kNodeBudget) return nullptr;
    if (!own) own = &new_child(parent, option.token);
    own->probability = option.probability;
    own->path_probability = parent.path_probability * option.probability;
    own->source = option.source;
    return own;
  }

  Node& child(Node& parent, int token) {
    Node* found = find_child(parent, token);
    return found ? *found : new_child(parent, token);
  }

  void hear(Node& node, const DraftDistribution& distribution) {
    node.has_distribution = true;
    node.distribution = distribution;
    node.weighed_at = kNone;
    restart_ranking();
  }

  // From now on this index votes. `tail` is the end of the committed text.
  void attach(Source source, SuffixIndex& index, const int* tail, int length) {
    indexes_[source] = &index;
    Match match;
    for (int i = 0; i < length; ++i) match = index.advance(match, tail[i]);
    root_->matches[source] = match;
    for_subtree(*root_, [&](Node& node) {
      if (node.parent) node.matches[source] = index.advance(node.parent->matches[source], node.token);
      node.weighed_at = kNone;
    });
    restart_ranking();
  }

  // Learns from the token that followed the root, sent or not, and makes it the root.
  void commit(int token, std::vector<Conflict>& conflicts) {
    Node& old = *root_;
    calibration_.learn(options(old), token);
    if (old.has_distribution && !old.distribution.chained) judge_model(token, conflicts);
    Node& winner = child(old, token);
    if (indexes_[kNgram]) indexes_[kNgram]->add(token);
    match_after(old, winner);  // The index has grown since the winner was guessed.
    for (Node* loser : old.children)
      if (loser != &winner) release(*loser);
    free_.push_back(&old);
    winner.parent = nullptr;
    root_ = &winner;
    restart_ranking();
  }

  void remember() { memory_.calibration = calibration_; }

 private:
  // An option of a ranked node that has not been ranked itself.
  struct Opening {
    double path_probability;
    int order;  // Among equals, the first comes first.
    Node* parent;
    int option;

    bool operator<(const Opening& other) const {
      if (path_probability == other.path_probability) return order > other.order;
      return path_probability < other.path_probability;
    }
  };

  void rank(Node& node) {
    ranked_.push_back(&node);
    if (!can_extend(node)) return;
    const std::vector<Option>& own = options(node);
    for (int option = 0; option < int(own.size()); ++option) {
      const double path_probability = node.path_probability * own[option].probability;
      if (path_probability < kHopeless) break;
      frontier_.push_back({path_probability, openings_++, &node, option});
      std::push_heap(frontier_.begin(), frontier_.end());
    }
  }

  // The ranking lasts from window to window, until a reply changes the probabilities. Nodes and options outlast it.
  void restart_ranking() {
    ranked_.clear();
    frontier_.clear();
    openings_ = 0;
  }

  void weigh(Node& node) {
    node.weighed_at = root_->position;
    node.options.clear();
    const uint8_t* mask = nullptr;
    const int verdict = constrain_ ? ask_grammar(node, &mask) : kMasked;
    if (verdict >= 0) node.options.push_back({verdict, 1, kGrammar, {verdict, 1, kGrammar, 0}, 0});
    if (verdict != kMasked) return;

    Votes votes;
    if (node.has_distribution) vote_by_model(node.distribution, Source(settings.model_source), votes);
    const auto usable = [&](int length) { return std::min(length, settings.ngram_size) >= settings.ngram_min_match; };
    for (int source = 0; source < kIndexes; ++source)
      if (indexes_[source]) vote_by_match(*indexes_[source], node.matches[source], Source(source), usable, votes);
    if (settings.recycles && !node.has_distribution) vote_by_recycling(memory_, node.token, votes);
    const auto is_forbidden = [&](const Vote& vote) { return mask && !(mask[vote.token / 8] >> vote.token % 8 & 1); };
    votes.size = std::remove_if(votes.begin(), votes.end(), is_forbidden) - votes.begin();
    calibration_.weigh(votes, node.options);
  }

  int ask_grammar(const Node& node, const uint8_t** mask) {
    std::vector<int> path(node.position - root_->position);
    for (const Node* step = &node; step->parent; step = step->parent)
      path[step->position - root_->position - 1] = step->token;
    return constrain_(root_->position, path.data(), path.size(), mask);
  }

  void judge_model(int token, std::vector<Conflict>& conflicts) {
    const int guessed = root_->distribution.tokens[0];
    acceptance_rate = kAcceptanceMemory * acceptance_rate + (guessed == token ? 1 - kAcceptanceMemory : 0);
    if (!indexes_[kNgram]) return;
    const SuffixIndex::Followers followers = indexes_[kNgram]->followers(root_->matches[kNgram]);
    const Follower& matched = followers.items[0];
    if (!followers.size || matched.token == guessed) return;
    const int winner = token == matched.token ? kNgram : token == guessed ? settings.model_source : kNone;
    conflicts.push_back({1 << (bit_length(matched.length) - 1), winner});
  }

  static Node* find_child(Node& parent, int token) {
    for (Node* each : parent.children)
      if (each->token == token) return each;
    return nullptr;
  }

  Node& new_child(Node& parent, int token) {
    Node& own = new_node(token, parent.position + 1, &parent);
    match_after(parent, own);
    parent.children.push_back(&own);
    return own;
  }

  void match_after(const Node& parent, Node& own) {
    for (int source = 0; source < kIndexes; ++source)
      own.matches[source] = indexes_[source] ? indexes_[source]->advance(parent.matches[source], own.token) : Match{};
  }

  Node& new_node(int token, int position, Node* parent) {
    if (free_.empty()) {
      free_.push_back(&nodes_.emplace_back());
      nodes_.back().id = nodes_.size();
    }
    Node& own = *free_.back();
    free_.pop_back();
    own.token = token;
    own.position = position;
    own.parent = parent;
    own.children.clear();
    own.has_distribution = false;
    own.weighed_at = kNone;
    own.source = kNgram;
    own.probability = 1;
    own.is_sent = false;
    return own;
  }

  void release(Node& top) {
    for_subtree(top, [&](Node& node) { free_.push_back(&node); });
  }

  // Parents first.
  template <class Use>
  void for_subtree(Node& top, Use use) {
    for (stack_.assign(1, &top); !stack_.empty();) {
      Node& node = *stack_.back();
      stack_.pop_back();
      stack_.insert(stack_.end(), node.children.begin(), node.children.end());
      use(node);
    }
  }

  TenantMemory& memory_;
  Calibration calibration_;
  Constrain constrain_;
  SuffixIndex* indexes_[kIndexes] = {};
  std::deque<Node> nodes_;  // By id. They never move.
  std::vector<Node*> free_;
  std::vector<Node*> stack_;
  Node* root_;
  std::vector<Node*> ranked_;
  std::vector<Opening> frontier_;  // A heap.
  int openings_ = 0;
};

}  // namespace farstage
