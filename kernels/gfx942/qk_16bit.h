// S = Q K' in bf16 or fp16. A wave keeps all of its Q in registers.
#pragma once

#include "common/manifest.h"
#include "common/tile.h"
#include "gfx942/kv_loader.h"
#include "gfx942/layout.h"

namespace wavepair {

template <class Layout, class Half, int kDim>
struct Qk16Bit {
  static constexpr Format kFormat = kFormatOf<Half>;
  static constexpr SetOf<Format> kQueryFormats = set_of(kFormat);
  static constexpr int kHeadDim = kDim;

  DEVICE static Format query_format(Format) { return kFormat; }

  // A step is the 16 channels that one MFMA sums over, and a fragment two steps of a key tile.
  using Chunk = typename Layout::Chunk;
  static constexpr int kSteps = kHeadDim / 16, kChunkSteps = Layout::kChunkChannels / 4;
  static constexpr int kFragments = Layout::kKeyTiles * kSteps / 2,
                       kPanelFragments = 2 * kChunkSteps;

  struct Queries {
    Chunk chunks[Layout::kRowsPerLane][kSteps / kChunkSteps];
    static constexpr float mean_scores[Layout::kRowsPerLane] = {};
  };

  template <bool /*paged*/>
  DEVICE static void load_queries(const Params& params, const WaveTile& tile,
                                  const auto& /*scales*/, const Lane& lane, Queries& q) {
    const BufferResource buffer = WaveRows(params.q, tile).buffer();
    UNROLL for (int i = 0; i < kSteps / kChunkSteps; ++i) {
      UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
        q.chunks[row][i] = buffer.load<Chunk>(lane.chunk_offset<Chunk>(row, i, params.q));
      }
    }
  }

  // Lane l loads chunks 4 i + l % 4 of key l / 4, which make up its slots as they are.
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    constexpr u32 kBytes = sizeof(Chunk);
    return {
        .row = lane.id / 4, .byte = kBytes * (lane.id % 4), .row_step = 0, .byte_step = 4 * kBytes};
  }
  DEVICE static int first_byte(int panel) { return panel * kPanelFragments * kFragmentBytes; }
  DEVICE static void write(const Chunk (&chunks)[4], const auto& slots) {
    UNROLL for (int i = 0; i < kPanelFragments; ++i) {
      slots[i] = concat(step_of(chunks, 2 * i), step_of(chunks, 2 * i + 1));
    }
  }

  // The lane that loaded what this lane multiplies.
  DEVICE static u32 loading_lane(const Lane& lane) { return 4 * lane.row + lane.quarter; }

  // A head of 192 uses half of each panel of the second column.
  static constexpr auto place = Layout::template place_of_keys<kSteps / 2, kPanelFragments>;

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 k, const Queries& q, typename Layout::Scores& s) {
    const auto [tile, step] = locate(i);
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const f32x4 so_far = step + half == 0 ? f32x4{} : s[row][tile];
      s[row][tile] = mfma_16x16x16<Half>(k, step_of(q.chunks[row], step + half), so_far);
    }
  }

 private:
  struct Place {
    int tile;
    int step;
  };
  DEVICE static Place locate(int fragment) {
    return {2 * fragment / kSteps, 2 * fragment % kSteps};
  }

  DEVICE static u32x2 step_of(const u32x2* chunks, int step) { return chunks[step]; }
  DEVICE static u32x2 step_of(const u32x4* chunks, int step) {
    return step % 2 ? chunks[step / 2].hi : chunks[step / 2].lo;
  }
};

}  // namespace wavepair
