// Rows whose experts run on the CPU go there and back through pinned memory, within the step's graph.
#pragma once

#include <cstddef>

#include "../../csrc/letter.h"
#include "router.h"

namespace farstage {

// A block has one row.
struct Mailbox {
  Ptr<const u64> ticket;  // The layer's number in RAM, and the mailbox's address.
  Ptr<const int> live;
  Ptr<const int> streamed;  // If not null, it leaves out the rows for which this is not zero.
  int rows;
  int letter_bytes;
  ARGUMENTS(ticket, live, streamed, rows, letter_bytes)

  DEVICE bool takes_row() const { return int(blockIdx.x) < load(live) && !(streamed && load(streamed + blockIdx.x)); }

  // Of the first `end` rows. The whole block takes part.
  DEVICE int letters_of(int end) const {
    if (!streamed) return end;
    float count = 0;
    for (int row = thread_index(); row < end; row += blockDim.x) count += !load(streamed + row);
    return block_sum(count);
  }

  DEVICE u64 own_letter() const { return load(ticket + 1) + u64(letters_of(blockIdx.x)) * letter_bytes; }
};

struct PostRows : Kernel<kLineThreads> {
  Mailbox mailbox;
  Picker picker;
  Lines lines;
  ARGUMENTS(mailbox, picker, lines)

  dim3 grid() const { return dim3(mailbox.rows); }
  int shared_bytes() const { return kReductionBytes; }

  DEVICE void run() const {
    if (!mailbox.takes_row()) return leave_idle();
    const u64 letter = mailbox.own_letter();
    const int count = mailbox.letters_of(load(mailbox.live));
    await_inputs();
    const Ptr<float> row = host_pointer<float>(letter + sizeof(Letter));
    lines.read(blockIdx.x, lines.size, [&](int i, Floats values) { store_as(row + i, values); });
    if (warp_index() == 0) {
      const Pick pick = picker.pick(blockIdx.x);
      store(host_pointer<int>(letter + offsetof(Letter, chosen)) + lane_index(), pick.expert);
      store(host_pointer<float>(letter + offsetof(Letter, weights)) + lane_index(), pick.weight);
    }
    if (thread_index() == kWarp) {
      store(host_pointer<int>(letter + offsetof(Letter, ticket)), int(load(mailbox.ticket)));
      store(host_pointer<int>(letter + offsetof(Letter, count)), count);
      store(host_pointer<u32>(letter + offsetof(Letter, answered)), 0u);  // A step that failed may have left it set.
    }
    __syncthreads();
    if (thread_index() > 0) return;
    fence_to_host();
    set_flag(host_pointer<u32>(letter + offsetof(Letter, posted)), 1);
  }
};

// y = residual + (the CPU's answer + the shared expert's).
struct CollectRows : Kernel<1024> {
  Mailbox mailbox;
  int hidden;
  Ptr<const float> shared;
  Ptr<const float> residual;
  Ptr<float> y;
  ARGUMENTS(mailbox, hidden, shared, residual, y)

  dim3 grid() const { return dim3(mailbox.rows); }
  // As many as there are loads, since each crosses the bus and back.
  int threads() const { return std::min(kThreads, round_up(hidden / 4, kWarp)); }
  int shared_bytes() const { return kReductionBytes; }

  DEVICE void run() const {
    if (!mailbox.takes_row()) return leave_idle();
    const u64 letter = mailbox.own_letter();
    await_inputs();
    const Ptr<u32> answered = host_pointer<u32>(letter + offsetof(Letter, answered));
    if (thread_index() == 0) await_flag(answered);
    __syncthreads();
    for (int feature = 4 * thread_index(); feature < hidden; feature += 4 * blockDim.x) {
      const int64_t place = int64_t(blockIdx.x) * hidden + feature;
      Floats total = load_from_host(host_pointer<const float>(letter + sizeof(Letter)) + feature);
      if (shared) total = total + load_as<Floats>(shared + place);
      store_as(y + place, residual ? total + load_as<Floats>(residual + place) : total);
    }
    if (thread_index() == 0) set_flag(answered, 0);
  }
};

}  // namespace farstage
