// Writes a wave's rows: finished, or as one part of a split tile.
#pragma once

#include "gfx950/plan.h"
#include "gfx950/rows.h"

namespace wavepair {

// A lane has a slab's channels in runs of four. Two swaps give it eight in a row, twice, such that
// each store covers 64 bytes of 16 rows.
template <class Half>
DEVICE void store_slab(const Window& out, u32 offset, u32 second_offset, const f32x16& x) {
  u32 words[8];
  UNROLL for (int i = 0; i < 8; ++i) words[i] = narrow<Half>(x[2 * i], x[2 * i + 1]);
  u32x4 chunks[2];
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32x2 pair = swap_runs<32>(words[i], words[4 + i]);
    chunks[i / 2][i % 2] = pair[0];
    chunks[i / 2][2 + i % 2] = pair[1];
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32x2 pair = swap_runs<16>(chunks[0][i], chunks[1][i]);
    chunks[0][i] = pair[0];
    chunks[1][i] = pair[1];
  }
  out.store16(offset, chunks[0]);
  out.store16(second_offset, chunks[1]);
}

DEVICE void store_finished(const StripRows& rows, Format format, const Outputs& o, float factor) {
  const Lane lane;
  const Window out = rows.window();
  const u32 offset = lane.id % 16 * rows.stride + lane.id / 16 * 16;
  const u32 second_offset = offset + 16 * rows.stride;
  with_half_type(format, [&]<class Half>(Half) {
    float own_factor = factor;
    pin(own_factor);  // or both types would share the products, and no store could start early
    UNROLL for (int slab = 0; slab < kChannelSlabs; ++slab) {
      store_slab<Half>(out, offset + 64 * slab, second_offset + 64 * slab, o[slab] * own_factor);
      keep_order();
    }
  });
}

DEVICE void store_partial(u64 address, const Outputs& o, float descale, const RowTotals& totals) {
  const Lane lane;
  const auto partial = (Global<Partial<kStripRows>>*)address;
  UNROLL for (int slab = 0; slab < kChannelSlabs; ++slab) {
    UNROLL for (int r = 0; r < 16; r += 4) {
      partial->weighted_values[lane.row][(kSlab * slab + place_in_slab(r)) / 4 + lane.half] =
          f32x4{o[slab][r], o[slab][r + 1], o[slab][r + 2], o[slab][r + 3]} * descale;
    }
  }
  if (lane.half == 0) partial->totals[lane.row] = bits_as<f32x4>(totals);
}

template <class Half>
DEVICE u32x4 pack_channels(const float (&x)[8]) {
  u32x4 packed;
  UNROLL for (int i = 0; i < 4; ++i) packed[i] = narrow<Half>(x[2 * i], x[2 * i + 1]);
  return packed;
}

}  // namespace wavepair
