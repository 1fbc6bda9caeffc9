// The pages that a group reads for one share of its context.
//
// First come its lane's own. The slots of its rows' branches follow, copied into private pages in order of position,
// each once. A query gives a weight of zero to whatever it does not see, and that changes no sum. So it has the same
// bits wherever its ancestors are stored, and a tree costs what a chain does.
#pragma once

#include "queries.h"

namespace farstage {

template <class T>
class SharePages {
 public:
  std::vector<Lines<T>> keys, values;
  std::vector<const T*> next_keys;  // Of the next share, to prefetch.

  void find(const Pool<T>& pool, const Rows& rows, const Group& group, int64_t sharing, int64_t share) {
    start_ = share * kShare;
    const int64_t first_row = group.first / sharing, end_row = ceil_div(group.first + group.count, sharing);
    int64_t end = 0;
    seen_by_all_ = {0, INT32_MAX};
    branches_.clear();
    for (int64_t row = first_row; row < end_row; ++row) {
      const int64_t paged = std::min<int64_t>(rows.paged[row], rows.length(row));
      end = std::max(end, paged);
      seen_by_all_ = {std::max(seen_by_all_.first, rows.first(row)), std::min(seen_by_all_.second, paged)};
      for_branch(rows, row, [&](Branch branch) { branches_.push_back(branch); });
    }
    keys.clear(), values.clear(), next_keys.clear();
    for (int64_t position = start_; position < std::min(end, start_ + 2 * kShare); position += kPage) {
      const int64_t page = rows.pages(first_row)[position / kPage];
      if (position < start_ + kShare) add(pool, page, group.head);
      else next_keys.push_back(pool.lines(page, group.head, false).codes);
    }
    own_pages_ = keys.size();
    if (branches_.empty()) return;

    std::sort(branches_.begin(), branches_.end());
    branches_.erase(std::unique(branches_.begin(), branches_.end()), branches_.end());
    copy_branches(pool, group.head);
    vectors_ = group.vectors();
    sees_.assign(round_up(branches_.size(), kPage) * vectors_, Ints{});
    for (int64_t index = 0; index < group.count; ++index)
      for_branch(rows, (group.first + index) / sharing, [&](Branch branch) {
        const int64_t entry = std::lower_bound(branches_.begin(), branches_.end(), branch) - branches_.begin();
        sees_[entry * vectors_ + index / kWidth][index % kWidth] = -1;
      });
  }

  // Gives a score of minus infinity to what the queries of one vector do not see. Scores are `stride` vectors apart.
  void hide(int64_t page, int64_t vector, Ints begins, Ints ends, Vec* scores, int stride) const {
    const int64_t first = start_ + page * kPage;
    if (page < own_pages_ && first >= seen_by_all_.first && first + kPage <= seen_by_all_.second) return;
    for (int slot = 0; slot < kPage; ++slot) {
      const int32_t position = first + slot;
      const Ints sees = page < own_pages_ ? (begins <= position) & (ends > position)
                                          : sees_[((page - own_pages_) * kPage + slot) * vectors_ + vector];
      scores[slot * stride] = where(sees, scores[slot * stride], splat(-INFINITY));
    }
  }

 private:
  using Branch = std::pair<int64_t, int64_t>;  // A position, and its slot.

  template <class Use>
  void for_branch(const Rows& rows, int64_t row, Use use) const {
    const int64_t first = std::max({start_, int64_t(rows.paged[row]), rows.first(row)});
    for (int64_t position = first; position < std::min(rows.length(row), start_ + kShare); ++position)
      use({position, rows.slot(row, position)});
  }

  void add(const Pool<T>& pool, int64_t page, int64_t head) {
    keys.push_back(pool.lines(page, head, false));
    values.push_back(pool.lines(page, head, true));
  }

  void copy_branches(const Pool<T>& pool, int64_t head) {
    const int64_t count = branches_.size(), pages = ceil_div(count, kPage);
    scales_.resize(pages * pool.kinds() * kPage);
    codes_.resize(scales_.size() * pool.size);
    const Pool<T> own{codes_.data(), scales_.data(), 1, pool.size, pool.latent};
    for (int64_t entry = 0; entry < count; ++entry) {
      const int64_t slot = branches_[entry].second;
      for (int kind = 0; kind < pool.kinds(); ++kind)
        pool.lines(slot / kPage, head, kind)
            .copy_line(pool.size, slot % kPage, own.lines(entry / kPage, 0, kind), entry % kPage);
    }
    for (int64_t page = 0; page < pages; ++page) add(own, page, 0);
  }

  int64_t start_, own_pages_, vectors_;
  std::pair<int64_t, int64_t> seen_by_all_;  // A range of positions.
  std::vector<Branch> branches_;
  std::vector<Ints> sees_;  // [branches][vectors]
  std::vector<T> codes_;
  std::vector<float> scales_;
};

}  // namespace farstage
