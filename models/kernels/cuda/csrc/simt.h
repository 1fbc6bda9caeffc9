// All that the kernels ask of a GPU. nvcc gets the instructions, and any other compiler an emulator of them.
//
// Kernels touch memory only through `Ptr`, with `load` and `store`. On a card that is a plain pointer. In the
// emulator it knows its buffer, and every access is checked.
#pragma once

#include <cmath>
#include <cstdint>

namespace farstage {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

struct alignas(16) Words {
  u32 w[4];
};
struct alignas(8) WordPair {
  u32 w[2];
};
struct alignas(16) Floats {
  float v[4];
};
struct alignas(8) FloatPair {
  float v[2];
};

constexpr int kWarp = 32;
#ifdef LARGE_SHARED_MEMORY  // `library.py` knows which cards have it.
constexpr bool kHasLargeSharedMemory = true;
#else
constexpr bool kHasLargeSharedMemory = false;
#endif
constexpr int kMostSharedBytes = (kHasLargeSharedMemory ? 227 : 99) << 10;  // That a block can have.
constexpr int kCacheLineBytes = 128;

}  // namespace farstage

#ifdef __CUDACC__
#include "device.h"
#else
#include "emulator/instructions.h"
#endif

namespace farstage {

HOST_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
HOST_DEVICE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % kWarp; }
DEVICE int warp_index() { return threadIdx.x / kWarp; }

// In the fragments of `mma`, four neighbouring lanes share a matrix row.
DEVICE int fragment_row() { return lane_index() / 4; }
DEVICE int fragment_column() { return lane_index() % 4; }

template <class T>
DEVICE auto load(Ptr<T> from) {
  return load_as<std::remove_const_t<T>>(from);
}

template <class T>
DEVICE void store(Ptr<T> to, std::remove_const_t<T> value) {
  store_as<T>(to, value);
}

// The block's threads share the lines of `count` values.
template <class T>
DEVICE void prefetch_all_to_l1(Ptr<T> first, int count) {
  constexpr int kStep = kCacheLineBytes / sizeof(T);
  UNROLL_BY(1) for (int i = kStep * thread_index(); i < count; i += kStep * blockDim.x) prefetch_to_l1(first + i);
}

template <class T>
DEVICE void prefetch_all_to_l2(Ptr<T> first, int count) {
  constexpr int kStep = kCacheLineBytes / sizeof(T);
  UNROLL_BY(1) for (int i = kStep * thread_index(); i < count; i += kStep * blockDim.x) prefetch_to_l2(first + i);
}

// For a block that has nothing to do. It leaves its place to another at once, unless it is the one that must wait.
DEVICE void leave_idle() {
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) await_inputs();
}

}  // namespace farstage
