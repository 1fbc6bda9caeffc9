// The instructions on a card, from Ampere (sm_80) on. `emulator/instructions.h` has the same functions.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(unroll count)

namespace farstage {

// Memory.

template <class T>
using Ptr = T*;

template <class To, class From>
DEVICE Ptr<To> cast(Ptr<From> pointer) {
  return reinterpret_cast<To*>(pointer);
}

template <class T>
DEVICE Ptr<T> shared_memory(int byte_offset = 0) {
  extern __shared__ Words block_memory[];
  return reinterpret_cast<T*>(reinterpret_cast<char*>(block_memory) + byte_offset);
}

template <class Value, class T>
DEVICE Value load_as(Ptr<T> from) {
  return *reinterpret_cast<const Value*>(from);
}

template <class Value, class T>
DEVICE void store_as(Ptr<T> to, Value value) {
  *reinterpret_cast<Value*>(to) = value;
}

// Each starts to bring one line of 128 bytes closer, and waits for nothing.
template <class T>
DEVICE void prefetch_to_l1(Ptr<T> at) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(at)));
}

template <class T>
DEVICE void prefetch_to_l2(Ptr<T> at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(at)));
}

template <class T>
DEVICE T atomic_add(Ptr<T> to, T more) {
  return atomicAdd(to, more);
}

DEVICE void atomic_or(Ptr<int> to, int bits) { atomicOr(to, bits); }

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts to copy 16 bytes to shared memory. If not `wanted`, it reads nothing and writes zeros.
DEVICE void copy_async(Ptr<Words> to, Ptr<const Words> from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
}

// Closes a group of the copies that this thread has started, which may be none.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending = 0>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Order between launches.

// From Hopper on, a launch may begin while the one before it runs, and fetch its weights meanwhile. A thread calls this
// before it writes anything, or reads what that launch wrote. Some thread of every launch must call it, so that no
// launch ends, or lets the next begin, until the one before it has ended.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets a thread load, before `await_inputs`, the results of any launch but the last. It drops stale lines from L1.
DEVICE void see_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.gpu;" ::: "memory");
#endif
}

// The host's pinned memory.

template <class T>
DEVICE Ptr<T> host_pointer(u64 address) {
  return reinterpret_cast<T*>(address);
}

DEVICE void fence_to_host() { __threadfence_system(); }
DEVICE void set_flag(Ptr<u32> flag, u32 value) { *static_cast<volatile u32*>(flag) = value; }

// Ends the launch with an error if the host has not set the flag within a minute, so that a card is never left hung.
DEVICE void await_flag(Ptr<const u32> flag) {
  constexpr long long kMostCycles = 120'000'000'000;
  for (const long long start = clock64(); !*static_cast<const volatile u32*>(flag);)
    if (clock64() - start > kMostCycles) __trap();
}

// Past every cache, for what the host has just written.
DEVICE Floats load_from_host(Ptr<const float> from) {
  const float4 x = __ldcv(reinterpret_cast<const float4*>(from));
  return {{x.x, x.y, x.z, x.w}};
}

// One lane's arithmetic.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
DEVICE float from_float16(u32 bits) { return __half2float(__ushort_as_half(u16(bits))); }
DEVICE u32 permute_bytes(u32 a, u32 b, u32 choice) { return __byte_perm(a, b, choice); }
DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 pack_bfloat16(float low, float high) {
  u32 both;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

DEVICE u32 fma_bfloat16(u32 a, u32 b, u32 c) {
  u32 both;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(both) : "r"(a), "r"(b), "r"(c));
  return both;
}

// (a & mask) | more, as one instruction.
DEVICE u32 and_or(u32 a, u32 mask, u32 more) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(more));
  return result;
}

// A warp's instructions. All 32 lanes must reach each one.

DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }

// c += a b, for a of 16 x 16 and b of 16 x 8 in bfloat16. With g = fragment_row() and t = fragment_column(), a lane has
//   a[0]: row g, columns 2t and 2t + 1        a[1]: the same of row g + 8
//   a[2]: row g, columns 2t + 8 and 2t + 9    a[3]: the same of row g + 8
//   b0: column g, rows 2t and 2t + 1          b1: column g, rows 2t + 8 and 2t + 9
//   c[0], c[1]: row g, columns 2t and 2t + 1  c[2], c[3]: the same of row g + 8
DEVICE void mma(float (&c)[4], Words a, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit values from shared memory. Lane 8m + r points at row r of matrix m. Word m of the
// result has matrix m's row g, columns 2t and 2t + 1; or, if transposed, its column g, rows 2t and 2t + 1.
template <bool kTransposed>
DEVICE Words load_matrices(Ptr<const Words> row) {
  Words x;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.w[0]), "=r"(x.w[1]), "=r"(x.w[2]), "=r"(x.w[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.w[0]), "=r"(x.w[1]), "=r"(x.w[2]), "=r"(x.w[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return x;
}

}  // namespace farstage
