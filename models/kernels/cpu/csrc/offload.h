// Experts that stay in RAM while the rest of their layers are on an accelerator.
//
// A thread watches each card's mailbox, and so a step hands rows over and gets them back with no Python.
#pragma once

#include <deque>

#include "../../csrc/letter.h"
#include "matmul.h"
#include "rowwise.h"

namespace farstage {

struct ExpertLayer {
  std::vector<Matrix> matrices;  // The gate and up projections, joined or apart, and then the down projection.
  int64_t first;                 // The layer's first member in the stacks.
  int64_t picks;
  Gating gating;

  int64_t hidden() const { return matrices.back().outputs; }

  // y[row] = the weighted sum of the row's picks. A negative pick adds nothing.
  void run(const float* x, const int32_t* chosen, const float* weights, int64_t rows, float* y) const {
    thread_local std::vector<float> gate_up, activated, outputs;
    const Matrix& down = matrices.back();
    const int64_t count = rows * picks, width = down.inputs;
    const auto room = [](std::vector<float>& buffer, size_t size) {
      buffer.resize(std::max(buffer.size(), size));
      return buffer.data();
    };
    float* const gate = room(gate_up, 2 * count * width);
    const bool is_joined = matrices.size() == 2;
    float* const up = gate + (is_joined ? 1 : count) * width;
    grouped_matmul(x, matrices[0], first, chosen, count, picks, gate);
    if (!is_joined) grouped_matmul(x, matrices[1], first, chosen, count, picks, up);
    swiglu(gate, up, matrices[0].outputs, count, width, gating, room(activated, count * width));
    grouped_matmul(activated.data(), down, first, chosen, count, 1, room(outputs, count * hidden()));
    mix(outputs.data(), weights, rows, picks, hidden(), y);
  }
};

class ExpertServer {
 public:
  ~ExpertServer() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }

  void add_layer(ExpertLayer layer) {
    const std::lock_guard<std::mutex> lock(mutex_);
    layers_.push_back(std::move(layer));
  }

  void add_mailbox(char* letters, int64_t letter_bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    mailboxes_.push_back({letters, letter_bytes});
    if (!thread_.joinable()) thread_ = std::thread([this] { watch(); });
  }

  // Layers are only added before the first step.
  const ExpertLayer& layer(int64_t ticket) const { return layers_[ticket]; }

  // For which it has been multiplying.
  double busy_seconds() const { return busy_seconds_; }

 private:
  using Clock = std::chrono::steady_clock;
  // A card's part of a layer takes less than this, so that within a step no thread sleeps.
  static constexpr std::chrono::microseconds kSpinning{1500};
  // Then it looks again after a small share of the time for which it has been idle, within these bounds.
  static constexpr int kIdleShare = 1000;
  static constexpr std::chrono::microseconds kShortestSleep{20}, kLongestSleep{5000};

  struct Mailbox {
    char* letters;
    int64_t letter_bytes;

    Letter& letter(int64_t index) const { return *reinterpret_cast<Letter*>(letters + index * letter_bytes); }
    float* row(int64_t index) const { return reinterpret_cast<float*>(&letter(index) + 1); }
    bool has(int64_t index) const { return __atomic_load_n(&letter(index).posted, __ATOMIC_ACQUIRE); }
  };

  void watch() {
    Clock::time_point answered = Clock::now() - kSpinning;
    for (int spins = 1; !stopping_; ++spins) {
      if (answer_any()) answered = Clock::now();
      const Clock::duration idle = Clock::now() - answered;
      if (idle >= kSpinning) {
        std::this_thread::sleep_for(std::clamp<Clock::duration>(idle / kIdleShare, kShortestSleep, kLongestSleep));
        continue;
      }
      Threads::relax(spins);
      if (spins % 64 == 0) Threads::shared().keep_awake();
    }
  }

  bool answer_any() {
    const std::lock_guard<std::mutex> lock(mutex_);
    bool any = false;
    for (const Mailbox& mailbox : mailboxes_)
      if (mailbox.has(0)) answer(mailbox), any = true;
    return any;
  }

  void answer(const Mailbox& mailbox) {
    const ExpertLayer& own = layer(mailbox.letter(0).ticket);
    const int64_t rows = mailbox.letter(0).count, hidden = own.hidden();
    x_.resize(rows * hidden), chosen_.resize(rows * own.picks), weights_.resize(rows * own.picks);
    for (int64_t row = 0; row < rows; ++row) {
      for (int spins = 1; !mailbox.has(row); ++spins) {
        if (stopping_) return;  // The card has failed halfway.
        Threads::relax(spins);
      }
      Letter& letter = mailbox.letter(row);
      std::copy_n(mailbox.row(row), hidden, &x_[row * hidden]);
      std::copy_n(letter.chosen, own.picks, &chosen_[row * own.picks]);
      std::copy_n(letter.weights, own.picks, &weights_[row * own.picks]);
      letter.posted = 0;
    }
    const Clock::time_point start = Clock::now();
    own.run(x_.data(), chosen_.data(), weights_.data(), rows, x_.data());
    busy_seconds_ = busy_seconds_ + std::chrono::duration<double>(Clock::now() - start).count();
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(&x_[row * hidden], hidden, mailbox.row(row));
      __atomic_store_n(&mailbox.letter(row).answered, 1, __ATOMIC_SEQ_CST);
    }
  }

  std::mutex mutex_;
  std::deque<ExpertLayer> layers_;
  std::vector<Mailbox> mailboxes_;
  std::vector<float> x_, weights_;
  std::vector<int32_t> chosen_;
  std::atomic<double> busy_seconds_{0};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace farstage
