// Where each row's context lives. `rows.py` describes the fields.
#pragma once

#include <cstdint>

namespace farstage {

constexpr int kPage = 16;

struct Rows {
  int64_t count;
  const int32_t *positions, *lanes, *paged, *ancestors, *block_tables;
  int64_t most_ancestors, lane_pages;
  const int32_t* first_visible = nullptr;  // Null if every row attends from position 0.

  int64_t length(int64_t row) const { return positions[row] + 1; }
  int64_t first(int64_t row) const { return first_visible ? first_visible[row] : 0; }
  const int32_t* pages(int64_t row) const { return block_tables + lanes[row] * lane_pages; }

  // The slot that holds `position` as this row sees it.
  int64_t slot(int64_t row, int64_t position) const {
    if (position >= paged[row]) return ancestors[row * most_ancestors + position - paged[row]];
    return int64_t(pages(row)[position / kPage]) * kPage + position % kPage;
  }
};

}  // namespace farstage
