// Hands XLA's buffers to the kernels. Every handler's first argument is the number of live rows;
// the rows past it are padding, which is neither read nor written.
#include "attention.h"
#include "delta.h"
#include "indexer.h"
#include "matmul.h"
#include "moves.h"
#include "offload.h"
#include "sampling.h"
#include "streams.h"
#include "xla/ffi/api/ffi.h"

namespace farstage {
namespace {

namespace ffi = xla::ffi;

// A call's buffers and attributes. The Python side of each kernel fixes their order and types.
struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;

  ffi::AnyBuffer argument(int index) const { return *arguments.get<ffi::AnyBuffer>(index); }
  ffi::AnyBuffer result(int index) const { return **results.get<ffi::AnyBuffer>(index); }
  template <class T = float>
  const T* in(int index) const { return static_cast<const T*>(argument(index).untyped_data()); }
  template <class T = float>
  T* out(int index) const { return static_cast<T*>(result(index).untyped_data()); }
  template <class T>
  T attribute(const char* name) const { return *attributes.get<T>(name); }
  int64_t live() const { return *in<int32_t>(0); }

  // Arguments 1 to 5, for the kernels that read a row's context.
  Rows rows() const {
    return {live(), in<int32_t>(1), in<int32_t>(2), in<int32_t>(3), in<int32_t>(4), in<int32_t>(5),
            argument(4).dimensions()[1], argument(5).dimensions()[1]};
  }

  // Calls `body` with a value of the type in which an argument is stored.
  template <class Body>
  void with_storage(int index, Body body) const {
    if (argument(index).element_type() == ffi::F32) body(float{});
    else if (argument(index).element_type() == ffi::S8) body(int8_t{});
    else body(int16_t{});
  }

  // The matrix whose planes are the arguments from `index` on.
  Matrix matrix(int index) const {
    const auto description = read<Description>(attribute<ffi::Span<const int64_t>>("matrix").begin());
    return Matrix(description, [&] { return argument(index++).untyped_data(); });
  }
};

int64_t size(ffi::AnyBuffer buffer, int axis) {
  const auto shape = buffer.dimensions();
  return shape[axis < 0 ? shape.size() + axis : axis];
}

// How many vectors, each as long as the last axis, the live rows hold.
int64_t live_vectors(const Call& call, ffi::AnyBuffer buffer) {
  return call.live() * (buffer.element_count() / size(buffer, 0) / size(buffer, -1));
}

void call_matmul(const Call& call) { matmul(call.in(1), call.matrix(3), *call.in<int32_t>(2), call.live(), call.out(0)); }

void call_grouped_matmul(const Call& call) {
  const int64_t picks = size(call.argument(3), 1), sharing = picks / size(call.argument(1), 1);
  grouped_matmul(call.in(1), call.matrix(4), *call.in<int32_t>(2), call.in<int32_t>(3), call.live() * picks, sharing,
                 call.out(0));
}

void call_rms_norm(const Call& call) {
  const auto y = call.result(0);
  rms_norm(call.in(1), call.in(2), live_vectors(call, y), size(y, -1), call.attribute<float>("epsilon"), call.out(0));
}

void call_swiglu(const Call& call) {
  const int64_t width = size(call.result(0), -1);
  const auto gating = read<Gating>(call.attribute<ffi::Span<const float>>("gating").begin());
  swiglu(call.in(1), call.in(1) + width, 2 * width, live_vectors(call, call.result(0)), width, gating, call.out(0));
}

void call_gate(const Call& call) {
  gate(call.in(1), call.in(2), size(call.argument(2), 1) == 1, call.arguments.size() > 3 ? call.in(3) : nullptr,
       call.live(), size(call.result(0), 1), call.out(0));
}

void call_read_streams(const Call& call) {
  const int64_t hidden = size(call.result(0), 1);
  const HyperConnection connection{call.in(3), call.in(4), size(call.argument(1), 1) / hidden,
                                   call.attribute<int64_t>("iterations"), call.attribute<float>("epsilon"),
                                   call.attribute<float>("norm_epsilon")};
  read_streams(call.in(1), call.in(2), connection, call.live(), hidden, call.out(0), call.out(1));
}

void call_write_streams(const Call& call) {
  const int64_t hidden = size(call.argument(2), 1);
  write_streams(call.in(1), call.in(2), call.in(3), call.live(), size(call.argument(1), 1) / hidden, hidden, call.out(0));
}

// Its first argument counts the tape's entries, and not the rows.
template <class Stored>
void run_tape(const Call& call) {
  const auto shape = read<DeltaShape>(call.attribute<ffi::Span<const int64_t>>("shape").begin());
  const auto of_layer = [&](int result, auto* data) {
    return data + *call.in<int32_t>(2) * (call.result(result).element_count() / call.attribute<int64_t>("layers"));
  };
  const DeltaLayer<Stored> layer{shape, call.in(3), call.in(4), call.in(5), call.in(6),
                                 call.in(7), call.in(8), call.in(9), call.in(10),
                                 call.attribute<float>("epsilon"), call.attribute<float>("lower_bound"),
                                 call.attribute<bool>("silu_gate"),
                                 of_layer(1, call.out(1)), of_layer(2, call.out<Stored>(2)), call.out(0)};
  delta_rule(layer, call.in<TapeEntry>(1), call.live());
}

void call_delta_rule(const Call& call) {
  if (call.result(2).element_type() == ffi::F32) run_tape<float>(call);
  else run_tape<Bfloat16>(call);
}

void call_cos_sin(const Call& call) {
  cos_sin(call.in<int32_t>(1), call.in(2), call.live(), size(call.argument(2), 0), call.out(0));
}

void call_route(const Call& call) {
  const Routing routing{size(call.argument(1), 1), size(call.result(0), 1), call.attribute<bool>("normalise"),
                        call.attribute<float>("scale")};
  const float* bias = call.arguments.size() > 2 ? call.in(2) : nullptr;
  route(call.in(1), bias, call.live(), routing, call.out<int32_t>(0), call.out(1));
}

void call_mix(const Call& call) {
  mix(call.in(1), call.in(2), call.live(), size(call.argument(1), 1), size(call.argument(1), 2), call.out(0));
}

// The layer's part of the pool, whose results alias its arguments.
template <class T>
Pool<T> pool_of(const Call& call, int64_t latent, bool by_slot) {
  const int64_t entries = size(call.result(1), 1), head_size = size(call.result(1), by_slot ? 3 : 2);
  const int64_t skipped = *call.in<int32_t>(8) * entries * kPage;
  return {call.out<T>(1) + skipped * head_size, call.out(2) + skipped, latent ? entries : entries / 2, head_size, latent,
          by_slot};
}

void attend(const Call& call, bool by_slot) {
  call.with_storage(9, [&](auto type) {
    const auto pool = pool_of<decltype(type)>(call, call.attribute<int64_t>("latent"), by_slot);
    const int64_t all_heads = size(call.argument(6), 1) / pool.size, block = call.attribute<int64_t>("block");
    const Heads heads{call.in(6), call.in(7), all_heads - pool.heads * pool.kinds(), pool.heads, all_heads, pool.size,
                      size(call.argument(7), -1), call.attribute<float>("scale")};
    Rows rows = call.rows();
    if (block)
      rows.selection = {call.in<int32_t>(11), call.in<int32_t>(12), size(call.argument(11), 1),
                        size(call.argument(11), 2), block};
    else if (call.arguments.size() > 11) rows.first_visible = call.in<int32_t>(11);
    attention(heads, pool, rows, call.out(0));
  });
}

void call_attention(const Call& call) { attend(call, false); }
void call_sparse_attention(const Call& call) { attend(call, true); }

void call_select(const Call& call) {
  call.with_storage(9, [&](auto type) {
    const int64_t key_size = size(call.argument(12), 0);
    const Index index{call.in(6), call.in(11), call.in(7), call.in(12), call.in(13), call.in(14),
                      size(call.argument(6), 1) / key_size, key_size, size(call.argument(11), 1),
                      size(call.argument(7), -1), call.attribute<int64_t>("top_k"), call.attribute<int64_t>("pool"),
                      call.attribute<int64_t>("block"), call.attribute<int64_t>("local"), call.attribute<float>("epsilon"),
                      call.attribute<bool>("by_head"), call.attribute<bool>("centred"), call.attribute<bool>("interleaved")};
    Rows rows = call.rows();
    if (call.arguments.size() > 15) rows.first_visible = call.in<int32_t>(15);
    const auto pool = pool_of<decltype(type)>(call, key_size, false);
    Indexer(index, pool, rows).run(call.out<int32_t>(0), call.out<int32_t>(3));
  });
}

void call_move(const Call& call) {
  const int64_t layers = call.attribute<int64_t>("layers");
  const int64_t pages = call.attribute<int64_t>("pages");
  const int64_t runs = call.attribute<int64_t>("runs");
  const int64_t run_bytes = call.result(0).size_bytes() / (layers * pages * runs * kPage);
  move_slots({call.out<char>(0), layers, pages, runs, run_bytes}, call.in<int32_t>(1), call.live());
}

void call_sample(const Call& call) {
  const Sampler sampler{call.in<Settings>(7), call.in<int32_t>(8), call.in(9), call.in<int32_t>(10),
                        call.arguments.size() > 11 ? call.in<uint32_t>(11) : nullptr,
                        size(call.argument(6), 1), size(call.argument(8), 1), size(call.result(2), 1)};
  const Sampled sampled{call.out<int32_t>(0), call.out<int32_t>(2), call.out(1), call.out(3), call.out(4),
                        call.out<int32_t>(5), call.out(6), call.out<int32_t>(7)};
  sample(call.in(6), call.rows(), sampler, sampled);
}

template <void (*Kernel)(const Call&)>
ffi::Error handle(ffi::RemainingArgs arguments, ffi::RemainingRets results, ffi::Dictionary attributes) {
  Kernel({arguments, results, attributes});
  return ffi::Error::Success();
}

}  // namespace
}  // namespace farstage

#pragma GCC visibility push(default)

#define EXPORT(name)                                                                    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(farstage_##name, farstage::handle<farstage::call_##name>, \
                                xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs())

EXPORT(matmul);
EXPORT(grouped_matmul);
EXPORT(rms_norm);
EXPORT(swiglu);
EXPORT(gate);
EXPORT(read_streams);
EXPORT(write_streams);
EXPORT(delta_rule);
EXPORT(cos_sin);
EXPORT(route);
EXPORT(mix);
EXPORT(attention);
EXPORT(sparse_attention);
EXPORT(select);
EXPORT(move);
EXPORT(sample);

extern "C" void farstage_multiply_groups(const farstage::Description* description, const void* const* planes,
                                         const float* x, const int32_t* members, float* y, int picks, int sharing) {
  farstage::grouped_matmul(x, farstage::Matrix(*description, [&] { return *planes++; }), 0, members, picks, sharing, y);
}

extern "C" farstage::ExpertServer* farstage_open_experts() { return new farstage::ExpertServer; }
extern "C" void farstage_close_experts(farstage::ExpertServer* server) { delete server; }
extern "C" double farstage_experts_busy_seconds(const farstage::ExpertServer* server) { return server->busy_seconds(); }

extern "C" void farstage_add_expert_layer(farstage::ExpertServer* server, const farstage::Description* descriptions,
                                          const void* const* planes, const farstage::Gating* gating, int matrices,
                                          int first, int picks) {
  farstage::ExpertLayer layer{{}, first, picks, *gating};
  for (int i = 0; i < matrices; ++i) layer.matrices.emplace_back(descriptions[i], [&] { return *planes++; });
  server->add_layer(std::move(layer));
}

extern "C" void farstage_add_mailbox(farstage::ExpertServer* server, char* letters, int letter_bytes) {
  server->add_mailbox(letters, letter_bytes);
}

extern "C" void farstage_run_experts(const farstage::ExpertServer* server, const float* x, const int32_t* chosen,
                                     const float* weights, float* y, int layer, int rows) {
  server->layer(layer).run(x, chosen, weights, rows, y);
}

extern "C" void farstage_stream(const float* data, int64_t count) {
  using namespace farstage;
  constexpr int64_t kRun = 1 << 16;
  parallel(count / kRun, [&](int64_t task) {
    Words seen = {};
    for (const float *at = data + task * kRun, *end = at + kRun; at < end; at += 16) {
      __builtin_prefetch(at + kPrefetchBytes / sizeof(float), 0, 2);
      seen |= read<Words>(at);
    }
    [[maybe_unused]] volatile uint32_t kept = seen[0];
  });
}

extern "C" void farstage_evict(const float* data, int64_t count) {
  constexpr int64_t kRun = 1 << 16;
  farstage::parallel(count / kRun, [&](int64_t task) {
    for (const float *at = data + task * kRun, *end = at + kRun; at < end; at += 16) farstage::evict(at);
  });
}

// Returns whether it is now in use.
extern "C" bool farstage_use_matrix_unit(bool wanted) {
  return farstage::uses_matrix_unit = wanted && farstage::kRounds && farstage::MatrixUnit<1>::request();
}

extern "C" int farstage_vector_width() { return farstage::kWidth; }
extern "C" void farstage_set_threads(int count) { farstage::Threads::shared().resize(count); }

#pragma GCC visibility pop
