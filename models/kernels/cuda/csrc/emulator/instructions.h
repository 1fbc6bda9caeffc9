// The functions of `device.h`, for any C++ compiler. That file says what each one does.
//
// The tensor cores round their sums in a way of their own, so results are close to a card's, and not equal to them.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "memory.h"

#define DEVICE inline
#define HOST_DEVICE inline
#define UNROLL
#define UNROLL_BY(count)

// Each use has a site of its own, so that threads at two different barriers are told apart.
#define __syncthreads()                               \
  do {                                                \
    static const char site = 0;                       \
    farstage::emulator::threads.wait_for_block(&site); \
  } while (false)

namespace farstage {

using std::isfinite;
using std::max;
using std::min;

// Memory.

template <class To, class From>
Ptr<To> cast(Ptr<From> pointer) {
  return {reinterpret_cast<To*>(pointer.address), pointer.buffer};
}

template <class T>
Ptr<T> shared_memory(int byte_offset = 0) {
  return {reinterpret_cast<T*>(emulator::shared_bytes + byte_offset), &emulator::shared_buffer};
}

template <class Value, class T>
Value load_as(Ptr<T> from) {
  emulator::check(from.buffer, from.address, sizeof(Value), emulator::Access::kRead);
  Value value;
  std::memcpy(&value, from.address, sizeof value);
  return value;
}

template <class Value, class T>
void store_as(Ptr<T> to, Value value) {
  emulator::check(to.buffer, to.address, sizeof value, emulator::Access::kWrite);
  std::memcpy(to.address, &value, sizeof value);
}

template <class T>
void prefetch_to_l1(Ptr<T> at) {
  emulator::check_bounds(at.buffer, at.address, 1);
}

template <class T>
void prefetch_to_l2(Ptr<T> at) {
  emulator::check_bounds(at.buffer, at.address, 1);
}

template <class T>
T atomic_add(Ptr<T> to, T more) {
  emulator::check(to.buffer, to.address, sizeof(T), emulator::Access::kAtomic);
  const T before = *to.address;
  *to.address = before + more;
  return before;
}

inline void atomic_or(Ptr<int> to, int bits) {
  emulator::check(to.buffer, to.address, sizeof(int), emulator::Access::kAtomic);
  *to.address |= bits;
}

namespace emulator {
struct PendingCopy {
  Ptr<Words> to;
  Words value;
  int group;
};
struct Copies {
  std::vector<PendingCopy> pending;
  int groups = 0;  // That have been committed.
};
inline Copies copies[kMostThreads];
}  // namespace emulator

// Until the copy is awaited, its target counts as unwritten.
inline void copy_async(Ptr<Words> to, Ptr<const Words> from, bool wanted) {
  using namespace emulator;
  check(to.buffer, to.address, sizeof(Words), Access::kPendingWrite);
  if (wanted) check(from.buffer, from.address, sizeof(Words), Access::kReadFromL2);
  Copies& own = copies[threadIdx.x];
  own.pending.push_back({to, wanted ? *from.address : Words{}, own.groups});
}

inline void commit_copies() { ++emulator::copies[threadIdx.x].groups; }

template <int kPending = 0>
void await_copies() {
  emulator::Copies& own = emulator::copies[threadIdx.x];
  auto copy = own.pending.begin();
  for (; copy != own.pending.end() && copy->group < own.groups - kPending; ++copy) store_as(copy->to, copy->value);
  own.pending.erase(own.pending.begin(), copy);
}

// Order between launches.

inline void await_inputs() {
  emulator::threads.sight[threadIdx.x] = emulator::Sight::kAll;
  emulator::threads.any_has_awaited = true;
}

inline void see_earlier_launches() {
  emulator::Sight& sight = emulator::threads.sight[threadIdx.x];
  sight = max(sight, emulator::Sight::kEarlierLaunches);
}

// The host's pinned memory.

template <class T>
Ptr<T> host_pointer(u64 address) {
  return {reinterpret_cast<T*>(address), &emulator::host_buffer};
}

inline void fence_to_host() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void set_flag(Ptr<u32> flag, u32 value) { __atomic_store_n(flag.address, value, __ATOMIC_RELEASE); }

inline void await_flag(Ptr<const u32> flag) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!__atomic_load_n(flag.address, __ATOMIC_ACQUIRE)) {
    if (std::chrono::steady_clock::now() > deadline) emulator::threads.fail("the host never set its flag");
    std::this_thread::yield();
  }
}

inline Floats load_from_host(Ptr<const float> from) { return load_as<Floats>(from); }

// One lane's arithmetic. XLA's threads flush subnormal floats, so the launcher turns that off.

inline float as_float(u32 bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline u32 as_bits(float x) {
  u32 bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

inline float from_float16(u32 bits) {
  const u32 sign = (bits & 0x8000) << 16;
  const u32 rest = (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? as_float(sign | 0x7f800000 | rest) : as_float(sign | rest) * 0x1p112f;
}

inline u32 permute_bytes(u32 a, u32 b, u32 choice) {
  const u64 bytes = u64(b) << 32 | a;
  u32 result = 0;
  for (int byte = 0; byte < 4; ++byte) result |= u32(bytes >> 8 * (choice >> 4 * byte & 7) & 255) << 8 * byte;
  return result;
}

inline u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

namespace emulator {
inline u32 to_bfloat16(float x) {  // To nearest, ties to even.
  const u32 bits = as_bits(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float low_of(u32 both) { return as_float(both << 16); }
inline float high_of(u32 both) { return as_float(both & 0xffff0000); }

// Decoders multiply subnormal numbers, which a CPU does a hundred times more slowly unless they are widened by hand.
inline double widened(u32 bits) {
  return bits & 0x7f80 ? low_of(bits) : (bits & 0x7f) * (bits & 0x8000 ? -0x1p-133 : 0x1p-133);
}
}  // namespace emulator

inline u32 pack_bfloat16(float low, float high) {
  return emulator::to_bfloat16(low) | emulator::to_bfloat16(high) << 16;
}

inline u32 fma_bfloat16(u32 a, u32 b, u32 c) {
  using namespace emulator;
  return pack_bfloat16(widened(a) * low_of(b) + low_of(c), widened(a >> 16) * high_of(b) + high_of(c));
}

inline u32 and_or(u32 a, u32 mask, u32 more) { return (a & mask) | more; }

// A warp's instructions.

inline void sync_warp() { emulator::threads.wait_for_warp(); }

inline u32 shuffle_xor(u32 x, int mask) {
  struct Operands {
    u32 given;
    u32 got;
  } own{x, 0};
  emulator::threads.as_warp(own, [mask](auto lanes) {
    for (int lane = 0; lane < kWarp; ++lane) lanes(lane).got = lanes(lane ^ mask).given;
  });
  return own.got;
}

inline u32 warp_max(u32 x) {
  emulator::threads.as_warp(x, [](auto lanes) {
    u32 most = 0;
    for (int lane = 0; lane < kWarp; ++lane) most = max(most, lanes(lane));
    for (int lane = 0; lane < kWarp; ++lane) lanes(lane) = most;
  });
  return x;
}

__attribute__((noinline)) inline void mma(float (&c)[4], Words a, u32 b0, u32 b1) {
  struct Operands {
    float* c;
    Words a;
    u32 b[2];
  } own{c, a, {b0, b1}};
  emulator::threads.as_warp(own, [](auto lanes) {
    typedef float Row __attribute__((vector_size(32)));
    float left[16][16];
    Row right[16];
    Row sums[16];
    for (int lane = 0; lane < kWarp; ++lane) {
      const Operands& given = lanes(lane);
      const int g = lane / 4;
      const int t = lane % 4;
      for (int word = 0; word < 4; ++word) {
        left[g + word % 2 * 8][2 * t + word / 2 * 8] = emulator::low_of(given.a.w[word]);
        left[g + word % 2 * 8][2 * t + word / 2 * 8 + 1] = emulator::high_of(given.a.w[word]);
        sums[g + word / 2 * 8][2 * t + word % 2] = given.c[word];
      }
      for (int word = 0; word < 2; ++word) {
        right[2 * t + 8 * word][g] = emulator::low_of(given.b[word]);
        right[2 * t + 8 * word + 1][g] = emulator::high_of(given.b[word]);
      }
    }
    for (int k = 0; k < 16; ++k)
      for (int row = 0; row < 16; ++row) sums[row] += left[row][k] * right[k];
    for (int lane = 0; lane < kWarp; ++lane)
      for (int word = 0; word < 4; ++word)
        lanes(lane).c[word] = sums[lane / 4 + word / 2 * 8][2 * (lane % 4) + word % 2];
  });
}

template <bool kTransposed>
__attribute__((noinline)) Words load_matrices(Ptr<const Words> row) {
  struct Operands {
    u16 row[8];
    Words got;
  } own;
  const Words loaded = load_as<Words>(row);
  std::memcpy(own.row, &loaded, sizeof loaded);
  emulator::threads.as_warp(own, [](auto lanes) {
    for (int lane = 0; lane < kWarp; ++lane) {
      const int g = lane / 4;
      const int t = lane % 4;
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int r, int c) -> u32 {
          return kTransposed ? lanes(8 * matrix + c).row[r] : lanes(8 * matrix + r).row[c];
        };
        lanes(lane).got.w[matrix] = at(g, 2 * t) | at(g, 2 * t + 1) << 16;
      }
    }
  });
  return own.got;
}

}  // namespace farstage
