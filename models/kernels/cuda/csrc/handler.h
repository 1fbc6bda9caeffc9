// The one XLA handler, which runs a plan.
#pragma once

#include "plan.h"
#include "xla/ffi/api/ffi.h"

namespace farstage {

namespace ffi = xla::ffi;

inline ffi::Error run_plan(Launcher& launcher, ffi::RemainingArgs operands, ffi::RemainingRets results,
                           std::string_view plan) {
  Buffers buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ffi::AnyBuffer operand = *operands.get<ffi::AnyBuffer>(i);
    buffers.push_back({static_cast<char*>(operand.untyped_data()), operand.size_bytes(), Space::kOperand});
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    const Buffer buffer{static_cast<char*>(result.untyped_data()), result.size_bytes(), Space::kResult};
    const auto is_same = [&](const Buffer& other) { return other.data == buffer.data; };
    if (std::none_of(buffers.begin(), buffers.end(), is_same)) launcher.on_new_buffer(buffer);
    buffers.push_back(buffer);
  }
  const std::string fault = Runner::shared().run(plan, launcher, buffers);
  return fault.empty() ? ffi::Error::Success() : ffi::Error::Internal(fault);
}

#ifdef __CUDACC__
inline ffi::Error handle(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         std::string_view plan, bool overlap) {
  Launcher launcher(stream, overlap);
  return run_plan(launcher, operands, results, plan);
}
#define BINDING xla::ffi::Ffi::Bind().Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
#else
inline ffi::Error handle(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view plan, bool) {
  Launcher launcher;
  return run_plan(launcher, operands, results, plan);
}
#define BINDING xla::ffi::Ffi::Bind()
#endif

}  // namespace farstage

EXPORT int farstage_plans_run() { return farstage::Runner::shared().plans_run(); }

EXPORT void farstage_add_kernels(const farstage::Catalogue* kernels, const char* suffix) {
  farstage::Runner::shared().add(*kernels, suffix);
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    farstage_run_plan, farstage::handle,
    BINDING.RemainingArgs().RemainingRets().Attr<std::string_view>("plan").Attr<bool>("overlap"),
    {xla::ffi::Traits::kCmdBufferCompatible});
#pragma GCC visibility pop
