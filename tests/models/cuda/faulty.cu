// One sound kernel, and one for each fault that the emulator must catch. Each reverses 64 values.
#include "handler.h"

namespace farstage {

enum class Fault { kNone, kUnwritten, kOutOfBounds, kMissedBarrier, kOtherBarrier, kRace, kEarlyWrite, kStaleRead, kNoWait };

template <Fault kFault>
struct Reverse : Kernel<64> {
  Ptr<const float> x;
  Ptr<float> y;
  ARGUMENTS(x, y)

  dim3 grid() const { return dim3(1); }
  int shared_bytes() const { return kThreads * sizeof(float); }

  DEVICE void run() const {
    const int own = thread_index();
    const bool is_odd_one = own == 40;
    if (kFault == Fault::kEarlyWrite) store(y + own, 0.f);
    if (kFault == Fault::kNoWait) return;
    if (kFault == Fault::kStaleRead) see_earlier_launches(), load(y + own);
    await_inputs();
    const float value = load(x + (kFault == Fault::kOutOfBounds ? own + 1 : own));
    if (kFault != Fault::kUnwritten || !is_odd_one) store(shared_memory<float>() + own, value);
    if (kFault == Fault::kMissedBarrier && is_odd_one) return;
    if (kFault == Fault::kOtherBarrier && is_odd_one) __syncthreads();
    else __syncthreads();
    store(y + own, load(shared_memory<float>() + (kThreads - 1 - own)));
    if (kFault == Fault::kRace) store(shared_memory<float>() + own, 0.f);
  }
};

const Catalogue& own_kernels() {
  static const Catalogue all = {
      {"sound", entry_of<Reverse<Fault::kNone>>},
      {"unwritten", entry_of<Reverse<Fault::kUnwritten>>},
      {"out_of_bounds", entry_of<Reverse<Fault::kOutOfBounds>>},
      {"missed_barrier", entry_of<Reverse<Fault::kMissedBarrier>>},
      {"other_barrier", entry_of<Reverse<Fault::kOtherBarrier>>},
      {"race", entry_of<Reverse<Fault::kRace>>},
      {"early_write", entry_of<Reverse<Fault::kEarlyWrite>>},
      {"stale_read", entry_of<Reverse<Fault::kStaleRead>>},
      {"no_wait", entry_of<Reverse<Fault::kNoWait>>},
  };
  return all;
}

}  // namespace farstage
