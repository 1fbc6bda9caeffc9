// Pointers that know their buffer, and the checks on every access.
//
// Any access fails if it is out of bounds or misaligned, or if it could race with the launch before its own. One to
// shared memory also fails if it reads what nothing has written, or if it races with another thread's.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "threads.h"

namespace farstage::emulator {

enum class Space { kOperand, kResult, kShared, kHost };

struct Buffer {
  char* data = nullptr;
  size_t size = 0;
  Space space = Space::kOperand;
};

// Who made an access to shared memory, and when.
struct Visit {
  static constexpr int16_t kSeveral = -1;
  static constexpr int16_t kAtomics = -2;
  u32 time = 0;
  int16_t thread = 0;
  int16_t warp = 0;

  bool precedes(const Visit& now) const {
    if (time < threads.block_synced || thread == now.thread) return true;
    return warp == now.warp && warp >= 0 && time < threads.warp_synced[warp];
  }
};

// The latest accesses to one word of shared memory.
struct Shadow {
  Visit written;
  Visit read;
};

alignas(128) inline char shared_bytes[kMostSharedBytes];
inline Shadow shadows[kMostSharedBytes / 4];
inline Buffer shared_buffer{shared_bytes, 0, Space::kShared};
inline const Buffer host_buffer{nullptr, ~size_t(0), Space::kHost};

// The words of global memory that the running launch has written, and in order those that the one before it did.
struct Writes {
  std::vector<uintptr_t> running;
  std::vector<uintptr_t> before;
};
inline Writes* writes = nullptr;

enum class Access { kRead, kReadFromL2, kWrite, kAtomic, kPendingWrite };

inline void check_shared(size_t offset, size_t size, Access access) {
  Visit now{threads.clock, int16_t(threadIdx.x), int16_t(threadIdx.x / kWarp)};
  if (access == Access::kAtomic) now.thread = now.warp = Visit::kAtomics;
  for (size_t word = offset / 4; word < (offset + size + 3) / 4; ++word) {
    Shadow& shadow = shadows[word];
    const bool reads = access == Access::kRead || access == Access::kAtomic;
    if (reads && shadow.written.time < threads.block_began) threads.fail("a read of unwritten shared memory");
    if (!shadow.written.precedes(now)) threads.fail("a race with another thread's write to shared memory");
    if (access == Access::kRead) {
      const int16_t warp = shadow.read.warp == now.warp ? now.warp : Visit::kSeveral;
      shadow.read = shadow.read.precedes(now) ? now : Visit{now.time, Visit::kSeveral, warp};
      continue;
    }
    if (!shadow.read.precedes(now)) threads.fail("a race with another thread's read of shared memory");
    shadow.written = access == Access::kPendingWrite ? Visit{} : now;
  }
}

inline void check_result(uintptr_t address, size_t size, Access access) {
  const Sight sight = threads.sight[threadIdx.x];
  const bool reads = access == Access::kRead || access == Access::kReadFromL2;
  if (!reads)
    for (uintptr_t word = address / 4; word < (address + size + 3) / 4; ++word) writes->running.push_back(word);
  if (sight == Sight::kAll) return;
  if (!reads || (sight == Sight::kNothing && access == Access::kRead))
    threads.fail("an access to a result before await_inputs");
  const auto next = std::lower_bound(writes->before.begin(), writes->before.end(), address / 4);
  if (next != writes->before.end() && *next < (address + size + 3) / 4)
    threads.fail("a read of the last launch's result before await_inputs");
}

// Returns the offset in the buffer.
inline size_t check_bounds(const Buffer* buffer, const void* address, size_t size) {
  if (!buffer) threads.fail("an access through a null pointer");
  const size_t offset = uintptr_t(address) - uintptr_t(buffer->data);
  if (offset > buffer->size || size > buffer->size - offset) threads.fail("an access out of bounds");
  return offset;
}

inline void check(const Buffer* buffer, const void* address, size_t size, Access access) {
  const size_t offset = check_bounds(buffer, address, size);
  if (offset % size) threads.fail("a misaligned access");
  if (buffer->space == Space::kShared) return check_shared(offset, size, access);
  if (buffer->space == Space::kResult) return check_result(uintptr_t(address), size, access);
  if (buffer->space == Space::kOperand && access != Access::kRead && access != Access::kReadFromL2)
    threads.fail("a write to an operand");
}

}  // namespace farstage::emulator

namespace farstage {

template <class T>
struct Ptr {
  T* address = nullptr;
  const emulator::Buffer* buffer = nullptr;

  explicit operator bool() const { return buffer; }
  operator Ptr<const T>() const { return {address, buffer}; }
  Ptr operator+(int64_t count) const { return {address + count, buffer}; }
};

}  // namespace farstage
