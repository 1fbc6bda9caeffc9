// Runs one block at a time, with a coroutine for each of its threads.
//
// A thread runs until it waits for its warp or its block, and the last to arrive releases the others. If no thread can
// run and some have not ended, then not every thread reached a barrier, and the launch fails.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

struct dim3 {
  int x, y, z;
  dim3(int x = 1, int y = 1, int z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace farstage::emulator {

constexpr int kMostThreads = 1024;
constexpr int kStackBytes = 64 << 10;

struct Barrier {
  int arrived = 0;
  const void* site = nullptr;  // What the first to arrive waits at. The others must wait at the same.
};

// What a thread may read of the launches before its own.
enum class Sight { kNothing, kEarlierLaunches, kAll };

class Threads {
 public:
  // The clock ticks at each barrier. A barrier orders the accesses before it and after it, among its own threads.
  u32 clock = 0;
  u32 block_began = 0;
  u32 block_synced = 0;
  u32 warp_synced[kMostThreads / kWarp] = {};
  Sight sight[kMostThreads];
  bool any_has_awaited = false;  // In the running launch.

  // Runs `body` on every thread of one block. Returns what went wrong, or nothing.
  std::string run_block(const std::function<void()>& body) {
    body_ = &body;
    block_began = block_synced = ++clock;
    running_ = blockDim.x;
    block_ = {};
    std::fill(std::begin(warps_), std::end(warps_), Barrier{});
    std::fill_n(sight, blockDim.x, Sight::kNothing);
    fault_.clear();
    ready_count_ = 0;
    release(0, blockDim.x, -1);
    if (!_setjmp(host_)) resume_next();
    if (!fault_.empty()) std::fill_n(started_, kMostThreads, false);  // They are stuck in the kernel.
    return fault_;
  }

  [[noreturn]] __attribute__((noinline, cold)) void fail(const char* what) {
    fault_ = std::string(what) + ", in thread " + std::to_string(threadIdx.x) + " of block (" +
             std::to_string(blockIdx.x) + ", " + std::to_string(blockIdx.y) + ", " + std::to_string(blockIdx.z) + ")";
    _longjmp(host_, 1);
  }

  void wait_for_block(const void* site) {
    if (!arrive(block_, blockDim.x, site)) return suspend();
    block_synced = ++clock;
    release(0, blockDim.x, threadIdx.x);
  }

  void wait_for_warp() {
    int nothing = 0;
    as_warp(nothing, [&](auto) { warp_synced[threadIdx.x / kWarp] = ++clock; });
  }

  // Each lane brings its operands. The last one calls `execute` with those of all 32.
  template <class Operands, class Execute>
  void as_warp(Operands& own, Execute execute) {
    static const char site = 0;
    const int first = threadIdx.x / kWarp * kWarp;
    operands_[threadIdx.x] = &own;
    if (!arrive(warps_[first / kWarp], kWarp, &site)) return suspend();
    execute([&](int lane) -> Operands& { return *static_cast<Operands*>(operands_[first + lane]); });
    release(first, first + kWarp, threadIdx.x);
  }

 private:
  bool arrive(Barrier& barrier, int count, const void* site) {
    if (barrier.arrived && barrier.site != site) fail("threads wait at different barriers");
    barrier.site = site;
    if (++barrier.arrived < count) return false;
    barrier.arrived = 0;
    return true;
  }

  void release(int first, int end, int except) {
    for (int thread = end - 1; thread >= first; --thread)
      if (thread != except) ready_[ready_count_++] = thread;
  }

  // Unlike `swapcontext`, these jumps make no system call.
  __attribute__((noinline)) void suspend() {
    if (!_setjmp(contexts_[threadIdx.x])) resume_next();
  }

  [[noreturn]] void resume_next() {
    if (!running_) _longjmp(host_, 1);
    if (!ready_count_) fail("not every thread reached a barrier");
    const int thread = threadIdx.x = ready_[--ready_count_];
    if (started_[thread]) _longjmp(contexts_[thread], 1);
    start(thread);
  }

  [[noreturn]] __attribute__((noinline)) void start(int thread);

  // A coroutine lives on from block to block.
  [[noreturn]] void work() {
    for (;;) {
      (*body_)();
      --running_;
      suspend();
    }
  }

  const std::function<void()>* body_ = nullptr;
  std::string fault_;
  int running_ = 0;
  Barrier block_;
  Barrier warps_[kMostThreads / kWarp];
  int ready_[kMostThreads];  // A stack, so that a warp runs on for as long as it can.
  int ready_count_ = 0;
  void* operands_[kMostThreads];
  jmp_buf host_;
  jmp_buf contexts_[kMostThreads];
  bool started_[kMostThreads] = {};
  std::unique_ptr<char[]> stacks_[kMostThreads];
};

inline Threads threads;

inline void Threads::start(int thread) {
  if (!stacks_[thread]) stacks_[thread].reset(new char[kStackBytes]);
  started_[thread] = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks_[thread].get();
  // Stacks that all began at one offset in a page would compete for a few sets of the cache.
  context.uc_stack.ss_size = kStackBytes - thread % kWarp * 384;
  makecontext(&context, [] { threads.work(); }, 0);
  setcontext(&context);
  __builtin_unreachable();
}

}  // namespace farstage::emulator
