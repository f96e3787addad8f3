// Stores a wave's rows: finished, or as the partial result of one KV split.
#pragma once

#include "common/combine.h"
#include "gfx950/layout.h"

namespace wavepair {

template <class Layout>
class Epilogue {
  using Outputs = typename Layout::Outputs;

 public:
  // Stores O * factor, in the 16-bit type that goes with `format`.
  DEVICE static void store_output(const WaveRows& rows, u32 row_bytes, Format format,
                                  const Outputs& o, float factor) {
    const Lane lane;
    const BufferResource out = rows.buffer();
    const u32 byte = lane.id / 16 * 16, offset = lane.id % 16 * rows.stride + byte;
    with_half_type(format, [&]<class Half>(Half) {
      float own_factor = factor;
      pin_vgpr(own_factor);  // or the types would share the products, and no store start early
      UNROLL for (int tile = 0; tile < Layout::kChannelTiles; ++tile) {
        const u32 first = offset_within_row(offset, byte + 64 * tile, row_bytes);
        store_tile<Half>(out, first + 64 * tile, first + 16 * rows.stride + 64 * tile,
                         o[tile] * own_factor);
        sched_barrier();
      }
    });
  }

  DEVICE static void store_partial(u64 address, const Outputs& o, float factor,
                                   const RowStats& stats) {
    const Lane lane;
    const auto partial = (Global<Partial<Layout>>*)address;
    UNROLL for (int tile = 0; tile < Layout::kChannelTiles; ++tile) {
      UNROLL for (int r = 0; r < 16; r += 4) {
        partial->outputs[lane.row][(kMmaSize * tile + index_in_tile(r)) / 4 + lane.half] =
            f32x4{o[tile][r], o[tile][r + 1], o[tile][r + 2], o[tile][r + 3]} * factor;
      }
    }
    if (lane.half == 0) partial->stats[lane.row] = bit_cast<f32x4>(stats);
  }

 private:
  // A lane has its row's channels in runs of four. The swap of halves gives it two chunks of eight
  // in a row. The swap of 16-lane runs then lets each store cover 64 contiguous bytes of 16 rows.
  template <class Half>
  DEVICE static void store_tile(const BufferResource& out, u32 offset, u32 second_offset,
                                const f32x16& x) {
    u32 words[8];
    UNROLL for (int i = 0; i < 8; ++i) words[i] = pack_16bit<Half>(x[2 * i], x[2 * i + 1]);
    u32x4 chunks[2];
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32x2 pair = permlane_swap<32>(words[i], words[4 + i]);
      chunks[i / 2][i % 2] = pair[0];
      chunks[i / 2][2 + i % 2] = pair[1];
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32x2 pair = permlane_swap<16>(chunks[0][i], chunks[1][i]);
      chunks[0][i] = pair[0];
      chunks[1][i] = pair[1];
    }
    out.store(offset, chunks[0]);
    out.store(second_offset, chunks[1]);
  }
};

}  // namespace wavepair
