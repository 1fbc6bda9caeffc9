// The kernels' threads. A step is hundreds of jobs of tens of microseconds each, so helpers spin
// between jobs; they sleep soon after the step, which leaves the cores to whoever runs next.
#pragma once

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "simd.h"

namespace farstage {

class Threads {
 public:
  static Threads& shared() {
    static Threads* threads = new Threads;  // Never destroyed: helpers outlive static destructors.
    return *threads;
  }

  void resize(int count) {
    std::lock_guard<std::mutex> one_job(job_mutex_);
    size_ = std::clamp(count, 1, kMost);
    for (; started_ < size_; ++started_) std::thread([this, id = started_] { help(id); }).detach();
  }

  int size() const { return size_; }

  static inline thread_local std::vector<int64_t>* task_counts = nullptr;  // If set, it gets each job's.

  // The shares in which a thread looks for tasks, after its own. Only the caller looks in all, so that a job's cost
  // is not quadratic in the threads.
  template <class Visit>
  static void for_victims(int id, int size, Visit visit) {
    for (int step = 1; step < size; step = id == 0 ? step + 1 : 2 * step) visit((id + step) % size);
  }

  // Runs body(0) to body(tasks - 1). The caller works too, and never waits for a helper to wake.
  template <class Body>
  void run(int64_t tasks, const Body& body, bool worth_waking) {
    if (task_counts) task_counts->push_back(tasks);
    if (tasks == 1) return body(0);
    std::lock_guard<std::mutex> one_job(job_mutex_);
    body_ = &body;
    call_ = [](const void* erased, int64_t task) { (*static_cast<const Body*>(erased))(task); };
    std::fegetenv(&float_mode_);
    const int size = wanted_ = std::min<int64_t>(size_, tasks);
    for (int id = 0; id < size; ++id) {
      shares_[id].next.store(tasks * id / size, std::memory_order_relaxed);
      shares_[id].end = tasks * (id + 1) / size;
    }
    open_ = true;
    ++job_;
    if (worth_waking && asleep_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    work(0);
    open_ = false;
    for (int spins = 1; working_ > 0; ++spins) relax(spins);
  }

  // Helpers that are still spinning go on for longer, for a caller that knows that another job is near.
  void keep_awake() { reprieves_.fetch_add(1, std::memory_order_relaxed); }

  static void relax(int spins) {
    if (spins % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }

 private:
  static constexpr int kMost = 512;
  static constexpr std::chrono::microseconds kPatience{200};

  // Each thread starts on its own run of tasks, so that it streams through memory, then steals.
  struct alignas(128) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  void work(int id) {
    const auto drain = [&](int owner) {
      Share& share = shares_[owner];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) call_(body_, task);
      }
    };
    drain(id);
    for_victims(id, wanted_, drain);
  }

  void help(int id) {
    for (uint64_t seen = 0;;) {
      auto bedtime = std::chrono::steady_clock::now() + kPatience;
      uint64_t reprieves = reprieves_;
      for (int spins = 1; job_ == seen || id >= size_; ++spins) {
        relax(spins);
        if (spins % 64 || std::chrono::steady_clock::now() < bedtime) continue;
        if (const uint64_t now = reprieves_; now != reprieves && id < size_) {
          reprieves = now, bedtime += kPatience;
          continue;
        }
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++asleep_;
        wake_.wait(lock, [&] { return job_ != seen && id < size_; });
        --asleep_;
      }
      seen = job_;
      if (id >= wanted_) continue;
      ++working_;
      if (open_ && id < wanted_) {
        std::fesetenv(&float_mode_);  // XLA flushes denormals, and every thread must round alike.
        work(id);
      }
      --working_;
    }
  }

  Share shares_[kMost];
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::fenv_t float_mode_;
  int started_ = 1;
  std::mutex job_mutex_, sleep_mutex_;
  std::condition_variable wake_;
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<bool> open_{false};
  std::atomic<int> size_{1}, asleep_{0};
  std::atomic<int> wanted_{1};  // By the job: no more threads than it has tasks.
  alignas(128) std::atomic<int> working_{0};
  alignas(128) std::atomic<uint64_t> reprieves_{0};
};

template <class Body>
void parallel(int64_t tasks, const Body& body) {
  if (tasks > 0) Threads::shared().run(tasks, body, true);
}

// For a job of so many multiplications. A small one would be over before a sleeping helper woke.
template <class Body>
void parallel_products(int64_t tasks, int64_t products, const Body& body) {
  constexpr int64_t kWorthWaking = 1 << 18;
  if (tasks > 0) Threads::shared().run(tasks, body, products >= kWorthWaking);
}

// Calls body(row) for each row of `size` values, in tasks big enough to be worth a thread.
template <class Body>
void parallel_rows(int64_t rows, int64_t size, const Body& body) {
  const int64_t each = ceil_div(8192, size);
  parallel(ceil_div(rows, each), [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
  });
}

}  // namespace farstage
