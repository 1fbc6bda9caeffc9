// Where each row's context lives. `rows.py` describes the fields.
#pragma once

#include <cstdint>

namespace farstage {

constexpr int kPage = 16;

// As `Selection` in rows.py.
struct Selection {
  const int32_t *blocks = nullptr, *lengths = nullptr;
  int64_t heads = 0, top_k = 0, block = 0;
};

struct Rows {
  int64_t count;
  const int32_t *positions, *lanes, *paged, *ancestors, *block_tables;
  int64_t most_ancestors, lane_pages;
  const int32_t* first_visible = nullptr;  // Null if every row attends from position 0.
  Selection selection = {};                // With no blocks, a row attends to every position that it can see.

  int64_t length(int64_t row) const { return positions[row] + 1; }
  int64_t first(int64_t row) const { return first_visible ? first_visible[row] : 0; }
  const int32_t* pages(int64_t row) const { return block_tables + lanes[row] * lane_pages; }

  // How many positions a row attends to, and which has a given rank among them.
  int64_t attended(int64_t row) const { return selection.blocks ? selection.lengths[row] : length(row) - first(row); }
  int64_t ranked(int64_t row, int64_t kv_head, int32_t rank) const {
    if (!selection.blocks) return first(row) + rank;
    const int32_t* own = selection.blocks + (row * selection.heads + (selection.heads > 1) * kv_head) * selection.top_k;
    const int32_t block = selection.block;
    return own[rank / block] * block + rank % block;
  }

  // The slot that holds `position` as this row sees it.
  int64_t slot(int64_t row, int64_t position) const {
    if (position >= paged[row]) return ancestors[row * most_ancestors + position - paged[row]];
    return int64_t(pages(row)[position / kPage]) * kPage + position % kPage;
  }
};

}  // namespace farstage
