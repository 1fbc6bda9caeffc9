// One layer's KV. A *line* is one position's key or value for one head, and is kept as codes and a scale.
//
// A page stores each head's lines as [feature][slot]; or as [slot][feature], for sparse attention, which reads single
// lines. A latent pool has no values: the last features of its keys serve.
// Codes are always finite, and a line that is not has a scale of NaN. So a weight of zero hides any stale slot.
#pragma once

#include "rows.h"
#include "simd.h"

namespace farstage {

// Sixteen-bit codes have this norm, so that no dot product of two lines can overflow. Typical features then get eleven
// to thirteen bits, where bfloat16 has eight.
constexpr float kCodesNorm = 32700;

// Replaces a line by the values of its codes, and returns its scale. It has room for a whole number of vectors.
template <class T>
float encode(float* line, int64_t size) {
  std::fill(line + size, line + round_up(size, kWidth), 0.f);
  Vec squares = {}, tops = {};
  for (int64_t i = 0; i < size; i += kWidth) {
    const Vec x = load(line + i);
    squares = fma(x, x, squares);
    tops = max(tops, max(x, -x));
  }
  const float norm = std::sqrt(sum(squares) + 1e-30f);
  if (!std::isfinite(norm)) return std::fill_n(line, size, 0.f), NAN;
  if (std::is_same_v<T, float>) return 1;
  const float scale = std::is_same_v<T, int8_t> ? std::max(largest(tops), 1e-30f) / 127 : norm / kCodesNorm;
  for (int64_t i = 0; i < size; i += kWidth) store(line + i, load(line + i) * (1 / scale) + kRounder - kRounder);
  return scale;
}

template <class T>
struct Lines {  // Of one page and one head.
  T* codes;
  float* scales;

  void copy_line(int64_t size, int slot, const Lines& to, int to_slot) const {
    for (int64_t d = 0; d < size; ++d) to.codes[d * kPage + to_slot] = codes[d * kPage + slot];
    to.scales[to_slot] = scales[slot];
  }
};

INLINE Words low_halves(const int16_t* from) { return load_words(reinterpret_cast<const uint16_t*>(from)); }
INLINE Words low_halves(const int8_t* from) { return (Words)load_ints(from) & 0xffff; }

// A page of keys as [word][slot], where a word has neighbouring features. Floats are like that already.
inline const float* pack_keys(const float* from, int64_t, float*) { return from; }

template <class T>
const int16_t* pack_keys(const T* from, int64_t size, int16_t* to) {
  for (int64_t d = 0; d < size; d += 2) {
    const T* second = from + std::min(d + 1, size - 1) * kPage;  // Past an odd size, a query has zero.
    UNROLL for (int slot = 0; slot < kPage; slot += kWidth) {
      const Words both = low_halves(from + d * kPage + slot) | low_halves(second + slot) << 16;
      std::memcpy(to + d * kPage + 2 * slot, &both, sizeof both);
    }
  }
  return to;
}

template <class Vector>
void grow(Vector& vector, size_t size) {
  vector.resize(std::max(vector.size(), size));
}

template <class T>
struct Pool {
  T* codes;
  float* scales;
  int64_t heads, size, latent = 0;
  bool by_slot = false;

  int64_t value_size() const { return latent ? latent : size; }
  int64_t kinds() const { return latent ? 1 : 2; }  // Of line, for each head.

  Lines<T> lines(int64_t page, int64_t head, bool of_values) const {
    const int64_t entry = (page * heads + head) * kinds() + (of_values && !latent);
    return {codes + entry * size * kPage, scales + entry * kPage};
  }

  // It overwrites `line`, as `encode` does.
  void keep(float* line, int64_t slot, int64_t head, bool is_value) const {
    const Lines<T> to = lines(slot / kPage, head, is_value);
    to.scales[slot % kPage] = encode<T>(line, size);
    if (by_slot) std::copy_n(line, size, to.codes + slot % kPage * size);
    else for (int64_t d = 0; d < size; ++d) to.codes[d * kPage + slot % kPage] = T(line[d]);
  }
};

}  // namespace farstage
