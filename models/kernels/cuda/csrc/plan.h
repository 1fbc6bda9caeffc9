// One call from XLA is a *plan*: a line of text for each launch, which `plan.py` writes. For example,
//
//   prepare_lines x=0+0 size=576 epsilon=1e-05 packed=3+0
//
// names a kernel and its arguments. A pointer is the number of a buffer, plus an offset in bytes. The operands are
// numbered first, then the results, and then the scratch buffers. Three lines launch nothing:
//
//   scratch at=3+1024 size=512   the next scratch buffer is this part of a result
//   fork                         the next launch goes on a side stream
//   join side_launch=0           later launches wait for that one
#pragma once

#include <atomic>
#include <mutex>
#include <sstream>
#include <vector>

#include "catalogue.h"

namespace farstage {

struct Launch {
  std::string kernel;
  Arguments arguments;
};

inline std::vector<Launch> parse_plan(std::string_view text) {
  std::vector<Launch> launches;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    Launch& launch = launches.emplace_back();
    words >> launch.kernel;
    for (std::string name; std::getline(words >> std::ws, name, '=');) {
      Value& value = launch.arguments[name];
      words >> value.number;
      if (words.peek() == '+') words >> value.offset;
    }
  }
  return launches;
}

// What the handler keeps from call to call. Any thread may use it.
class Runner {
 public:
  static Runner& shared() {
    static Runner runner;
    return runner;
  }

  // The kernels of another library, each with `suffix` after its name.
  void add(const Catalogue& kernels, const std::string& suffix) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto& [name, entry] : kernels) kernels_.emplace(name + suffix, entry);
  }

  // Returns what went wrong, or nothing.
  std::string run(std::string_view plan, Launcher& launcher, Buffers& buffers) {
    ++plans_run_;
    for (const Launch& launch : parsed(plan))
      if (const std::string fault = run(launch, launcher, buffers); !fault.empty()) return launch.kernel + ": " + fault;
    return "";
  }

  // In a step that is replayed from its graph, none is.
  int plans_run() const { return plans_run_; }

 private:
  Runner() : kernels_(own_kernels()) {}

  std::string run(const Launch& launch, Launcher& launcher, Buffers& buffers) {
    const Arguments& arguments = launch.arguments;
    if (launch.kernel == "fork") return launcher.fork();
    if (launch.kernel == "join") return launcher.join(arguments.at("side_launch").number);
    if (launch.kernel == "scratch") {
      const Value& at = arguments.at("at");
      buffers.push_back({buffers[at.number].data + at.offset, size_t(arguments.at("size").number), Space::kResult});
      launcher.on_new_buffer(buffers.back());
      return "";
    }
    const Entry* entry = find(launch.kernel);
    return entry ? entry->start(launcher, arguments, buffers) : "there is no such kernel";
  }

  const Entry* find(const std::string& kernel) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = kernels_.find(kernel);
    return found == kernels_.end() ? nullptr : &found->second;
  }

  // XLA runs a plan again whenever one of its buffers has moved.
  const std::vector<Launch>& parsed(std::string_view text) {
    const std::lock_guard<std::mutex> lock(mutex_);
    auto found = plans_.find(text);
    if (found == plans_.end()) found = plans_.emplace(text, parse_plan(text)).first;
    return found->second;
  }

  std::atomic<int> plans_run_{0};
  std::mutex mutex_;
  Catalogue kernels_;
  std::map<std::string, std::vector<Launch>, std::less<>> plans_;
};

}  // namespace farstage
