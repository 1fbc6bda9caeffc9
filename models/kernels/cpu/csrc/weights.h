// A stack of matrices, and how a panel's floats are read. `formats.py` defines the formats.
//
// A panel is two vectors of outputs. Each of its planes is stored input by input, and so streams from
// memory in one run.
#pragma once

#include "simd.h"

namespace farstage {

constexpr int kPanel = 2 * kWidth;
constexpr int kTileRows = kRegisters == 32 ? 10 : 6;
constexpr int kBlockInputs = 32;  // Quantised weights are decoded so many inputs at a time.
constexpr int64_t kPrefetchBytes = 4096;
// A product reads its codes and scales once. On Zen 5 they come a tenth sooner if they are fetched as non-temporal.
// SSE4A marks AMD's cores; on older ones and on Intel's it has not been measured.
#if defined(__AVX512F__) && defined(__SSE4A__)
constexpr int kCodesLocality = 0;
#else
constexpr int kCodesLocality = 2;
#endif

enum Kind : int64_t { kFloat32, kBfloat16, kFloat16, kFp8, kInteger, kTable, kGrid, kE8m0 };

// In the order in which they are passed.
enum Plane { kCodes, kHigh, kTops, kSigns, kScales, kMinimums, kZeros, kSubscales, kSubminimums, kCodebook, kPlanes };

struct Description {
  int64_t kind, inputs, outputs;
  int64_t present;  // A bit for each plane that it has.
  int64_t rounds;   // Whether its inputs may be rounded: to eight bits for integer codes, or to bfloat16.
  int64_t bits, zero, block, group, scale_kind;
  int64_t top_bits, divisor;  // Of a grid.
  int8_t table[16];
};

// A stack of matrices. Its panels are numbered through the whole stack.
struct Matrix : Description {
  const void* planes[kPlanes] = {};

  // `next()` gives the planes that the format has, in order.
  template <class Next>
  Matrix(const Description& description, Next next) : Description(description) {
    for (int plane = 0; plane < kPlanes; ++plane)
      if (present >> plane & 1) planes[plane] = next();
  }

  int64_t panels() const { return ceil_div(outputs, kPanel); }

  // Where a panel starts in a plane that has an entry for every `covers` inputs.
  template <class T>
  const T* at(Plane plane, int64_t panel, int64_t covers) const {
    return planes[plane] ? static_cast<const T*>(planes[plane]) + panel * (inputs / covers) * kPanel : nullptr;
  }
};

template <class T>
INLINE void load_panel(const T* from, Vec* to) {
  to[0] = load(from);
  to[1] = load(from + kWidth);
}

// Each word holds a column of the first vector in its low half and one of the second in its high half.
INLINE void load_panel(const Bfloat16* from, Vec* to) {
  const Words words = read<Words>(from);
  to[0] = (Vec)(words << 16);
  to[1] = (Vec)(words & 0xffff0000u);
}

// An E4M3 code's bits, moved to a float16's places, are its value over 256. That holds for subnormals too.
constexpr float kFp8Unit = 256;

// From the upper byte of each lane. The shift copies the sign into the exponent's top bit, and the mask clears it.
INLINE Shorts to_halves(Shorts codes) { return codes >> 1 & int16_t(0xbf80); }

// Asks for the memory some way past these `Count` words.
template <int Count>
INLINE void prefetch(const uint32_t* words, int64_t ahead = kPrefetchBytes) {
  UNROLL for (int line = 0; line < 4 * Count; line += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(words) + ahead + line, 0, kCodesLocality);
}

}  // namespace farstage
