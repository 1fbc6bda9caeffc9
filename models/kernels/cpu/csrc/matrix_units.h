// Dot products of bytes for several rows at once: Intel's AMX, and Arm's i8mm. They are exact, and so change no bit.
#pragma once

#include <atomic>

#include "decoders.h"

#if defined(__AMX_INT8__) && defined(__AVX512VNNI__) && defined(__linux__) && !defined(MODELS_TILES)
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_TILES
#endif

namespace farstage {

constexpr int kRunRows = 64;  // That a task multiplies by one panel. Their inputs stay in L2 for the next panel.

// Of one block of inputs: [group][vector of the panel][row].
template <int Groups>
using BlockProducts = Ints[Groups][2][kRunRows];

// `setup.py` turns it on, if it gives the same bits sooner on this processor.
inline std::atomic<bool> uses_matrix_unit{false};

#if defined(HAS_TILES)
// GCC 12's intrinsics do not say that they read memory, and it drops the stores before them.
struct Tiles {
  static bool request() { return syscall(SYS_arch_prctl, /* ARCH_REQ_XCOMP_PERM */ 0x1023, /* XTILEDATA */ 18) == 0; }
  static INLINE void configure(const void* config) { __asm__ volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }
  static INLINE void release() { __asm__ volatile("tilerelease"); }

  template <int Tile>
  static INLINE void load(const void* from, int64_t stride) {
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
  }

  // Stores the product of signed and unsigned bytes.
  template <int Sums, int Signed, int Unsigned>
  static INLINE void multiply(void* to, int64_t stride) {
    __asm__ volatile("tilezero %%tmm%c2; tdpbsud %%tmm%c4, %%tmm%c3, %%tmm%c2; tilestored %%tmm%c2, (%0,%1,1)"
                     :
                     : "r"(to), "r"(stride), "i"(Sums), "i"(Signed), "i"(Unsigned)
                     : "memory");
  }
};
#endif

#if defined(HAS_TILES) || defined(MODELS_TILES)
// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 the panel's two vectors.
template <int Groups>
class MatrixUnit {
 public:
  static constexpr int kRows = 16;
  static bool request() { return Tiles::request(); }

  MatrixUnit() {
    Config config;
    for (int tile = 0; tile < 8; ++tile) {
      config.rows[tile] = tile < 6 ? kRows : kGroupQuads;
      config.row_bytes[tile] = tile == 4 || tile == 5 ? 4 * kGroupQuads : sizeof(Words);
    }
    Tiles::configure(&config);
  }
  ~MatrixUnit() { Tiles::release(); }

  template <int Bits>
  INLINE void multiply(const Words (&quads)[2][kQuads], const int8_t* x, int64_t stride, int64_t rows,
                       BlockProducts<Groups>& out) const {
    for (int group = 0; group < Groups; ++group, x += 4 * kGroupQuads) {
      Tiles::load<6>(&quads[0][group * kGroupQuads], sizeof(Words));
      Tiles::load<7>(&quads[1][group * kGroupQuads], sizeof(Words));
      for (int64_t row = 0; row < rows; row += kRows) {
        if (row / kRows % 2) multiply_rows<1>(x + row * stride, stride, &out[group][0][row], &out[group][1][row]);
        else multiply_rows<0>(x + row * stride, stride, &out[group][0][row], &out[group][1][row]);
      }
    }
  }

 private:
  static constexpr int kGroupQuads = kQuads / Groups;

  struct alignas(64) Config {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  // Tiles are not renamed, so neighbouring rows take turns at two sets.
  template <int Turn>
  static INLINE void multiply_rows(const int8_t* x, int64_t stride, Ints* first, Ints* second) {
    Tiles::load<4 + Turn>(x, stride);
    Tiles::multiply<2 * Turn, 4 + Turn, 6>(first, sizeof(Ints));
    Tiles::multiply<2 * Turn + 1, 4 + Turn, 7>(second, sizeof(Ints));
  }
};
#elif defined(__ARM_FEATURE_MATMUL_INT8)
// `smmla` multiplies two rows of eight inputs by two outputs.
template <int Groups>
struct MatrixUnit {
  static constexpr int kRows = 2;
  static bool request() { return true; }

  template <int Bits>
  INLINE void multiply(const Words (&quads)[2][kQuads], const int8_t* x, int64_t stride, int64_t rows,
                       BlockProducts<Groups>& out) const {
    constexpr int kOctets = kQuads / 2;
    int8x16_t weights[2][kOctets][2];
    UNROLL for (int n = 0; n < 2; ++n)
      UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        const uint32_t centre = Bits == 8 ? 0x80808080u : 0;  // As in `dot`.
        const auto low = (uint32x4_t)(quads[n][2 * octet] ^ centre), high = (uint32x4_t)(quads[n][2 * octet + 1] ^ centre);
        weights[n][octet][0] = (int8x16_t)vzip1q_u32(low, high);
        weights[n][octet][1] = (int8x16_t)vzip2q_u32(low, high);
      }
    for (int64_t row = 0; row < rows; row += kRows, x += kRows * stride) {
      int32x4_t sums[Groups][2][2] = {};
      UNROLL for (int octet = 0; octet < kOctets; ++octet) {
        const int8x16_t inputs = vcombine_s8(vld1_s8(x + 8 * octet), vld1_s8(x + stride + 8 * octet));
        UNROLL for (int i = 0; i < 4; ++i) {
          int32x4_t& own = sums[octet * Groups / kOctets][i / 2][i % 2];
          own = vmmlaq_s32(own, inputs, weights[i / 2][octet][i % 2]);
        }
      }
      UNROLL for (int i = 0; i < 2 * Groups; ++i) {
        const auto low = (int64x2_t)sums[i / 2][i % 2][0], high = (int64x2_t)sums[i / 2][i % 2][1];
        out[i / 2][i % 2][row] = (Ints)vzip1q_s64(low, high);
        out[i / 2][i % 2][row + 1] = (Ints)vzip2q_s64(low, high);
      }
    }
  }
};
#else
template <int Groups>
struct MatrixUnit {
  static constexpr int kRows = 0;
  static bool request() { return false; }
};
#endif

}  // namespace farstage
