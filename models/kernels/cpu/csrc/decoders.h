// A weight format's decoder walks one panel's codes, a block of 32 inputs at a time. It has:
//
//   unpack(n, quads)  for vector n of the panel, the block's weights as unsigned bytes, four inputs to a word
//   next()            moves on to the next block
//   kBits             how many bits those bytes have
//   kOffset           what the decoder has added to make them unsigned
//   kGroups           how many subscales a block has
//   kSubscales        how they are stored
//
// A new format needs one such struct, and a line in `with_decoder`.
#pragma once

#include "factors.h"

namespace farstage {

constexpr int kQuads = kBlockInputs / 4;
constexpr uint32_t kEachByte = 0x01010101;

// A plane of words, of which a block takes `Count` for each output.
template <int Count>
class WordPlane {
 public:
  INLINE WordPlane(const Matrix& m, Plane plane, int64_t panel)
      : words_(m.at<uint32_t>(plane, panel, kBlockInputs / std::max(Count, 1))) {}

  INLINE Words word(int index, int n) const { return read<Words>(words_ + index * kPanel + n * kWidth); }

  INLINE void next() {
    prefetch<Count * kPanel>(words_, std::min<int64_t>(kPrefetchBytes, kPrefetchBytes * Count / 4));
    words_ += Count * kPanel;
  }

 private:
  const uint32_t* words_;
};

// Moves bit `from` of each byte to bit `to`.
INLINE Words move_bits(Words words, int from, int to) { return from < to ? words << (to - from) : words >> (from - to); }

// Codes as `formats.py` packs them: two, four or eight bits in one plane, and any more in a second.
template <int Bits>
class IntegerDecoder {
 public:
  static constexpr int kBits = Bits;
  static constexpr int kOffset = 0;
  static constexpr int kGroups = Bits == 2 || Bits == 3 || Bits == 6 ? 2 : 1;
  static constexpr Subscales kSubscales = Bits == 2 ? Subscales::kNibbles : Subscales::kBytes;

  INLINE IntegerDecoder(const Matrix& m, int64_t panel) : low_(m, kCodes, panel), high_(m, kHigh, panel) {}

  INLINE void unpack(int n, Words (&quads)[kQuads]) const {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      quads[quad] = low_.word(quad * kLowBits / 8, n) >> (quad * kLowBits % 8) & kEachByte * ((1 << kLowBits) - 1);
      if constexpr (kHighBits > 0) {
        const Words top = move_bits(high_.word(quad * kHighBits / 8, n), quad * kHighBits % 8, kLowBits);
        quads[quad] |= top & kEachByte * ((1 << Bits) - (1 << kLowBits));
      }
    }
  }

  INLINE void next() {
    low_.next();
    high_.next();
  }

 private:
  static constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2;
  static constexpr int kHighBits = Bits - kLowBits;
  WordPlane<kLowBits> low_;
  WordPlane<kHighBits> high_;
};

// The format's table as `look_up_bytes` takes it, with `offset` added to each entry.
INLINE Words table_of(const Matrix& m, int offset) {
  uint8_t bytes[sizeof(Words)];
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = m.table[i % 16] + offset;
  return read<Words>(bytes);
}

// With `Offset` added, each entry of the table has `Bits` bits.
template <int Bits, int Offset, int Groups, Subscales Form>
class TableDecoder : public IntegerDecoder<4> {
 public:
  static constexpr int kBits = Bits;
  static constexpr int kOffset = Offset;
  static constexpr int kGroups = Groups;
  static constexpr Subscales kSubscales = Form;

  INLINE TableDecoder(const Matrix& m, int64_t panel) : IntegerDecoder(m, panel), table_(table_of(m, kOffset)) {}

  INLINE void unpack(int n, Words (&quads)[kQuads]) const {
    IntegerDecoder::unpack(n, quads);
    UNROLL for (Words& quad : quads) quad = look_up_bytes(table_, quad);
  }

 private:
  Words table_;
};

// `grids.py` describes the planes. An index stands for `Width` weights.
template <int Width, int TopBits, bool Signed, int Groups>
class GridDecoder {
 public:
  static constexpr int kBits = 7;
  static constexpr int kOffset = 64;
  static constexpr int kGroups = Groups;
  static constexpr Subscales kSubscales = Subscales::kOddNibbles;

  INLINE GridDecoder(const Matrix& m, int64_t panel)
      : indexes_(m, kCodes, panel),
        signs_(m, kSigns, panel),
        tops_(m.at<Tops>(kTops, panel, kBlockInputs)),
        codebook_(static_cast<const uint32_t*>(m.planes[kCodebook])),
        table_(table_of(m, kOffset)) {}

  INLINE void unpack(int n, Words (&quads)[kQuads]) const {
    UNROLL for (int octet = 0; octet < kQuads / 2; ++octet) {
      Words codes = Width == 8 ? entry(octet, n) : entry(2 * octet, n) | entry(2 * octet + 1, n) << 4;
      if constexpr (Signed) codes |= signs_.word(0, n) << (3 - octet) & 0x88888888u;
      quads[2 * octet] = look_up_bytes(table_, codes & 15 * kEachByte);
      quads[2 * octet + 1] = look_up_bytes(table_, codes >> 4 & 15 * kEachByte);
    }
  }

  INLINE void next() {
    indexes_.next();
    signs_.next();
    if constexpr (TopBits > 0) {
      __builtin_prefetch(tops_ + 16 * kPanel, 0, 2);
      tops_ += kPanel;
    }
  }

 private:
  static constexpr int kIndexes = kBlockInputs / Width;
  using Tops = std::conditional_t<kIndexes * TopBits == 16, uint16_t, uint8_t>;

  INLINE Words entry(int place, int n) const {
    Words index = indexes_.word(place / 4, n) >> (place % 4 * 8) & 255;
    if constexpr (TopBits > 0)
      index |= move_bits(load_words(tops_ + n * kWidth), place * TopBits, 8) & ((1 << TopBits) - 1) << 8;
    return gather(codebook_, index);
  }

  WordPlane<kIndexes / 4> indexes_;
  WordPlane<Signed ? 1 : 0> signs_;
  const Tops* tops_;
  const uint32_t* codebook_;
  Words table_;
};

template <class Body>
void with_grid_decoder(const Matrix& m, int64_t panel, Body body) {
  if (m.bits == 1 && m.group == 32) return body(GridDecoder<8, 4, false, 1>(m, panel));  // IQ1_S
  if (m.bits == 1) return body(GridDecoder<8, 4, false, 2>(m, panel));                   // IQ1_M
  if (m.bits == 2 && !m.top_bits) return body(GridDecoder<8, 0, true, 1>(m, panel));     // IQ2_XXS
  if (m.bits == 2) return body(GridDecoder<8, 2, true, 2>(m, panel));                    // IQ2_XS and IQ2_S
  if (!m.top_bits) return body(GridDecoder<4, 0, true, 1>(m, panel));                    // IQ3_XXS
  body(GridDecoder<4, 1, true, 1>(m, panel));                                            // IQ3_S
}

// Calls `body` with the decoder of one panel of an integer, table or grid matrix.
template <class Body>
void with_decoder(const Matrix& m, int64_t panel, Body body) {
  if (m.kind == kGrid) return with_grid_decoder(m, panel, body);
  if (m.kind == kTable && m.group == 16) return body(TableDecoder<5, 12, 2, Subscales::kE4m3>(m, panel));  // NVFP4
  if (m.kind == kTable) return body(TableDecoder<8, 128, 1, Subscales::kBytes>(m, panel));
  if (m.bits == 8) return body(IntegerDecoder<8>(m, panel));
  if (m.bits == 6) return body(IntegerDecoder<6>(m, panel));
  if (m.bits == 5) return body(IntegerDecoder<5>(m, panel));
  if (m.bits == 4) return body(IntegerDecoder<4>(m, panel));
  if (m.bits == 3) return body(IntegerDecoder<3>(m, panel));
  body(IntegerDecoder<2>(m, panel));
}

template <class Decoder>
using FactorsOf = Factors<Decoder::kGroups, Decoder::kSubscales>;

// Calls use(input, two vectors of weights) for each input of a quantised panel, in order.
template <class Decoder, class Use>
INLINE void decode(Decoder codes, const Matrix& m, int64_t panel, Use use) {
  constexpr int kGroups = Decoder::kGroups;
  FactorsOf<Decoder> factors(m, panel, m.zero + Decoder::kOffset);
  for (int64_t first = 0, inputs = m.inputs; first < inputs; first += kBlockInputs, codes.next()) {
    Vec scale[kGroups][2];
    Vec shift[kGroups][2];
    factors.next(scale, shift);
    Words quads[2][kQuads];
    UNROLL for (int n = 0; n < 2; ++n) codes.unpack(n, quads[n]);
    _Pragma("GCC unroll 1") for (int quad = 0; quad < kQuads; ++quad) {
      const int group = quad * kGroups / kQuads;
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        Vec weights[2];
        UNROLL for (int n = 0; n < 2; ++n)
          weights[n] = fma(to_floats(quads[n][quad] >> 8 * byte & 255), scale[group][n], shift[group][n]);
        use(first + 4 * quad + byte, weights);
      }
    }
  }
}

}  // namespace farstage
