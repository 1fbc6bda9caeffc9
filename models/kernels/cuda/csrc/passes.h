// The order in which a block of the attention kernel goes through a tile's context.
//
// Rows of a tree see different slots at the same position. So a span is read once from the lane's pages, for the rows
// that have no ancestor outside them there, and once more for each other row. Either way a row's scores stand in
// position order, and its sums do not depend on where its ancestors were stored.
//
// With a selection a tile has one row. Ranks then stand for positions, and all of them count as paged.
#pragma once

#include "softmax.h"

namespace farstage {

constexpr int kMostTileQueries = 128;
constexpr int kFromPages = -1;

struct Pass {
  int span;   // Negative after the last pass.
  int owner;  // The one row of the tile that it is for, or kFromPages.
};

class Passes {
 public:
  static constexpr int kSharedBytes = kMostTileQueries * sizeof(int) * 2;

  // The whole block takes part. With `one_share` it goes through share blockIdx.z alone, and otherwise through all.
  DEVICE Passes(const Rows& rows, const Selection& selection, int lane, int first_row, int row_count, int shares,
                bool one_share)
      : rows_(rows), selection_(selection), first_row_(first_row), row_count_(row_count), shares_(shares),
        one_share_(one_share), lane_(lane) {
    if (thread_index() < row_count) {
      const int row = first_row + thread_index();
      const int length = selection.block ? load(selection.selected_lengths + row) : 0;
      store(extents() + thread_index(),
            length ? Extent{length - 1, length} : Extent{load(rows.positions + row), load(rows.paged + row)});
    }
    __syncthreads();
    UNROLL_BY(1) for (int row = 0; row < row_count; ++row) {
      const Extent own = extent(row);
      last_span_ = max(last_span_, own.position / kSpan);
      paged_end_ = max(paged_end_, own.paged);
      if (own.paged <= own.position) first_branch_ = min(first_branch_, own.paged);
    }
  }

  DEVICE Pass first() const { return {int(blockIdx.z) <= last_span_ ? int(blockIdx.z) : -1, kFromPages}; }

  DEVICE Pass after(Pass pass) const {
    if (pass.span < 0) return pass;
    if ((pass.span + 1) * kSpan > first_branch_)
      UNROLL_BY(1) for (int row = pass.owner + 1; row < row_count_; ++row)
        if (branches_in(extent(row), pass.span)) return {pass.span, row};
    if (pass.span + shares_ <= last_span_) return {pass.span + shares_, kFromPages};
    const int share = pass.span % shares_ + 1;
    return {one_share_ || share == shares_ || share > last_span_ ? -1 : share, kFromPages};
  }

  DEVICE bool ends_share(Pass pass, Pass next) const {
    return next.span != pass.span && next.span != pass.span + shares_;
  }

  // The slot of one of the span's positions, or -1 if no row of this pass sees it.
  DEVICE int slot(Pass pass, int offset) const {
    if (pass.span < 0) return -1;
    const int position = pass.span * kSpan + offset;
    if (selection_.block)
      return position < paged_end_ ? rows_.slot(first_row_, selection_.position(first_row_, blockIdx.y, position)) : -1;
    if (pass.owner == kFromPages) return position < paged_end_ ? rows_.home_slot(lane_, position) : -1;
    return position <= extent(pass.owner).position ? rows_.slot(first_row_ + pass.owner, position) : -1;
  }

  // The last position that a row of the tile sees in this pass, or -1 if the pass is not for it.
  DEVICE int last_visible(Pass pass, int row) const {
    const Extent own = extent(row);
    return pass.owner == (branches_in(own, pass.span) ? row : kFromPages) ? own.position : -1;
  }

  DEVICE int position(int row) const { return extent(row).position; }

 private:
  struct alignas(8) Extent {
    int position;
    int paged;
  };

  static DEVICE Ptr<Extent> extents() { return shared_memory<Extent>(); }
  static DEVICE Extent extent(int row) { return load(extents() + row); }

  static DEVICE bool branches_in(Extent row, int span) {
    return row.paged <= row.position && row.paged / kSpan <= span && span <= row.position / kSpan;
  }

  const Rows& rows_;
  const Selection& selection_;
  int first_row_;
  int row_count_;
  int shares_;
  bool one_share_;
  int lane_;
  int last_span_ = 0;
  int paged_end_ = 0;
  int first_branch_ = 1 << 30;
};

}  // namespace farstage
