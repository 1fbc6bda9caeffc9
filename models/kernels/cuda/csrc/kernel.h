// A kernel is a struct. Its fields are its arguments, which Python gives by name, and it has
//
//   run()           the code of one thread
//   grid()          its blocks
//   threads()       of each block, at most kThreads
//   shared_bytes()  of each block
//
// Any argument that Python leaves out is zero, or null.
#pragma once

#include "simt.h"

// Lists a struct's arguments. One that is itself a struct with ARGUMENTS brings all of its own.
#define ARGUMENTS(...)                        \
  template <class Visitor>                    \
  void visit_arguments(Visitor& visitor) {    \
    visitor.visit(#__VA_ARGS__, __VA_ARGS__); \
  }

namespace farstage {

// A second struct of some type, whose arguments Python names as `field.argument`.
template <class T>
struct Prefixed : T {};

// `kBlocks` is how many blocks should fit on a multiprocessor, which caps each thread's registers.
template <int kBlockThreads, int kBlocks = 1>
struct Kernel {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = kBlocks;

  int threads() const { return kThreads; }
  int shared_bytes() const { return 0; }
};

DEVICE Floats operator+(Floats a, Floats b) {
  UNROLL for (int i = 0; i < 4; ++i) a.v[i] += b.v[i];
  return a;
}

DEVICE Floats operator*(Floats a, Floats b) {
  UNROLL for (int i = 0; i < 4; ++i) a.v[i] *= b.v[i];
  return a;
}

DEVICE Floats operator*(Floats a, float b) { return a * Floats{{b, b, b, b}}; }

// Sums and maxima. Every thread gets the result, and the order of a sum depends only on the size of the block.

DEVICE float shuffle_xor(float x, int mask) { return as_float(shuffle_xor(as_bits(x), mask)); }

DEVICE u64 shuffle_xor(u64 x, int mask) {
  return u64(shuffle_xor(u32(x >> 32), mask)) << 32 | shuffle_xor(u32(x), mask);
}

DEVICE float warp_sum(float x) {
  UNROLL for (int mask = 1; mask < kWarp; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

DEVICE u64 warp_max(u64 x) {
  const u32 high = warp_max(u32(x >> 32));
  return u64(high) << 32 | warp_max(u32(x >> 32) == high ? u32(x) : 0u);
}

constexpr int kReductionBytes = kWarp * sizeof(u64);  // At the start of shared memory, for the block's reductions.

// Lane w of every warp gets warp w's value, and any further lanes zero.
template <class T>
DEVICE T exchange_among_warps(T own) {
  const Ptr<T> values = shared_memory<T>();
  if (lane_index() == 0) store(values + warp_index(), own);
  __syncthreads();
  const T other = lane_index() < int(blockDim.x) / kWarp ? load(values + lane_index()) : T(0);
  __syncthreads();
  return other;
}

DEVICE float block_sum(float x) { return warp_sum(exchange_among_warps(warp_sum(x))); }

// A float as an unsigned integer that has the same order.
DEVICE u32 to_ordered(float x) { return as_bits(x) >> 31 ? ~as_bits(x) : as_bits(x) | 0x80000000u; }
DEVICE float from_ordered(u32 key) { return as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

// The greatest key has the greatest score and, among equals, the lowest index. No key is zero.
DEVICE u64 ranking_key(float score, int index) { return u64(to_ordered(score)) << 32 | ~u32(index); }
DEVICE float score_of(u64 key) { return from_ordered(u32(key >> 32)); }
DEVICE int index_of(u64 key) { return ~u32(key); }

}  // namespace farstage
