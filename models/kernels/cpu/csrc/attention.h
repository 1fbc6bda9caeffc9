// Paged attention for rows that may branch.
//
// A context is cut into *shares* of fixed positions, which are merged in order. If there are groups enough for every
// thread, one takes all of a group's shares. Otherwise each share is a task. The sums are the same, so a row's bits
// depend on neither its window nor the number of threads.
#pragma once

#include <memory>

#include "share.h"
#include "sparse_share.h"

namespace farstage {

constexpr int kWaveTasks = 16;      // For each thread. Their results are kept until the wave is merged.
constexpr int kMergedFeatures = 64;  // By one task.

template <class T>
void store_rows(const Heads& heads, const Pool<T>& pool, const Rows& rows) {
  // A task has rows that are likely to share a page, since each line is spread over all of it.
  const int64_t runs = ceil_div(rows.count, kPage);
  parallel_rows(runs * pool.heads, 8 * std::min<int64_t>(rows.count, kPage) * pool.size + 1, [&](int64_t task) {
    const int64_t head = task / runs, first = task % runs * kPage;
    std::vector<float> line(round_up(pool.size, kWidth));
    for (int64_t row = first; row < std::min(rows.count, first + kPage); ++row) {
      const int64_t slot = rows.slot(row, rows.positions[row]);
      heads.rotated(row, heads.query_heads + head, line.data());
      pool.keep(line.data(), slot, head, false);
      if (pool.latent) continue;
      std::copy_n(heads.at(row, heads.query_heads + pool.heads + head), pool.size, line.data());
      pool.keep(line.data(), slot, head, true);
    }
  });
}

template <class Share>
std::vector<Group> groups_of(const Heads& heads, const Rows& rows) {
  std::vector<Group> groups;
  const int64_t sharing = heads.sharing();
  for (int64_t head = 0; head < heads.kv_heads; ++head) {
    for (int64_t row = 0, end = 0; row < rows.count; row = end) {
      while (end < rows.count && Share::groups_rows(rows, row, end)) ++end;
      for_spans(ceil_div((end - row) * sharing, kWidth), kGroupQueries / kWidth, [&](int64_t vector, int64_t vectors) {
        const int64_t first = row * sharing + vector * kWidth;
        Group group{head, first, std::min(vectors * kWidth, end * sharing - first), INT32_MAX, 0};
        for (int64_t own = first / sharing; own * sharing < first + group.count; ++own) {
          group.first_share = std::min(group.first_share, Share::first_share(rows, own));
          group.end_share = std::max(group.end_share, Share::end_share(rows, own));
        }
        groups.push_back(group);
      });
    }
  }
  return groups;
}

template <class T, class Share>
class Attention {
 public:
  Attention(const Heads& heads, const Pool<T>& pool, const Rows& rows, float* y)
      : heads_(heads), pool_(pool), rows_(rows), y_(y), groups_(groups_of<Share>(heads, rows)) {}

  void run() const {
    int64_t work = 0, most = 0, shares = 0;
    for (const Group& group : groups_) {
      work += group.work(), most = std::max(most, group.work());
      shares += group.end_share - group.first_share;
    }
    const int64_t threads = Threads::shared().size();
    const bool splits = threads > 1 && 2 * threads * most > work && shares > int64_t(groups_.size());
    if (splits) return run_by_share(kWaveTasks * threads);
    parallel_products(groups_.size(), work * kShare * kWidth * pool_.size, [&](int64_t task) {
      thread_local Queries<A> queries;
      queries.prepare(groups_[task], heads_, rows_, pool_.value_size());
      for (int64_t share = queries.group.first_share; share < queries.group.end_share; ++share)
        own_share().attend(pool_, rows_, heads_.sharing(), queries, share, queries.attended, true);
      queries.write(heads_, pool_.value_size(), y_);
    });
  }

 private:
  using A = WordsFor<T>;

  struct Task {
    Queries<A>* queries;
    int64_t share;
    Attended attended;
    std::vector<Merge> merges;
  };

  static Share& own_share() {
    thread_local const auto share = std::make_unique<Share>();
    return *share;
  }

  void run_by_share(size_t wave_tasks) const {
    thread_local std::vector<Queries<A>> kept_queries;
    thread_local std::vector<Task> kept_tasks;
    kept_queries.resize(std::max(kept_queries.size(), groups_.size()));
    kept_tasks.resize(wave_tasks);
    Queries<A>* const queries = kept_queries.data();
    parallel(groups_.size(), [&](int64_t i) { queries[i].prepare(groups_[i], heads_, rows_, pool_.value_size()); });
    size_t count = 0;
    for (size_t i = 0; i < groups_.size(); ++i) {
      for (int64_t share = groups_[i].first_share; share < groups_[i].end_share; ++share) {
        kept_tasks[count].queries = &queries[i];
        kept_tasks[count].share = share;
        if (++count == wave_tasks) run_wave(kept_tasks.data(), std::exchange(count, 0));
      }
    }
    run_wave(kept_tasks.data(), count);
    parallel(groups_.size(), [&](int64_t i) { queries[i].write(heads_, pool_.value_size(), y_); });
  }

  void run_wave(Task* tasks, int64_t count) const {
    const int64_t features = pool_.value_size();
    parallel(count, [&](int64_t i) {
      Task& task = tasks[i];
      task.attended.resize(task.queries->group.vectors(), features);
      own_share().attend(pool_, rows_, heads_.sharing(), *task.queries, task.share, task.attended, false);
    });
    std::vector<int64_t> starts;  // Of each group's tasks.
    for (int64_t i = 0; i < count; ++i) {
      Task& task = tasks[i];
      Attended& total = task.queries->attended;
      task.merges.clear();
      for (size_t v = 0; v < total.tops.size(); ++v)
        task.merges.emplace_back(total.tops[v], total.totals[v], task.attended.tops[v], task.attended.totals[v]);
      if (i == 0 || task.queries != tasks[i - 1].queries) starts.push_back(i);
    }
    const int64_t runs = ceil_div(features, kMergedFeatures), groups = starts.size();
    starts.push_back(count);
    parallel(groups * runs, [&](int64_t index) {
      const int64_t first = index % runs * kMergedFeatures, end = std::min(features, first + kMergedFeatures);
      for (int64_t i = starts[index / runs]; i < starts[index / runs + 1]; ++i) merge_sums(tasks[i], first, end);
    });
  }

  void merge_sums(const Task& task, int64_t first, int64_t end) const {
    for_spans(task.merges.size(), kTileVectors<A>, [&](int64_t tile, int64_t size) {
      Vec* totals = &task.queries->attended.sums[tile * pool_.value_size()];
      const Vec* own = &task.attended.sums[tile * pool_.value_size()];
      for (int64_t n = 0; n < size; ++n) {
        const Merge merge = task.merges[tile + n];
        for (int64_t d = first; d < end; ++d) merge.add(totals[d * size + n], own[d * size + n]);
      }
    });
  }

  const Heads& heads_;
  const Pool<T>& pool_;
  const Rows& rows_;
  float* y_;
  const std::vector<Group> groups_;
};

// Rotates and stores each row's key and value, then attends.
template <class T>
void attention(const Heads& heads, const Pool<T>& pool, const Rows& rows, float* y) {
  store_rows(heads, pool, rows);
  if (pool.by_slot) Attention<T, SparseShare<T>>(heads, pool, rows, y).run();
  else Attention<T, Share<T>>(heads, pool, rows, y).run();
}

}  // namespace farstage
