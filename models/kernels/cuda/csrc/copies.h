// Kernels that only copy.
#pragma once

#include "kernel.h"

namespace farstage {

struct CopyWords : Kernel<256> {
  Ptr<const u32> source;
  Ptr<u32> target;
  int words;
  ARGUMENTS(source, target, words)

  dim3 grid() const { return dim3(ceil_div(words, 4 * kThreads)); }

  DEVICE void run() const {
    await_inputs();
    const int first = 4 * (blockIdx.x * kThreads + thread_index());
    if (first + 4 <= words) return store_as(target + first, load_as<Words>(source + first));
    for (int word = first; word < words; ++word) store(target + word, load(source + word));
  }
};

// Copies slots of an array of [layers, slots, words]. A thread follows its own word through all the moves, in order.
struct MoveSlots : Kernel<128> {
  Ptr<const int> live;
  Ptr<const int> pairs;
  Ptr<u32> array;
  int layers;
  int slots;
  int words;
  ARGUMENTS(live, pairs, array, layers, slots, words)

  dim3 grid() const { return dim3(ceil_div(words, kThreads), layers); }

  DEVICE void run() const {
    const int word = blockIdx.x * kThreads + thread_index();
    const int count = load(live);
    if (word >= words || !count) return leave_idle();
    await_inputs();
    const Ptr<u32> own = array + (int64_t(blockIdx.y) * slots * words + word);
    for (int move = 0; move < count; ++move) {
      const int64_t source = load(pairs + 2 * move);
      const int64_t target = load(pairs + (2 * move + 1));
      store(own + target * words, load(own + source * words));
    }
  }
};

}  // namespace farstage
