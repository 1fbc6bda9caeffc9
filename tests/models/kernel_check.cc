// Holds the kernels against plain loops without JAX, so that they can run under an emulator.
#include <cstdio>
#include <random>

#ifdef WITH_TILE_MODEL
#include "tile_model.h"
#endif
#include "attention.h"
#include "delta.h"
#include "indexer.h"
#include "matmul.h"
#include "sampling.h"

using namespace farstage;

static std::mt19937 generator;
static int faults = 0;

// Values that bfloat16 holds exactly.
static std::vector<float> drawn(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 257) - 128) / 128.f;
  return values;
}

static void expect(const char* what, double ours, double right) {
  if (!(std::abs(ours - right) < 1e-4) && faults++ < 5) std::printf("%s: %g, not %g\n", what, ours, right);
}

template <class T>
void check_matmul() {
  const int rows = 13, inputs = 37, outputs = 21;
  const auto x = drawn(rows * inputs), matrix = drawn(outputs * inputs);
  std::vector<T> packed(round_up(outputs, kPanel) * inputs);
  for (int o = 0; o < outputs; ++o) {
    const int place = sizeof(T) == 4 ? o % kPanel : o % kWidth * 2 + o / kWidth % 2;
    for (int i = 0; i < inputs; ++i) narrow(matrix[o * inputs + i], &packed[(o / kPanel * inputs + i) * kPanel + place]);
  }
  std::vector<float> y(rows * outputs);
  matmul(x.data(), Matrix({sizeof(T) == 4 ? kFloat32 : kBfloat16, inputs, outputs, 1 << kCodes, 0, 8 * sizeof(T)}, [&] { return packed.data(); }), 0, rows, y.data());
  for (int n = 0; n < rows * outputs; ++n)
    expect("matmul", y[n], std::inner_product(&x[n / outputs * inputs], &x[n / outputs * inputs] + inputs,
                                              &matrix[n % outputs * inputs], 0.));
}

// One panel of four-bit codes, plain and by table, under a scale of one half and a subscale for each column.
void check_codes(Kind kind) {
  const int rows = 3, inputs = 32;
  const auto x = drawn(rows * inputs);
  std::vector<uint32_t> codes(inputs / 8 * kPanel);
  std::generate(codes.begin(), codes.end(), std::ref(generator));
  const std::vector<Half> scales(kPanel, Half(0x3800));
  std::vector<int8_t> subscales(kPanel);
  std::iota(subscales.begin(), subscales.end(), -3);
  const void *planes[] = {codes.data(), scales.data(), subscales.data()}, **next = planes;
  Description description{kind, inputs, kPanel, 1 << kCodes | 1 << kScales | 1 << kSubscales, 0, 4, 0, 32, 32, kFloat16};
  for (int code = 0; code < 16; ++code) description.table[code] = code * code - 112;
  const Matrix matrix(description, [&] { return *next++; });
  for (int count : {1, rows}) {
    std::vector<float> y(count * kPanel);
    matmul(x.data(), matrix, 0, count, y.data());
    for (int n = 0; n < count * kPanel; ++n) {
      double right = 0;
      for (int i = 0; i < inputs; ++i) {
        const int code = codes[i / 8 * kPanel + n % kPanel] >> (i % 4 * 8 + i % 8 / 4 * 4) & 15;
        right += x[n / kPanel * inputs + i] * (kind == kTable ? matrix.table[code] : code) * subscales[n % kPanel] / 2;
      }
      expect("codes", y[n], right);
    }
  }
}

// One block of E2M1 codes under any E4M3 subscales. Its inputs lose nothing by rounding.
void check_nvfp4() {
  const int inputs = 32;
  const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  std::vector<float> x = drawn(inputs), y(kPanel);
  for (float& value : x) value = std::round(value * 127);
  x[0] = 127;
  std::vector<uint32_t> codes(inputs / 8 * kPanel);
  std::vector<uint8_t> subscales(2 * kPanel);
  std::generate(codes.begin(), codes.end(), std::ref(generator));
  std::generate(subscales.begin(), subscales.end(), std::ref(generator));
  const std::vector<float> scales(kPanel, 0x1p-14f);
  for (int rounds : {0, 1}) {
    const void *planes[] = {codes.data(), scales.data(), subscales.data()}, **next = planes;
    Description description{kTable, inputs, kPanel, 1 << kCodes | 1 << kScales | 1 << kSubscales, rounds, 4, 0, inputs, 16, kFloat32};
    std::copy_n(doubled, 16, description.table);
    matmul(x.data(), Matrix(description, [&] { return *next++; }), 0, 1, y.data());
    for (int n = 0; n < kPanel; ++n) {
      double right = 0;
      for (int i = 0; i < inputs; ++i) {
        const int code = codes[i / 8 * kPanel + n] >> (i % 4 * 8 + i % 8 / 4 * 4) & 15;
        const int bits = subscales[i / 16 * kPanel + n], exponent = bits >> 3 & 15;
        const double size = std::ldexp((exponent ? 8 : 0) + bits % 8, std::max(exponent, 1) - 10);
        right += x[i] * doubled[code] * (bits & 128 ? -size : size) * scales[n];
      }
      expect("NVFP4", y[n], right);
    }
  }
}

// Inputs that are whole numbers, with 127 among them, lose nothing by rounding.
void check_rounded(int bits) {
  const int inputs = 32;
  std::vector<float> x = drawn(inputs), exact(kPanel), rounded(kPanel);
  for (float& value : x) value = std::round(value * 127);
  x[0] = 127;
  std::vector<uint32_t> codes(inputs / 4 * kPanel);
  std::generate(codes.begin(), codes.end(), std::ref(generator));
  const std::vector<Half> scales(kPanel, Half(0x3800));
  for (int rounds : {0, 1}) {
    const void *planes[] = {codes.data(), codes.data(), scales.data()}, **next = planes + (bits % 4 == 0);
    const int present = 1 << kCodes | 1 << kScales | (bits % 4 ? 1 << kHigh : 0);
    const Matrix matrix({kInteger, inputs, kPanel, present, rounds, bits, 1 << (bits - 1), 32, 0, kFloat16}, [&] { return *next++; });
    matmul(x.data(), matrix, 0, 1, (rounds ? rounded : exact).data());
  }
  for (int n = 0; n < kPanel; ++n) expect("rounded", rounded[n], exact[n]);
}

// Random codes, under a scale of one half and a subscale for each group.
struct RandomMatrix {
  std::vector<uint32_t> codes;
  std::vector<Half> scales;
  std::vector<int8_t> subscales;
  Description description;

  RandomMatrix(int bits, int64_t inputs, int64_t outputs)
      : codes(inputs * outputs / 4), scales(inputs * outputs / 32, Half(0x3800)), subscales(inputs * outputs / 16) {
    std::generate(codes.begin(), codes.end(), std::ref(generator));
    std::generate(subscales.begin(), subscales.end(), std::ref(generator));
    const int present = 1 << kCodes | 1 << kScales | 1 << kSubscales | (bits % 4 ? 1 << kHigh : 0);
    description = {kInteger, inputs, outputs, present, 1, bits, 1 << (bits - 1), 32, bits == 6 ? 16 : 32, kFloat16};
  }

  std::vector<float> times(const std::vector<float>& x) const {
    const void* planes[] = {codes.data(), codes.data(), scales.data(), subscales.data()};
    const void** next = planes + (description.bits % 4 == 0);
    const int64_t rows = x.size() / description.inputs;
    std::vector<float> y(rows * description.outputs);
    matmul(x.data(), Matrix(description, [&] { return *next++; }), 0, rows, y.data());
    return y;
  }
};

void check_matrix_unit() {
  for (int bits : {4, 6, 8}) {
    const RandomMatrix matrix(bits, 96, 2 * kPanel);
    for (int rows : {16, 37, 150}) {
      const auto x = drawn(rows * 96), right = matrix.times(x);
      uses_matrix_unit = true;
      expect("the matrix unit", matrix.times(x) == right, true);
      uses_matrix_unit = false;
    }
  }
}

// At Flash's dimensions and one row, with 16,000 tokens of context.
void check_many_threads() {
  constexpr int kThreads = 64, kContext = 16000, kHeads = 20, kSize = 576;
  const auto qkv = drawn((kHeads + 1) * kSize);
  std::vector<int16_t> codes(kContext * kSize);
  for (int16_t& code : codes) code = generator() % 2001 - 1000;
  std::vector<float> scales(kContext, 1e-3f), alone(kHeads * 512), together(alone);
  std::vector<int32_t> pages(kContext / kPage);
  std::iota(pages.begin(), pages.end(), 0);
  const int32_t position = kContext - 1, lane = 0, paged = kContext;
  const Rows row{1, &position, &lane, &paged, nullptr, pages.data(), 0, kContext / kPage};
  const auto most_tasks = [&](int threads, auto job) {
    std::vector<int64_t> counts;
    Threads::shared().resize(threads);
    Threads::task_counts = &counts;
    job();
    Threads::task_counts = nullptr;
    return *std::max_element(counts.begin(), counts.end());
  };
  const auto attend = [&](std::vector<float>& y) {
    const Heads heads{qkv.data(), nullptr, kHeads, 1, kHeads + 1, kSize, 0, .05f};
    attention(heads, Pool<int16_t>{codes.data(), scales.data(), 1, kSize, 512}, row, y.data());
  };
  most_tasks(1, [&] { attend(alone); });
  expect("attention's tasks", most_tasks(kThreads, [&] { attend(together); }), ceil_div(kContext, kShare));
  expect("attention on many threads", alone == together, true);
  const RandomMatrix projection(4, 32, 2048);
  expect("a product's tasks", most_tasks(kThreads, [&] { projection.times(drawn(32)); }) >= kThreads, true);

  int visits = 0;
  for (int id = 0; id < kThreads; ++id) Threads::for_victims(id, kThreads, [&](int) { ++visits; });
  expect("looks at other threads' tasks", visits, (kThreads - 1) * (1 + std::log2(kThreads)));
}

// One panel of IQ2_XXS's shape, with a codebook of our own, by both products.
void check_grid() {
  const int inputs = 64;
  std::vector<float> x = drawn(inputs), y(kPanel);
  for (float& value : x) value = std::round(value * 127);
  x[0] = x[32] = 127;
  std::vector<uint32_t> indexes(2 * kPanel), signs(2 * kPanel), codebook(256);
  for (auto* words : {&indexes, &signs, &codebook}) std::generate(words->begin(), words->end(), std::ref(generator));
  for (uint32_t& entry : codebook) entry &= 0x77777777;
  const std::vector<Half> scales(kPanel, Half(0x3800));
  const std::vector<uint8_t> subscales(kPanel, 0x21);
  for (int rounds : {0, 1}) {
    const void *planes[] = {indexes.data(), signs.data(), scales.data(), subscales.data(), codebook.data()}, **next = planes;
    const int present = 1 << kCodes | 1 << kSigns | 1 << kScales | 1 << kSubscales | 1 << kCodebook;
    Description description{kGrid, inputs, kPanel, present, rounds, 2, 0, inputs, 32, kFloat16, 0, 8};
    for (int code = 0; code < 16; ++code) description.table[code] = code < 8 ? code * 7 : (8 - code) * 7;
    matmul(x.data(), Matrix(description, [&] { return *next++; }), 0, 1, y.data());
    for (int n = 0; n < kPanel; ++n) {
      double right = 0;
      for (int i = 0; i < inputs; ++i) {
        const int octet = i % 32 / 8, nibble = i % 4 * 8 + i % 8 / 4 * 4;
        const int code = codebook[indexes[i / 32 * kPanel + n] >> 8 * octet & 255] >> nibble & 7;
        const int sign = signs[i / 32 * kPanel + n] >> (nibble + octet) & 1 ? -1 : 1;
        right += x[i] * code * 7 * sign * (i < 32 ? 3 : 5) / 16.;
      }
      expect("grid", y[n], right);
    }
  }
}

// Every finite FP8 code, one input at a time.
void check_fp8() {
  std::vector<uint8_t> codes(32 * kPanel);
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = i % 128 == 127 ? 0 : i;
  const std::vector<float> scales(kPanel, 2);
  const void *planes[] = {codes.data(), scales.data()}, **next = planes;
  const Matrix matrix({kFp8, 32, kPanel, 1 << kCodes | 1 << kScales, 0, 8, 0, 32}, [&] { return *next++; });
  std::vector<float> x(32 * 32), y(32 * kPanel);
  for (int i = 0; i < 32; ++i) x[33 * i] = 1;
  matmul(x.data(), matrix, 0, 32, y.data());
  for (int n = 0; n < 32 * kPanel; ++n) {
    const int input = n / kPanel, code = codes[(input / 2 * kPanel + n % kPanel) * 2 + input % 2], exponent = code >> 3 & 15;
    const double size = std::ldexp((code & 7) + (exponent ? 8 : 0), std::max(exponent, 1) - 10);
    expect("fp8", y[n], code < 128 ? 2 * size : -2 * size);
  }
}

template <class T>
void check_attention(bool by_slot = false) {
  const int count = 40, size = 22, width = 3 * size;
  const auto qkv = drawn(count * width);
  std::vector<int32_t> positions(count), lanes(count), paged(count), pages = {2, 0, 1};
  std::iota(positions.begin(), positions.end(), 0);
  std::iota(paged.begin(), paged.end(), 1);
  std::vector<T> codes(2 * 3 * kPage * size);
  std::vector<float> scales(2 * 3 * kPage), y(count * size);
  const Rows rows{count, positions.data(), lanes.data(), paged.data(), nullptr, pages.data(), 0, 3};
  attention(Heads{qkv.data(), nullptr, 1, 1, 3, size, 0, 1 / std::sqrt(float(size))}, Pool<T>{codes.data(), scales.data(), 1, size, 0, by_slot}, rows, y.data());
  for (int n = 0; n < count * size; ++n) {
    const float* query = &qkv[n / size * width];
    double total = 0, weighted = 0;
    for (int other = 0; other <= n / size; ++other) {
      const double weight = std::exp(std::inner_product(query, query + size, &qkv[other * width + size], 0.) / std::sqrt(size));
      total += weight, weighted += weight * qkv[other * width + 2 * size + n % size];
    }
    expect("attention", y[n], weighted / total);
  }
}

// Every third key is the one that all the queries look for, and the earliest of those win.
void check_indexer() {
  const int count = 40, size = 6, heads = 3, top_k = 5;
  std::vector<float> queries(count * heads * size), keys(count * (size + heads), 1), gain(size, 1), bias(size);
  for (int n = 0; n < count * heads; ++n) queries[n * size + 3] = 1;
  for (int row = 0; row < count; row += 3) keys[row * (size + heads) + 3] = 9;
  std::vector<int32_t> positions(count), lanes(count), paged(count), pages = {2, 0, 1}, blocks(count * top_k), lengths(count);
  std::iota(positions.begin(), positions.end(), 0);
  std::iota(paged.begin(), paged.end(), 1);
  std::vector<int16_t> codes(3 * kPage * size);
  std::vector<float> scales(3 * kPage);
  const Rows rows{count, positions.data(), lanes.data(), paged.data(), nullptr, pages.data(), 0, 3};
  const Index index{queries.data(), keys.data(), nullptr, gain.data(), bias.data(), nullptr, heads, size, size + heads, 0, top_k, 1, 1};
  Indexer(index, Pool<int16_t>{codes.data(), scales.data(), 1, size, size}, rows).run(blocks.data(), lengths.data());
  for (int n = 3 * top_k * top_k; n < count * top_k; ++n) expect("indexer", blocks[n], n % top_k * 3);
}

// One head with a convolution of two taps, through more rows than one run of the tape.
void check_delta_rule() {
  const int count = 20, size = 32, channels = 3 * size;
  const DeltaShape shape{1, 1, size, size, 2, true, false};
  const auto qkv = drawn(count * channels), decays = drawn(count * size), betas = drawn(count), gates = drawn(count * size);
  const auto taps = drawn(2 * channels), bias = drawn(size), gain = drawn(size);
  const float log_rate = 0;
  std::vector<float> state(shape.state_size()), y(count * size);
  std::vector<TapeEntry> tape;
  for (int row = 0; row < count; ++row) tape.push_back({row, -1, row ? 0 : kNoPlace, 0});
  delta_rule<Bfloat16>({shape, qkv.data(), decays.data(), betas.data(), gates.data(), taps.data(), &log_rate, bias.data(),
                        gain.data(), 1e-6f, -1, false, state.data(), nullptr, y.data()}, tape.data(), count);

  const auto logistic = [](double x) { return 1 / (1 + std::exp(-x)); };
  double matrix[size][size] = {};
  for (int row = 0; row < count; ++row) {
    double x[channels], output[size] = {};
    for (int i = 0; i < channels; ++i) {
      x[i] = qkv[row * channels + i] * taps[2 * i + 1] + (row ? qkv[(row - 1) * channels + i] * taps[2 * i] : 0);
      x[i] *= logistic(x[i]);
    }
    const double *q = x, *k = x + size, *v = x + 2 * size;
    const double q_length = std::sqrt(std::inner_product(q, k, q, 1e-6)), k_length = std::sqrt(std::inner_product(k, v, k, 1e-6));
    for (int j = 0; j < size; ++j) {
      double update = v[j];
      for (int i = 0; i < size; ++i)
        update -= k[i] / k_length * (matrix[i][j] *= std::exp(-logistic(decays[row * size + i] + bias[i])));
      for (int i = 0; i < size; ++i)
        output[j] += q[i] / q_length / std::sqrt(size) * (matrix[i][j] += k[i] / k_length * update * logistic(betas[row]));
    }
    const double rms = std::sqrt(std::inner_product(output, output + size, output, 0.) / size + 1e-6);
    for (int j = 0; j < size; ++j) expect("delta rule", y[row * size + j], output[j] / rms * gain[j] * logistic(gates[row * size + j]));
  }
}

void check_rowwise() {
  const int size = 19;
  const auto x = drawn(2 * size), scale = drawn(size);
  std::vector<float> y(size);
  rms_norm(x.data(), scale.data(), 1, size, 0, y.data());
  const double rms = std::sqrt(std::inner_product(&x[0], &x[size], &x[0], 0.) / size);
  for (int i = 0; i < size; ++i) expect("norm", y[i], x[i] / rms * scale[i]);
  swiglu(x.data(), x.data() + size, 2 * size, 1, size, {1, INFINITY, 0}, y.data());
  for (int i = 0; i < size; ++i) expect("swiglu", y[i], x[i] / (1 + std::exp(-x[i])) * x[size + i]);
  for (float value : {1e-7f, .3f, 1.f, 77.f}) expect("log", farstage::log(splat(value))[0], std::log(value));
}

// With an argument, it also runs on many threads.
int main(int arguments, char**) {
  Threads::shared().resize(3);
  check_matmul<float>(), check_matmul<Bfloat16>(), check_attention<float>(), check_attention<int16_t>(), check_rowwise();
  check_codes(kInteger), check_codes(kTable), check_grid(), check_fp8(), check_nvfp4(), check_attention<int16_t>(true), check_indexer();
  check_rounded(4), check_rounded(5), check_rounded(8), check_delta_rule();
  if (MatrixUnit<1>::request()) check_matrix_unit();
  if (arguments > 1) check_many_threads();
  if (!faults) std::printf("width %d, a matrix unit of %d rows: all agree\n", kWidth, MatrixUnit<1>::kRows);
  return faults > 0;
}
