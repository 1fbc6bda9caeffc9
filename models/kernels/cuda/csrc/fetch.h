// Brings one matrix of every expert from pinned RAM to the card, and from the CPU kernels' layout into ours.
//
// Both layouts keep a plane as panels of outputs, input by input. A *strip* is the same few inputs of a group of
// outputs, so that it is whole in either layout, and the same permutation of bytes converts every strip.
#pragma once

#include <cstddef>

#include "kernel.h"

namespace farstage {

// `streaming.py` writes these. Sizes count pieces of 16 bytes.
struct FetchedPlane {
  static constexpr int kMostStripBytes = 512;

  u32 target;  // Where the plane starts.
  u32 pieces;
  u32 line_strips;   // For each group of outputs.
  u32 strip_pieces;  // A power of two.
  u32 source_run;    // The pieces of a strip that lie together in RAM,
  u32 target_run;    // and on the card.
  u32 sources[kMostStripBytes];  // For each byte of a strip on the card, its place in the strip in RAM.
};

// A few blocks suffice to fill the bus, and leave the card to the layer that is running.
struct FetchExperts : Kernel<128, 4> {
  static constexpr int kCopies = 8;  // By each thread, for each stage.
  static constexpr int kStagePieces = kCopies * kThreads;

  Ptr<const int> live;
  Ptr<const int> streamed;  // For each row. If none is, there is nothing to do.
  Ptr<const u64> addresses;  // Of each plane in RAM.
  Ptr<const u32> planes;
  int plane_count;
  int blocks;
  Ptr<Words> fetched;
  ARGUMENTS(live, streamed, addresses, planes, plane_count, blocks, fetched)

  dim3 grid() const { return dim3(blocks); }
  int shared_bytes() const { return kReductionBytes + 2 * kStagePieces * sizeof(Words); }

  DEVICE void run() const {
    await_inputs();
    float wanted = 0;
    for (int row = thread_index(); row < load(live); row += kThreads) wanted += load(streamed + row) != 0;
    if (!block_sum(wanted)) return;
    UNROLL_BY(1) for (int plane = 0; plane < plane_count; ++plane) fetch(plane);
  }

 private:
  static DEVICE Ptr<Words> stage(int turn) { return shared_memory<Words>(kReductionBytes) + turn % 2 * kStagePieces; }

  DEVICE void fetch(int plane) const {
    const Ptr<const u32> own = planes + plane * (sizeof(FetchedPlane) / sizeof(u32));
    const auto field = [&](size_t offset) { return load(own + offset / sizeof(u32)); };
    const u32 pieces = field(offsetof(FetchedPlane, pieces));
    const u32 line_strips = field(offsetof(FetchedPlane, line_strips));
    const u32 strip_pieces = field(offsetof(FetchedPlane, strip_pieces));
    const u32 source_run = field(offsetof(FetchedPlane, source_run));
    const u32 target_run = field(offsetof(FetchedPlane, target_run));
    const Ptr<const Words> from = host_pointer<const Words>(load(addresses + plane));
    const Ptr<Words> to = fetched + field(offsetof(FetchedPlane, target));

    const u32 in_strip = thread_index() % strip_pieces;
    const auto place = [&](u32 piece, u32 run) {
      const u32 strip = piece / strip_pieces;
      const u32 panel = strip / line_strips * strip_pieces + in_strip / run * run;
      return panel * line_strips + strip % line_strips * run + in_strip % run;
    };
    const auto start = [&](int turn, u32 first) {
      UNROLL_BY(1) for (u32 own = thread_index(); own < kStagePieces && first + own < pieces; own += kThreads)
        copy_async(stage(turn) + own, from + place(first + own, source_run), true);
      commit_copies();
    };
    u32 sources[sizeof(Words)];
    UNROLL for (int byte = 0; byte < sizeof(Words); ++byte)
      sources[byte] = field(offsetof(FetchedPlane, sources) + (in_strip * sizeof(Words) + byte) * sizeof(u32));

    const u32 step = blocks * kStagePieces;
    u32 first = blockIdx.x * kStagePieces;
    start(0, first);
    start(1, first + step);
    UNROLL_BY(1) for (int turn = 0; first < pieces; ++turn, first += step) {
      await_copies<1>();
      __syncthreads();
      UNROLL_BY(1) for (u32 own = thread_index(); own < kStagePieces && first + own < pieces; own += kThreads) {
        const Ptr<const uint8_t> strip = cast<const uint8_t>(stage(turn) + (own - in_strip));
        Words moved = {};
        UNROLL for (int byte = 0; byte < sizeof(Words); ++byte)
          moved.w[byte / 4] |= u32(load(strip + sources[byte])) << byte % 4 * 8;
        store(to + place(first + own, target_run), moved);
      }
      __syncthreads();
      start(turn, first + 2 * step);
    }
  }
};

}  // namespace farstage
