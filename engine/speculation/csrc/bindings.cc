// The C functions that `library.py` declares.
#include <cstring>

#include "selection.h"

using namespace farstage;

namespace {

// Writes a load, and then lists of guesses, each after its length. `Output.read_guesses` reads them.
class GuessWriter {
 public:
  GuessWriter(int* out, const Load& load = {}) : out_(out), next_(out + sizeof(Load) / sizeof(int)) { set_load(load); }

  void set_load(const Load& load) { std::memcpy(out_, &load, sizeof load); }

  void start_list() {
    length_ = next_++;
    *length_ = 0;
  }

  void add(GuessTree& tree, const Node& node) {
    for (int word : {node.id, tree.id_of(*node.parent), node.token, int(node.source)}) *next_++ = word;
    ++*length_;
  }

 private:
  int* out_;
  int* next_;
  int* length_ = nullptr;
};

// As an `Answer` has them: every first choice, and then each one's alternatives.
DraftDistribution nth_distribution(const int* tokens, const float* confidences, int count, int n) {
  DraftDistribution own{{tokens[n]}, {confidences[n]}, false};
  for (int rank = 1; rank < kRanks; ++rank) {
    const int place = count + n * (kRanks - 1) + rank - 1;
    own.tokens[rank] = tokens[place];
    own.confidences[rank] = confidences[place];
  }
  return own;
}

double best_probability(GuessTree& tree, Node& node) {
  return tree.options(node).empty() ? 0 : node.options[0].probability;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

SuffixIndex* index_new(int longest) { return new SuffixIndex(longest); }
SuffixIndex* index_copy(SuffixIndex* index) { return new SuffixIndex(*index); }
void index_free(SuffixIndex* index) { delete index; }
int index_size(SuffixIndex* index) { return index->size(); }

void index_extend(SuffixIndex* index, const int* tokens, int count) {
  for (int i = 0; i < count; ++i) index->add(tokens[i]);
}

// Writes a token and a match's length for each follower of the context.
int index_next_tokens(SuffixIndex* index, const int* context, int length, int* out) {
  Match match;
  for (int i = 0; i < length; ++i) match = index->advance(match, context[i]);
  const SuffixIndex::Followers followers = index->followers(match);
  for (const Follower& follower : followers) {
    *out++ = follower.token;
    *out++ = follower.length;
  }
  return followers.size;
}

TenantMemory* memory_new() { return new TenantMemory; }
void memory_free(TenantMemory* memory) { delete memory; }
int memory_size(TenantMemory* memory) { return memory->successors.size(); }

void memory_recycle(TenantMemory* memory, const int* rows, const int* tokens, const float* confidences, int count) {
  for (int n = 0; n < count; ++n)  // After non-finite logits, nothing has any confidence.
    if (confidences[n] > 0) memory->successors[rows[n]] = nth_distribution(tokens, confidences, count, n);
}

GuessTree* tree_new(TenantMemory* memory, TreeSettings* settings, Constrain constrain, int token, int position,
                    int end) {
  return new GuessTree(*memory, *settings, constrain, token, position, end);
}

void tree_free(GuessTree* tree) { delete tree; }
void tree_remember(GuessTree* tree) { tree->remember(); }
double tree_acceptance_rate(GuessTree* tree) { return tree->acceptance_rate; }

void tree_attach(GuessTree* tree, int source, SuffixIndex* index, const int* tail, int length) {
  tree->attach(Source(source), *index, tail, length);
}

// Returns how many conflicts it has written. There is at most one for each token.
int tree_commit(GuessTree* tree, const int* tokens, int count, Conflict* out) {
  std::vector<Conflict> conflicts;
  for (int i = 0; i < count; ++i) tree->commit(tokens[i], conflicts);
  std::copy(conflicts.begin(), conflicts.end(), out);
  return conflicts.size();
}

void tree_mark_sent(GuessTree* tree, const int* ids, int count, double due) {
  for (int i = 0; i < count; ++i) {
    tree->node(ids[i]).is_sent = true;
    tree->node(ids[i]).due = due;
  }
}

void tree_add_nodes(GuessTree* tree, const int* ids, const int* tokens, const float* confidences, int count) {
  for (int n = 0; n < count; ++n) tree->hear(tree->node(ids[n]), nth_distribution(tokens, confidences, count, n));
}

// The first is of the token after the root. Each other is of the token after one of an earlier one's choices.
void tree_add_tree(GuessTree* tree, const int* origins, const int* tokens, const float* confidences, int count) {
  std::vector<Node*> nodes{&tree->root()};
  for (int n = 0; n < count; ++n) {
    if (n > 0) {
      Node& parent = *nodes[origins[n] / kRanks];
      nodes.push_back(&tree->child(parent, parent.distribution.tokens[origins[n] % kRanks]));
    }
    DraftDistribution distribution = nth_distribution(tokens, confidences, count, n);
    distribution.chained = n > 0;
    tree->hear(*nodes[n], distribution);
  }
}

// Writes the places in `ids` of the nodes that have no child among them, and after which something else is likelier to
// be right than the head. Returns how many.
int tree_settled(GuessTree* tree, const int* ids, int count, int* out) {
  for (int i = 0; i < count; ++i) tree->node(ids[i]).candidate = i;
  for (int i = 0; i < count; ++i) tree->node(ids[i]).parent->candidate = kNone;
  int found = 0;
  for (int i = 0; i < count; ++i) {
    Node& node = tree->node(ids[i]);
    if (node.candidate == kNone || best_probability(*tree, node) <= std::max(tree->acceptance_rate, 0.5)) continue;
    if (node.options[0].source != kHead) out[found++] = i;
  }
  return found;
}

// Returns how many guesses there are in all.
int select_guesses(GuessTree** trees, int count, const Prices* prices, const Occasion* occasion, int* out) {
  Selection selection(trees, count, *prices, *occasion);
  const int chosen = selection.choose();
  const Candidates& candidates = selection.candidates();
  GuessWriter writer(out, candidates.with_first(chosen, occasion->load));
  for (int tree = 0; tree < count; ++tree) {
    writer.start_list();
    for (int n = 0; n < chosen; ++n)
      if (candidates[n].tree == tree) writer.add(*trees[tree], *candidates[n].node);
  }
  return chosen;
}

// The likeliest chain past what is in flight.
void tree_chain(GuessTree* tree, int most, const Load* before, int* out) {
  GuessWriter writer(out);
  writer.start_list();
  Load load = *before;
  Node* node = &tip_of(*tree);
  for (int n = 0; n < most && (node = likeliest_after(*tree, *node)); ++n) {
    writer.add(*tree, *node);
    load = load.plus(node->position, node->path_probability);
  }
  writer.set_load(load);
}

void tree_path(GuessTree* tree, int id, int* out) {
  std::vector<Node*> upward;
  for (Node* node = &tree->node(id); node->parent; node = node->parent) upward.push_back(node);
  GuessWriter writer(out);
  writer.start_list();
  for (auto node = upward.rbegin(); node != upward.rend(); ++node) writer.add(*tree, **node);
}

// Among the `horizon` likeliest nodes, those at which the draft model would gain more than `row_price` tokens.
int tree_questions(GuessTree* tree, int horizon, double row_price, int* ids, double* gains) {
  int count = 0;
  for (int n = 0; Node* node = n < horizon ? tree->ranked(n, row_price) : nullptr; ++n) {
    if (node->has_distribution || !tree->can_extend(*node)) continue;
    const double unguessed = 1 - best_probability(*tree, *node);
    const double gain = node->path_probability * tree->acceptance_rate * unguessed - row_price;
    if (gain <= 0) continue;
    ids[count] = tree->id_of(*node);
    gains[count++] = gain;
  }
  return count;
}

// For a fixed window: the first node of its chain that neither the draft model nor a good match has guessed after.
int tree_chain_question(GuessTree* tree) {
  Node* node = &tip_of(*tree);
  for (int n = 0; node && n < tree->settings.window && tree->can_extend(*node); ++n) {
    if (!node->has_distribution && best_probability(*tree, *node) <= tree->acceptance_rate) return tree->id_of(*node);
    node = likeliest_after(*tree, *node);
  }
  return kNone;
}

int tree_root_is_open(GuessTree* tree) {
  return !tree->root().has_distribution && best_probability(*tree, tree->root()) <= 0.5;
}

}  // extern "C"
#pragma GCC visibility pop
