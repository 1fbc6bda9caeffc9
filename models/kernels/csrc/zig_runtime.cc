// The parts of zig's C++ runtime that our libraries call, as one unit. `zig.py` links it in place of the whole.
#define _LIBCPP_BUILDING_LIBRARY
#define _LIBCXXABI_BUILDING_LIBRARY
#define LIBCXX_BUILDING_LIBCXXABI
#define LIBCXXABI_NON_DEMANGLING_TERMINATE

// Definitions that are kept for old programs would clash with the headers' own, in one unit.
#include <__config>
#undef _LIBCPP_DEPRECATED_ABI_LEGACY_LIBRARY_DEFINITIONS_FOR_INLINE_FUNCTIONS

#include <libcxx/src/error_category.cpp>
#include <libcxx/src/memory.cpp>
#include <libcxx/src/algorithm.cpp>
#include <libcxx/src/call_once.cpp>
#include <libcxx/src/chrono.cpp>
#include <libcxx/src/condition_variable.cpp>
#include <libcxx/src/exception.cpp>
#include <libcxx/src/functional.cpp>
#include <libcxx/src/future.cpp>
#include <libcxx/src/hash.cpp>
#include <libcxx/src/ios.cpp>
#include <libcxx/src/ios.instantiations.cpp>
#include <libcxx/src/locale.cpp>
#include <libcxx/src/mutex.cpp>
#include <libcxx/src/new_helpers.cpp>
#include <libcxx/src/optional.cpp>
#include <libcxx/src/stdexcept.cpp>
#include <libcxx/src/string.cpp>
#include <libcxx/src/system_error.cpp>
#include <libcxx/src/thread.cpp>
#include <libcxx/src/variant.cpp>
#include <libcxx/src/vector.cpp>
#include <libcxx/src/verbose_abort.cpp>

#include <libcxxabi/src/abort_message.cpp>
#include <libcxxabi/src/cxa_aux_runtime.cpp>
#include <libcxxabi/src/cxa_default_handlers.cpp>
#include <libcxxabi/src/cxa_exception.cpp>
#include <libcxxabi/src/cxa_exception_storage.cpp>
#include <libcxxabi/src/cxa_guard.cpp>
#include <libcxxabi/src/cxa_handlers.cpp>
#include <libcxxabi/src/cxa_personality.cpp>
#include <libcxxabi/src/cxa_thread_atexit.cpp>
#include <libcxxabi/src/cxa_virtual.cpp>
#include <libcxxabi/src/fallback_malloc.cpp>
#include <libcxxabi/src/private_typeinfo.cpp>
#include <libcxxabi/src/stdlib_exception.cpp>
#include <libcxxabi/src/stdlib_new_delete.cpp>
#include <libcxxabi/src/stdlib_stdexcept.cpp>
#include <libcxxabi/src/stdlib_typeinfo.cpp>
