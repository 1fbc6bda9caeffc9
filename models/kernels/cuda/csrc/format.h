// The one format that a library of products is built for. `formats.py` defines formats, and writes these macros.
#pragma once

#include "activations.h"

namespace farstage {

constexpr int kPanel = 16;  // Outputs that a warp multiplies together.

enum class Kind { float32, bfloat16, float16, fp8, integer, table, grid, e8m0 };
enum Plane { kCodes, kHigh, kSigns, kTops, kScales, kMinimums, kZeros, kSubscales, kSubminimums, kPlanes };

constexpr Kind kKind = Kind::FORMAT_KIND;
constexpr Kind kScaleKind = Kind::FORMAT_SCALE_KIND;
constexpr int kGroup = FORMAT_GROUP;  // The inputs that share a subscale.
constexpr Kind kSubscaleKind = Kind::FORMAT_SUBSCALE_KIND;
constexpr int kSubscaleBits = FORMAT_SUBSCALE_BITS;

// What one output needs of a plane for one run, or zero if the format lacks the plane.
HOST_DEVICE constexpr int run_bytes(int plane) {
  constexpr int kBytes[kPlanes] = {FORMAT_CODES,    FORMAT_HIGH,  FORMAT_SIGNS,     FORMAT_TOPS,       FORMAT_SCALES,
                                   FORMAT_MINIMUMS, FORMAT_ZEROS, FORMAT_SUBSCALES, FORMAT_SUBMINIMUMS};
  return kBytes[plane];
}

// One layer's matrices. A plane is [members, panels, entries, 16 outputs]; `layouts.py` has the order within the last.
struct Weights {
  Ptr<const Words> codes, high, signs, tops, scales, minimums, zeros, subscales, subminimums;
  int inputs;
  int outputs;
  int zero;
  u32 blocks_per_run;                  // In units of 2^-31, rounded up.
  u32 table0, table1, table2, table3;  // Sixteen bytes: each entry of the format's table, plus 128.
  Ptr<const u32> codebook;             // Of a grid,
  float subscale_unit;                 // as is this.
  ARGUMENTS(codes, high, signs, tops, scales, minimums, zeros, subscales, subminimums, inputs, outputs, zero,
            blocks_per_run, table0, table1, table2, table3, codebook, subscale_unit)

  HOST_DEVICE int runs() const { return ceil_div(inputs, kRun); }
  HOST_DEVICE int chunks() const { return ceil_div(inputs, kChunk); }
  HOST_DEVICE int panels() const { return ceil_div(outputs, kPanel); }

  template <int kPlane>
  DEVICE Ptr<const Words> plane() const {
    const Ptr<const Words> all[kPlanes] = {codes, high, signs, tops, scales, minimums, zeros, subscales, subminimums};
    return all[kPlane];
  }

  // In units of 2^-31. An entry of a plane is all that a run needs of it, and some serve several runs.
  DEVICE u32 entries_per_run(int plane) const {
    if (plane == kScales || plane == kMinimums || plane == kZeros) return blocks_per_run;
    const bool serves_two = plane >= kSubscales && kSubscaleBits == 4 && kGroup == kRun;
    return serves_two ? 1u << 30 : 1u << 31;
  }
};

}  // namespace farstage
