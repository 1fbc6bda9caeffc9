// One row on its way from a card to the CPU's experts and back. A *mailbox* is an array of these in pinned memory.
//
// The card fills a letter and sets `posted`. The CPU clears that, replaces the row by the experts' weighted sum, and sets
// `answered`, which the card clears.
#pragma once

#include <cstdint>

namespace farstage {

struct alignas(128) Letter {
  static constexpr int kMostPicks = 32;

  uint32_t posted;
  int32_t ticket;  // Which layer's experts.
  int32_t count;   // The letters that are posted together, from the first of the mailbox on.
  alignas(128) uint32_t answered;
  alignas(128) int32_t chosen[kMostPicks];
  float weights[kMostPicks];
  // The row follows, in float32, padded to 128 bytes.
};

}  // namespace farstage
