// Where each row's context lives, as `rows.py` describes it, and the kernel that plans a window's attention.
#pragma once

#include "kernel.h"

namespace farstage {

constexpr int kPage = 16;

struct Rows {
  Ptr<const int> live;
  Ptr<const int> positions;
  Ptr<const int> lanes;
  Ptr<const int> paged;
  Ptr<const int> ancestors;
  Ptr<const int> block_tables;
  int bucket;  // The rows, padding included.
  int most_ancestors;
  int lane_pages;
  ARGUMENTS(live, positions, lanes, paged, ancestors, block_tables, bucket, most_ancestors, lane_pages)

  DEVICE int home_slot(int lane, int position) const {
    return load(block_tables + (lane * lane_pages + position / kPage)) * kPage + position % kPage;
  }

  // The slot that holds `position` as this row sees it.
  DEVICE int slot(int row, int position) const {
    const int depth = position - load(paged + row);
    return depth < 0 ? home_slot(load(lanes + row), position) : load(ancestors + (row * most_ancestors + depth));
  }

  DEVICE int own_slot(int row) const { return slot(row, load(positions + row)); }
};

// As `Selection` in rows.py. With no blocks, a row attends to every position up to its own.
struct Selection {
  Ptr<const int> selected_blocks;
  Ptr<const int> selected_lengths;
  int selections;
  int top_k;
  int block;
  ARGUMENTS(selected_blocks, selected_lengths, selections, top_k, block)

  DEVICE int position(int row, int kv_head, int rank) const {
    const int64_t list = int64_t(row) * selections + (selections > 1 ? kv_head : 0);
    return load(selected_blocks + (list * top_k + rank / block)) * block + rank % block;
  }
};

// Queries of one lane that read a KV head together. Query q is row q / group's head q % group of that group.
struct alignas(16) QueryTile {
  int first;
  int size;
  int lane;
  int settled;  // No row of the window writes a position before this one, in any lane: lanes may share pages.
};

// Block r works out row r's cosines and sines. The last block cuts each lane's queries into tiles.
struct PlanAttention : Kernel<64> {
  Rows rows;
  Ptr<const float> frequencies;
  int pairs;
  Ptr<float> cos_sin;
  int group;
  int tile_queries;
  int tile_count;
  Ptr<QueryTile> tiles;
  ARGUMENTS(rows, frequencies, pairs, cos_sin, group, tile_queries, tile_count, tiles)

  dim3 grid() const { return dim3(rows.bucket + 1); }
  int shared_bytes() const { return kReductionBytes + sizeof(int); }

  DEVICE void run() const {
    await_inputs();
    const int row = blockIdx.x;
    if (row == rows.bucket) return cut_tiles();
    for (int pair = thread_index(); pair < pairs; pair += kThreads) {
      const float angle = load(rows.positions + row) * load(frequencies + pair);
      store(cos_sin + (2 * row * pairs + pair), cosf(angle));
      store(cos_sin + ((2 * row + 1) * pairs + pair), sinf(angle));
    }
  }

 private:
  DEVICE void cut_tiles() const {
    const Ptr<int> placed = shared_memory<int>(kReductionBytes);
    if (thread_index() == 0) store(placed, 0);
    const int live = load(rows.live);
    u32 least = 0;  // Inverted.
    for (int row = thread_index(); row < live; row += kThreads) least = max(least, ~u32(load(rows.positions + row)));
    const int settled = ~warp_max(exchange_among_warps(warp_max(least)));
    for (int first = thread_index(); first < live; first += kThreads) {
      const int lane = load(rows.lanes + first);
      if (first > 0 && load(rows.lanes + (first - 1)) == lane) continue;
      int end = first + 1;
      while (end < live && load(rows.lanes + end) == lane) ++end;
      const int queries = (end - first) * group;
      const int count = ceil_div(queries, tile_queries);
      const int place = atomic_add(placed, count);
      for (int tile = 0; tile < count; ++tile) {
        const int done = (count - 1 - tile) * tile_queries;  // The last queries see the most, and so start first.
        store(tiles + (place + tile),
              QueryTile{first * group + done, min(queries - done, tile_queries), lane, settled});
      }
    }
    __syncthreads();
    for (int tile = load(placed) + thread_index(); tile < tile_count; tile += kThreads)
      store(tiles + tile, QueryTile{});
  }
};

}  // namespace farstage
