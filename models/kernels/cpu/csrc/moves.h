// Copies slots within an array of pages.
#pragma once

#include <cstring>

#include "rows.h"
#include "threads.h"

namespace farstage {

// An array of [layers, pages, runs, kPage, run_bytes]. A slot has a run of bytes in each of its page's runs.
struct Pages {
  char* data;
  int64_t layers, pages, runs, run_bytes;

  char* slot(int64_t layer, int64_t slot) const {
    return data + ((layer * pages + slot / kPage) * runs * kPage + slot % kPage) * run_bytes;
  }
};

template <class Bytes>
void copy_runs(const char* source, char* target, int64_t runs, Bytes bytes) {
  for (int64_t run = 0; run < runs; ++run) std::memmove(target + run * kPage * bytes, source + run * kPage * bytes, bytes);
}

// Each pair is a source and a target. They are copied in order.
inline void move_slots(const Pages& pages, const int32_t* pairs, int64_t count) {
  if (!count) return;
  parallel_rows(pages.layers, count * pages.runs * pages.run_bytes, [&](int64_t layer) {
    for (int64_t move = 0; move < count; ++move) {
      const auto copy = [&](auto bytes) {
        copy_runs(pages.slot(layer, pairs[2 * move]), pages.slot(layer, pairs[2 * move + 1]), pages.runs, bytes);
      };
      if (pages.run_bytes <= 4) with_constant<4>(pages.run_bytes, copy);
      else copy(pages.run_bytes);
    }
  });
}

}  // namespace farstage
