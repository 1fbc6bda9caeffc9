// The products for a window of one row, where a launch costs as much as its work. So each block does for itself what
// wider windows leave to small launches: the norm, the choice of experts, and their weighted sum.
#pragma once

#include "part_stream.h"
#include "router.h"

namespace farstage {

struct RowProduct : Kernel<kLineThreads, kStreamingBlocks> {
  Product product;
  Lines lines;
  int prefetched_chunks;
  ARGUMENTS(product, lines, prefetched_chunks)

  dim3 grid() const { return product.grid(product.streamed_slots()); }
  int shared_bytes() const { return after_rings(kProductWarps) + packed_size(product.weights.inputs) * sizeof(u16); }

  DEVICE void run() const {
    const Tile tile = product.find_tile(1);
    if (tile.size <= 0) return leave_idle();
    const int slots = product.streamed_slots();
    const int panel = product.panel_in(warp_index() / product.split, slots);
    const PartStream stream(product.weights, tile.member, panel, warp_index() % product.split, product.split);
    lines.prefetch_gain();
    stream.prefetch(prefetched_chunks);
    await_inputs();

    const Ptr<u16> own = shared_memory<u16>(after_rings(kProductWarps));
    const int line = product.line_of(tile, 0);
    product.prefetch_addends(line, panel);
    if (product.packed)
      copy_packed(own, product.packed + line * packed_size(product.weights.inputs), product.weights.inputs);
    else lines.pack(line, own);
    __syncthreads();
    stream.multiply_line(own);
    __syncthreads();
    product.finish(tile, slots, [&](int, int slot, int column) {
      return PartStream::add_parts(slot * product.split, product.split, 0, column);
    });
  }
};

// The routed experts, and a shared one of the same format and size. That one comes after the picks, as if it were one.
struct RowExperts {
  Prefixed<Weights> routed;
  Prefixed<Weights> shared;
  int split;
  Picker picker;
  Ptr<const int> live;
  ARGUMENTS(routed, shared, split, picker, live)

  HOST_DEVICE int count() const { return picker.top_k + (shared.codes ? 1 : 0); }
  DEVICE const Weights& of(int pick) const { return pick < picker.top_k ? routed : shared; }
};

// A block has one pick, and some panels of its gate and its up projection. The launch before it scores the experts, and
// does not write the row.
struct ExpertsUp : Kernel<kLineThreads, kStreamingBlocks> {
  RowExperts experts;
  Lines lines;
  Ptr<u16> activated;  // [picks, width], packed.
  Prefixed<Gating> gating;
  ARGUMENTS(experts, lines, activated, gating)

  HOST_DEVICE int slots() const { return kProductWarps / experts.split; }
  dim3 grid() const { return dim3(ceil_div(experts.routed.panels(), slots()), experts.count()); }
  int shared_bytes() const { return after_rings(kProductWarps) + packed_size(lines.size) * sizeof(u16); }

  DEVICE void run() const {
    if (!load(experts.live)) return leave_idle();
    const int pick = blockIdx.y;
    const Ptr<u16> own = shared_memory<u16>(after_rings(kProductWarps));
    see_earlier_launches();
    lines.pack(0, own);
    const int member = pick < experts.picker.top_k ? await_expert(pick) : 0;
    if (member < 0) return;

    const int split = experts.split;
    const auto panel_in = [&](int slot) {
      return gate_or_up_panel(blockIdx.x * slots() + slot, experts.routed.panels());
    };
    const PartStream stream(experts.of(pick), member, panel_in(warp_index() / split), warp_index() % split, split);
    await_inputs();
    __syncthreads();
    stream.multiply_line(own);
    __syncthreads();

    const int slot = thread_index() / 4 * 2;
    const int column = thread_index() % 4 * 4;
    if (slot >= slots() || panel_in(slot) < 0) return;
    const Floats gate = PartStream::add_parts(slot * split, split, 0, column);
    const Floats up = PartStream::add_parts((slot + 1) * split, split, 0, column);
    const Ptr<u16> line = activated + pick * packed_size(experts.routed.outputs / 2);
    store_packed(line, panel_in(slot) * kPanel + column, gating.swiglu(gate, up));
  }

 private:
  // The whole block takes part.
  DEVICE int await_expert(int pick) const {
    const Ptr<int> found = shared_memory<int>();
    await_inputs();
    if (warp_index() == 0) {
      const int expert = experts.picker.rank(0, pick + 1);
      if (lane_index() == pick) store(found, experts.picker.held(expert));
    }
    __syncthreads();
    return load(found);
  }
};

// A block has one panel of every pick's down projection, and so can mix them as `MixExperts` would.
struct ExpertsDown : Kernel<384, 2> {
  RowExperts experts;
  Ptr<const u16> activated;
  Ptr<const float> shared_outputs;  // Of a shared expert that is unlike the others.
  Ptr<const float> residual;
  Ptr<float> y;
  int prefetched_chunks;
  ARGUMENTS(experts, activated, shared_outputs, residual, y, prefetched_chunks)

  HOST_DEVICE int warps() const { return experts.count() * experts.split; }
  HOST_DEVICE int line_size() const { return packed_size(experts.routed.inputs); }
  dim3 grid() const { return dim3(experts.routed.panels()); }
  int threads() const { return warps() * kWarp; }
  int shared_bytes() const { return after_rings(warps()) + experts.count() * line_size() * sizeof(u16); }

  DEVICE void run() const {
    if (!load(experts.live)) return leave_idle();
    const int top_k = experts.picker.top_k;
    const Ptr<Pick> picks = shared_memory<Pick>();
    see_earlier_launches();
    if (warp_index() == 0) store(picks + lane_index(), experts.picker.pick(0));
    __syncthreads();

    const int split = experts.split;
    const int pick = warp_index() / split;
    const int member = pick < top_k ? load(picks + pick).expert : 0;
    const PartStream stream(experts.of(pick), max(member, 0), member < 0 ? -1 : blockIdx.x, warp_index() % split,
                            split);
    stream.prefetch(prefetched_chunks);
    await_inputs();

    const int output = blockIdx.x * kPanel + 4 * thread_index();
    const bool mixes = thread_index() < kPanel / 4 && output < experts.routed.outputs;
    if (mixes && residual) prefetch_to_l1(residual + output);
    const Ptr<u16> own = shared_memory<u16>(after_rings(warps())) + pick * line_size();
    copy_packed(own, activated + pick * line_size(), experts.routed.inputs, thread_index() % (split * kWarp),
                split * kWarp);
    __syncthreads();
    stream.multiply_line(own);
    __syncthreads();
    if (!mixes) return;

    const auto outputs_of = [&](int index) {
      return PartStream::add_parts(index * split, split, 0, 4 * thread_index());
    };
    Floats total = {};
    UNROLL_BY(4) for (int index = 0; index < top_k; ++index) total = load(picks + index).add(total, outputs_of(index));
    if (experts.shared.codes) total = total + outputs_of(top_k);
    if (shared_outputs) total = total + load_as<Floats>(shared_outputs + output);
    store_as(y + output, residual ? total + load_as<Floats>(residual + output) : total);
  }
};

}  // namespace farstage
