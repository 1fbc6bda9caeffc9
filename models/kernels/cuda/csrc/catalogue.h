// The kernels of one shared library, by name, and how each gets its arguments. A source file that includes this
// defines `own_kernels`.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "kernel.h"
#ifdef __CUDACC__
#include "launch.h"
#else
#include "emulator/launch.h"
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace farstage {

struct Value {
  double number = 0;  // Or a buffer's number.
  int64_t offset = 0;
};

using Arguments = std::map<std::string, Value, std::less<>>;
using Buffers = std::deque<Buffer>;  // The emulator's pointers refer to them, so adding one must move no other.

// Fills in a kernel's fields.
class Binder {
 public:
  Binder(const Arguments& given, const Buffers& buffers) : given_(given), buffers_(buffers) {}

  template <class... Fields>
  void visit(std::string_view names, Fields&... fields) {
    (bind(take_name(names), fields), ...);
  }

  bool used_all() const { return used_ == given_.size(); }

 private:
  static std::string_view take_name(std::string_view& names) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + 2));
    return name;
  }

  const Value* find(std::string_view name) {
    const auto found = prefix_.empty() ? given_.find(name) : given_.find(prefix_ + std::string(name));
    if (found == given_.end()) return nullptr;
    ++used_;
    return &found->second;
  }

  template <class T>
  void bind(std::string_view name, Ptr<T>& field) {
    if (const Value* value = find(name)) field = pointer_into<T>(buffers_[size_t(value->number)], value->offset);
  }

  template <class T>
  void bind(std::string_view name, Prefixed<T>& field) {
    prefix_ = std::string(name) + ".";
    field.visit_arguments(*this);
    prefix_.clear();
  }

  template <class T>
  void bind(std::string_view name, T& field) {
    if constexpr (std::is_arithmetic_v<T>) {
      if (const Value* value = find(name)) field = T(value->number);
    } else {
      field.visit_arguments(*this);
    }
  }

  const Arguments& given_;
  const Buffers& buffers_;
  std::string prefix_;
  size_t used_ = 0;
};

// Each returns what went wrong, or nothing.
struct Entry {
  std::string (*load)();
  std::string (*start)(Launcher&, const Arguments&, const Buffers&);
};

using Catalogue = std::map<std::string, Entry>;

template <class Kernel>
std::string start(Launcher& launcher, const Arguments& arguments, const Buffers& buffers) {
  Kernel kernel{};
  Binder binder(arguments, buffers);
  kernel.visit_arguments(binder);
  return binder.used_all() ? launcher.launch(kernel) : "it was given an argument that it does not have";
}

template <class Kernel>
constexpr Entry entry_of = {Launcher::load<Kernel>, start<Kernel>};

const Catalogue& own_kernels();

}  // namespace farstage

EXPORT const farstage::Catalogue* farstage_catalogue() { return &farstage::own_kernels(); }

// Loads every kernel on one device. Returns what went wrong, or an empty string.
EXPORT const char* farstage_load_kernels(int ordinal) {
  thread_local std::string fault;
  fault = farstage::on_device(ordinal, []() -> std::string {
    for (const auto& [name, entry] : farstage::own_kernels())
      if (const std::string own = entry.load(); !own.empty()) return name + ": " + own;
    return "";
  });
  return fault.c_str();
}
