// Launches a kernel in the emulator.
#pragma once

#include <cfenv>
#include <mutex>

#include "../simt.h"

namespace farstage {

using emulator::Buffer;
using emulator::Space;

template <class T>
Ptr<T> pointer_into(const Buffer& buffer, int64_t byte_offset) {
  return {reinterpret_cast<T*>(buffer.data + byte_offset), &buffer};
}

// The launches of one call. The emulator's state is global, so calls take turns.
class Launcher {
 public:
  Launcher() : one_call_(mutex()) {
    std::fegetenv(&float_mode_);
    std::fesetenv(FE_DFL_ENV);
  }

  ~Launcher() { std::fesetenv(&float_mode_); }

  // A card leaves garbage in a new buffer. All ones are NaN as floats, and -1 as indices.
  void on_new_buffer(const Buffer& buffer) { std::memset(buffer.data, 0xff, buffer.size); }

  // Launches run in the plan's order, so one on the side stream is over before the next begins.
  std::string fork() { return ""; }
  std::string join(int) { return ""; }

  template <class Kernel>
  static std::string load() {
    return "";
  }

  // Returns what went wrong, or nothing.
  template <class Kernel>
  std::string launch(const Kernel& kernel) {
    const int threads = kernel.threads();
    if (threads > Kernel::kThreads || threads % kWarp) return "a block has the wrong number of threads";
    if (kernel.shared_bytes() > kMostSharedBytes) return "a block needs more shared memory than some cards have";
    gridDim = kernel.grid();
    if (min({gridDim.x, gridDim.y, gridDim.z}) < 1 || max(gridDim.y, gridDim.z) > 65535)
      return "a card refuses this grid";
    blockDim = dim3(threads);
    emulator::shared_buffer.size = kernel.shared_bytes();
    emulator::threads.any_has_awaited = false;
    emulator::writes = &writes_;
    writes_.before.swap(writes_.running);
    writes_.running.clear();
    std::sort(writes_.before.begin(), writes_.before.end());
    const std::string fault = run_grid([&] {
      kernel.run();
      if (!emulator::copies[threadIdx.x].pending.empty())
        emulator::threads.fail("a thread ended with a copy in flight");
    });
    return fault.empty() && !emulator::threads.any_has_awaited ? "no thread called await_inputs" : fault;
  }

 private:
  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }

  // Last block first, since a card promises no order.
  static std::string run_grid(const std::function<void()>& body) {
    for (int block = gridDim.x * gridDim.y * gridDim.z - 1; block >= 0; --block) {
      blockIdx = dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
      std::string fault = emulator::threads.run_block(body);
      if (fault.empty()) continue;
      for (auto& copies : emulator::copies) copies.pending.clear();
      return fault;
    }
    return "";
  }

  std::lock_guard<std::mutex> one_call_;
  std::fenv_t float_mode_;
  emulator::Writes writes_;
};

inline std::string on_device(int, const std::function<std::string()>& work) { return work(); }

}  // namespace farstage
