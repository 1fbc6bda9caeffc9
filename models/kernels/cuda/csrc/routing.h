// A mixture of experts around its products: writing down each row's picks, gathering them, and mixing their outputs.
#pragma once

#include "router.h"
#include "tile.h"

namespace farstage {

struct Picks {
  Picker picker;
  Ptr<const int> live;
  Ptr<const int> streamed;  // If not null, a row for which this is zero picks nothing: the host has its experts.
  Ptr<int> chosen;          // [rows, top_k]
  Ptr<float> weights;
  ARGUMENTS(picker, live, streamed, chosen, weights)

  // One warp.
  DEVICE void write(int row) const {
    const Pick pick = picker.pick(row);
    if (lane_index() >= picker.top_k) return;
    store(chosen + (row * picker.top_k + lane_index()), streamed && !load(streamed + row) ? -1 : pick.expert);
    store(weights + (row * picker.top_k + lane_index()), pick.weight);
  }
};

// A warp for each row.
struct PickExperts : Kernel<128> {
  Picks picks;
  int rows;
  ARGUMENTS(picks, rows)

  dim3 grid() const { return dim3(ceil_div(rows, kThreads / kWarp)); }

  DEVICE void run() const {
    const int row = blockIdx.x * (kThreads / kWarp) + warp_index();
    const bool is_live = row < load(picks.live);
    await_inputs();
    if (is_live) picks.write(row);
  }
};

// Gathers the picks of each expert into tiles, so that its weights are read once. It is one block. The atomics decide
// only where in a tile a pick sits, which changes no result.
struct GroupPicks : Kernel<1024> {
  Picks picks;
  int picking_warps;  // If not zero, it first writes the picks, with a warp for each row.
  int tile_lines;
  int tile_count;
  Ptr<Tile> tiles;
  Ptr<int> order;
  ARGUMENTS(picks, picking_warps, tile_lines, tile_count, tiles, order)

  dim3 grid() const { return dim3(1); }
  int threads() const { return std::min(kThreads, round_up(std::max(tile_count, picking_warps * kWarp), kWarp)); }
  int shared_bytes() const { return (picks.picker.held_experts + 2) * sizeof(int); }

  DEVICE void run() const {
    const int experts = picks.picker.held_experts;
    const Ptr<int> counts = shared_memory<int>();  // Later, where each expert's next pick goes in `order`.
    const Ptr<int> picks_placed = counts + experts;
    const Ptr<int> tiles_placed = picks_placed + 1;
    for (int i = thread_index(); i < experts + 2; i += blockDim.x) store(counts + i, 0);
    const int live = load(picks.live);
    const int all_picks = live * picks.picker.top_k;
    await_inputs();
    if (warp_index() < min(picking_warps, live)) picks.write(warp_index());
    __syncthreads();
    for (int pick = thread_index(); pick < all_picks; pick += blockDim.x)
      if (const int expert = load(picks.chosen + pick); expert >= 0) atomic_add(counts + expert, 1);
    __syncthreads();

    for (int expert = thread_index(); expert < experts; expert += blockDim.x) {
      const int count = load(counts + expert);
      const int first = atomic_add(picks_placed, count);
      int tile = atomic_add(tiles_placed, ceil_div(count, tile_lines));
      for (int done = 0; done < count; done += tile_lines)
        store(tiles + tile++, Tile{expert, min(count - done, tile_lines), first + done, 0});
      store(counts + expert, first);
    }
    __syncthreads();

    for (int tile = load(tiles_placed) + thread_index(); tile < tile_count; tile += blockDim.x)
      store(tiles + tile, Tile{});
    for (int pick = thread_index(); pick < all_picks; pick += blockDim.x)
      if (const int expert = load(picks.chosen + pick); expert >= 0)
        store(order + atomic_add(counts + expert, 1), pick);
  }
};

// y = residual + (the picks' outputs, weighted and added in order, + the shared expert's). A thread has four features.
struct MixExperts : Kernel<64> {
  Ptr<const int> live;
  Ptr<const int> streamed;  // If not null, it leaves out the rows for which this is zero.
  int rows;
  int hidden;
  int top_k;
  Ptr<const int> chosen;
  Ptr<const float> weights;
  Ptr<const float> outputs;
  Ptr<const float> shared;
  Ptr<const float> residual;
  Ptr<float> y;
  ARGUMENTS(live, streamed, rows, hidden, top_k, chosen, weights, outputs, shared, residual, y)

  dim3 grid() const { return dim3(ceil_div(hidden, 4 * kThreads), rows); }

  DEVICE void run() const {
    const int64_t row = blockIdx.y;
    const int feature = 4 * (blockIdx.x * kThreads + thread_index());
    if (row >= load(live) || feature >= hidden || (streamed && !load(streamed + row))) return leave_idle();
    await_inputs();
    const int64_t place = row * hidden + feature;
    if (shared) prefetch_to_l1(shared + place);
    if (residual) prefetch_to_l1(residual + place);
    Floats total = {};
    UNROLL_BY(4) for (int64_t pick = row * top_k; pick < (row + 1) * top_k; ++pick) {
      const Pick own{load(chosen + pick), load(weights + pick)};
      total = own.add(total, load_as<Floats>(outputs + (pick * hidden + feature)));
    }
    if (shared) total = total + load_as<Floats>(shared + place);
    store_as(y + place, residual ? total + load_as<Floats>(residual + place) : total);
  }
};

}  // namespace farstage
