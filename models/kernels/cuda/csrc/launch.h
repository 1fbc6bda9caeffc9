// Launches a kernel on a card. Nothing here allocates or waits, so XLA can capture it into a graph.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "simt.h"

namespace farstage {

enum class Space { kOperand, kResult };

struct Buffer {
  char* data;
  size_t size;
  Space space;
};

template <class T>
Ptr<T> pointer_into(const Buffer& buffer, int64_t byte_offset) {
  return reinterpret_cast<T*>(buffer.data + byte_offset);
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResidentBlocks)
    entry(const __grid_constant__ Kernel kernel) {
  kernel.run();
}

inline std::string fault_of(cudaError_t error) { return error == cudaSuccess ? "" : cudaGetErrorString(error); }

// The launches of one call. With `overlap`, each after the first may begin before the one before it ends.
//
// Every function returns what went wrong, or nothing.
class Launcher {
 public:
  Launcher(cudaStream_t stream, bool overlap) : stream_(stream), overlap_(overlap) {}

  // CUDA keeps an event until the work that uses it is done.
  ~Launcher() {
    for (const cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  void on_new_buffer(const Buffer&) {}

  // Puts the next launch on a side stream, behind all launches so far.
  std::string fork() {
    cudaError_t error = find_side_stream();
    if (!error) error = record(stream_);
    if (!error) error = cudaStreamWaitEvent(side_stream_, events_.back());
    next_is_aside_ = true;
    follows_launch_ = false;
    return fault_of(error);
  }

  // Makes later launches wait for one of those on the side stream.
  std::string join(int side_launch) {
    follows_launch_ = false;
    return fault_of(cudaStreamWaitEvent(stream_, side_ends_.at(side_launch)));
  }

  // The driver would otherwise load a kernel at its first launch, which can deadlock while NCCL's kernels run.
  template <class Kernel>
  static std::string load() {
    cudaFuncAttributes attributes;
    cudaError_t error = cudaFuncGetAttributes(&attributes, entry<Kernel>);
    if (!error)
      error = cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
    // Blocks of two launches share a multiprocessor only if they divide its memory between L1 and shared alike.
    if (!error)
      error = cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared);
    return fault_of(error);
  }

  template <class Kernel>
  std::string launch(const Kernel& kernel) {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;

    cudaLaunchConfig_t config{};
    config.gridDim = kernel.grid();
    config.blockDim = dim3(kernel.threads());
    config.dynamicSmemBytes = kernel.shared_bytes();
    config.stream = next_is_aside_ ? side_stream_ : stream_;
    config.attrs = &early;
    config.numAttrs = overlap_ && follows_launch_ ? 1 : 0;
    cudaError_t error = cudaLaunchKernelEx(&config, entry<Kernel>, kernel);

    if (!error && next_is_aside_) {
      error = record(side_stream_);
      side_ends_.push_back(events_.back());
    }
    follows_launch_ = !next_is_aside_;
    next_is_aside_ = false;
    return fault_of(error);
  }

 private:
  // It is never destroyed, because it stays in a graph's capture until XLA ends that. Each thread has its own.
  cudaError_t find_side_stream() {
    thread_local std::map<int, cudaStream_t> by_device;
    int device;
    if (const cudaError_t error = cudaGetDevice(&device)) return error;
    cudaStream_t& own = by_device[device];
    constexpr int kHighest = -100;  // CUDA clamps it. A fetch's few blocks should not queue behind a product's many.
    const cudaError_t error = own ? cudaSuccess : cudaStreamCreateWithPriority(&own, cudaStreamNonBlocking, kHighest);
    side_stream_ = own;
    return error;
  }

  cudaError_t record(cudaStream_t stream) {
    cudaEvent_t event;
    if (const cudaError_t error = cudaEventCreateWithFlags(&event, cudaEventDisableTiming)) return error;
    events_.push_back(event);
    return cudaEventRecord(event, stream);
  }

  cudaStream_t stream_;
  cudaStream_t side_stream_ = nullptr;
  std::vector<cudaEvent_t> events_;
  std::vector<cudaEvent_t> side_ends_;
  bool overlap_;
  bool follows_launch_ = false;  // Whether a launch is all that the next one waits for.
  bool next_is_aside_ = false;
};

inline std::string on_device(int ordinal, const std::function<std::string()>& work) {
  const std::string fault = fault_of(cudaSetDevice(ordinal));
  return fault.empty() ? work() : fault;
}

}  // namespace farstage
