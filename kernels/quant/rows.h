// Rows of 16-bit values on their way to fewer bits. Queries and keys go the same way, so they
// agree.
//
// A wave holds kMmaSize rows, as the B operand of an MFMA. A row's channels come in groups of 32,
// and each of its lanes holds a run of kLaneValues in every group.
#pragma once

#ifdef __gfx950__
#include "gfx950/hadamard.h"
#else
#include "gfx942/hadamard.h"
#endif
#include "quant/formats.h"

namespace wavepair {

constexpr int kGroupChannels = 32;
constexpr int kLaneValues = kGroupChannels * kMmaSize / kLanes;
constexpr int kLaneChunks = kLaneValues / 8;  // of 16 bytes

using RawGroup = u32x4[kLaneChunks];  // 16-bit values, as loaded
using WideGroup = Vector<float, kLaneValues>;

template <int kHeadDim>
using RawRow = RawGroup[kHeadDim / kGroupChannels];
template <int kHeadDim>
using WideRow = WideGroup[kHeadDim / kGroupChannels];

// The first of the lane's channels in a group.
DEVICE u32 first_channel(const Lane& lane) { return lane.id / kMmaSize * kLaneValues; }

template <int kGroups>
DEVICE void load_row(const Lane& lane, u64 address, RawGroup (&raw)[kGroups]) {
  const auto* chunks = (const Global<u32x4>*)address + first_channel(lane) / 8;
  UNROLL for (int group = 0; group < kGroups; ++group) {
    UNROLL for (int i = 0; i < kLaneChunks; ++i) raw[group][i] = chunks[4 * group + i];
  }
}

// Rotating both q and k multiplies their product by 32. Q's factors take that back.
constexpr float kRotationDescale = 1.0f / kGroupChannels;

// Multiplies each channel by its factor, and then applies an orthogonal map that spreads an outlier
// channel over all the others: a 32x32 Hadamard matrix on each of the n groups, then the reflection
// I - (2 / n) J across groups, where J is all ones. With four groups that is a Hadamard matrix too.
//
// The factors are powers of two and the entries +-1, so nothing is rounded before the format
// itself. `mean`, if given, takes the same map and is subtracted from the result, in fp32.
template <class Half, int kGroups>
DEVICE void rotate(const Lane& lane, const RawGroup (&factors)[kGroups],
                   const RawGroup (&raw)[kGroups], WideGroup (&wide)[kGroups],
                   const RawGroup* mean = nullptr) {
  const Hadamard<Half> hadamard(lane);
  const auto add_group = [&](int i, WideGroup sum) {
    sum = hadamard.add_product(factors[i], raw[i], sum);
    if (!mean) return sum;
    RawGroup negated;
    UNROLL for (int n = 0; n < kLaneChunks; ++n) negated[n] = mean[i][n] ^ 0x80008000;
    return hadamard.add_product(factors[i], negated, sum);
  };
  WideGroup total = {};
  UNROLL for (int i = 0; i < kGroups; ++i) total = add_group(i, total);
  total *= -2.0f / kGroups;
  UNROLL for (int i = 0; i < kGroups; ++i) wide[i] = add_group(i, total);
}

template <class Half, int kGroups>
DEVICE void widen(const RawGroup (&raw)[kGroups], WideGroup (&wide)[kGroups]) {
  UNROLL for (int group = 0; group < kGroups; ++group) {
    UNROLL for (int i = 0; i < kLaneValues; ++i) {
      wide[group][i] = bit_cast<Vector<Half, 8>>(raw[group][i / 8])[i % 8];
    }
  }
}

// The dot product of the lane's row with one that all lanes share.
template <class Half, int kGroups>
DEVICE float dot(const RawGroup (&shared)[kGroups], const RawGroup (&raw)[kGroups]) {
  MmaResult product = {};
  UNROLL for (int i = 0; i < kGroups; ++i) product = add_product<Half>(shared[i], raw[i], product);
  return product[0];
}

// The row's largest magnitude.
template <class Format, int kGroups>
DEVICE float row_amax(const WideGroup (&wide)[kGroups]) {
  float amax = 0;
  UNROLL for (const WideGroup& group : wide) {
    UNROLL for (int i = 0; i < kLaneValues; ++i) amax = Format::max_of(amax, fabs(group[i]));
  }
  return reduce_row(amax, Format::max_of);
}

// An MX vector is the lane's share of two groups, and takes the place of their codes.
template <class Format, int kGroups>
DEVICE void encode_row(const WideGroup (&wide)[kGroups], float descale,
                       CodesOf<WideGroup> (&codes)[kGroups]) {
  if constexpr (is_microscaled(Format::kFormat)) {
    UNROLL for (int i = 0; i < kGroups; i += 2) {
      const u32x8 words = Format::encode(wide[i], wide[i + 1]);
      codes[i] = words.lo, codes[i + 1] = words.hi;
    }
  } else {
    UNROLL for (int i = 0; i < kGroups; ++i) codes[i] = Format::encode(wide[i], descale);
  }
}

// A quantized query: gain * q = codes * descale, in the space of the quantized keys.
template <class Format, int kHeadDim>
struct QuantizedRow {
  static constexpr int kGroups = kHeadDim / kGroupChannels;

  template <class Half, bool kRotates>
  DEVICE static QuantizedRow of(const RawRow<kHeadDim>& raw, const RawRow<kHeadDim>& factors,
                                float gain = 1) {
    WideRow<kHeadDim> wide;
    kRotates ? rotate<Half>(Lane(), factors, raw, wide) : widen<Half>(raw, wide);
    UNROLL for (WideGroup& group : wide) group *= gain;
    QuantizedRow row;
    if constexpr (!is_microscaled(Format::kFormat))
      row.descale = Format::descale_for(row_amax<Format>(wide));
    encode_row<Format>(wide, row.descale, row.codes);
    // Pinned, or the four instances of this function would share their code, through copies.
    UNROLL for (auto& group : row.codes) pin_vgpr(group);
    return row;
  }

  CodesOf<WideGroup> codes[kGroups];
  float descale = 1;
};

}  // namespace wavepair
