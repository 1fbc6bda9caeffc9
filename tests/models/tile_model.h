// AMX's tiles as Intel's manual defines them, in software, with rows as wide as this processor's vectors.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>

#define MODELS_TILES

namespace farstage {

struct Tiles {
  struct State {
    bool is_configured;
    uint16_t row_bytes[16];
    uint8_t rows[16];
    uint8_t data[8][16][64];
  };
  static inline thread_local State state;

  static bool request() { return true; }
  static void release() { state.is_configured = false; }

  static void configure(const void* config) {
    const auto bytes = static_cast<const uint8_t*>(config);
    assert(bytes[0] == 1);
    for (int i = 1; i < 16; ++i) assert(bytes[i] == 0);
    std::memcpy(state.row_bytes, bytes + 16, 32);
    std::memcpy(state.rows, bytes + 48, 16);
    for (int i = 0; i < 16; ++i) assert(state.rows[i] <= (i < 8 ? 16 : 0) && state.row_bytes[i] <= (i < 8 ? 64 : 0));
    state.is_configured = true;
  }

  template <int Tile>
  static void load(const void* from, int64_t stride) {
    assert(state.is_configured);
    for (int row = 0; row < state.rows[Tile]; ++row)
      std::memcpy(state.data[Tile][row], static_cast<const char*>(from) + row * stride, state.row_bytes[Tile]);
  }

  template <int C, int A, int B>
  static void multiply(void* to, int64_t stride) {
    assert(state.rows[C] == state.rows[A] && state.row_bytes[A] == 4 * state.rows[B]);
    assert(state.row_bytes[C] == state.row_bytes[B]);
    for (int row = 0; row < state.rows[C]; ++row)
      for (int column = 0; column < state.row_bytes[C] / 4; ++column) {
        int32_t total = 0;
        for (int k = 0; k < state.row_bytes[A]; ++k)
          total += int8_t(state.data[A][row][k]) * state.data[B][k / 4][4 * column + k % 4];
        std::memcpy(static_cast<char*>(to) + row * stride + 4 * column, &total, 4);
      }
  }
};

}  // namespace farstage
