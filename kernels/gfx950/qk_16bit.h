// S = Q K' in bf16 or fp16.
#pragma once

#include "common/manifest.h"
#include "gfx950/lds_ring.h"
#include "quant/rows.h"
#include "softmax/score_map.h"

namespace wavepair {

template <class Half, int kDim>
struct Qk16Bit {
  static constexpr Format kFormat = kFormatOf<Half>;
  static constexpr SetOf<Format> kQueryFormats = set_of(kFormat);
  static constexpr int kHeadDim = kDim, kRowBytes = kDim * sizeof(Half);
  static constexpr int kSteps = kHeadDim / 16;
  static constexpr int kReadAhead = kDim > 192 ? 3 : 6;  // fragments: as many as fit
  static constexpr int kEarlyQueryLoads = kDim > 192 ? 0 : kDim > 128 ? 4 : kSteps;

  DEVICE static Format query_format(Format) { return kFormat; }

  // Step i has channels 32 (i / 2) + 16 half + 8 (i % 2) + 0..7, as a RawRow does. The order of a
  // sum is free, so K is read to match.
  struct Queries {
    u32x4 steps[kSteps];
    static constexpr float mean_score = 0;
  };

  DEVICE Qk16Bit(const Params&, bool /*paged*/) {}

  DEVICE void prefetch(auto& /*job*/) {}
  DEVICE static IdentityMap score_map(const Queries&, const auto& /*scales*/) { return {}; }

  // A copy, since `raw` takes the next job's queries while these are in use.
  DEVICE Queries prepare(const RawRow<kHeadDim>& raw, float /*gain*/, const auto& /*plan*/,
                         auto& /*job*/) const {
    Queries q;
    UNROLL for (int i = 0; i < kSteps; ++i) pin_vgpr(q.steps[i] = raw[i / 2][i % 2]);
    return q;
  }

  // A fragment is an MFMA's A operand: a tile of keys by a step of channels, half a subtile wide.
  using Fragment = u32x4;

  DEVICE static u32 lane_chunk(const Lane& lane, int i) { return 2 * lane.half + i; }

  DEVICE static Fragment read(const Ring& ring, const LaneAddresses& at, int tile, int step) {
    return ds_read_b128(at[step % 2] + ring.subtile(tile * kMmaSize, step / 2));
  }

  DEVICE static f32x16 mfma(Fragment k, const auto& /*scales*/, const Queries& q, int step,
                            f32x16 s) {
    return mfma_32x32x16<Half>(k, q.steps[step], s);
  }
};

}  // namespace wavepair
