// S = Q K' in FP8 or INT8. A wave keeps all of its Q in registers, and quantizes it there if it has
// 16 bits.
#pragma once

#include "common/manifest.h"
#include "gfx942/kv_loader.h"
#include "quant/rows.h"
#include "quant/scales.h"
#include "softmax/score_map.h"

namespace wavepair {

template <class Layout, class Codes, int kDim>
class Qk8Bit {
  static constexpr bool kInteger = Codes::kFormat == Format::kInt8;
  static constexpr int kRows = Layout::kRowsPerLane, kSteps = kDim / 32;
  static constexpr float kOrigin = kInteger ? Int8Format::kOrigin : 0;
  static_assert(!kInteger || kDim <= Int8Format::kMostChannels,
                "a sum must stay in the origin's binade");
  using Row = QuantizedRow<Codes, kDim>;

 public:
  using KeyFormat = Codes;
  static constexpr Format kFormat = Codes::kFormat;
  static constexpr SetOf<Format> kQueryFormats =
      set_of(Format::kBf16, Format::kFp16) | (kInteger ? 0 : set_of(Format::kFp8));
  static constexpr int kHeadDim = kDim;
  static constexpr bool kKeysMayBeNan = !kInteger;

  DEVICE static Format query_format(Format given) { return given; }

  // A fragment is two steps of a key tile: the A operands of two MFMAs.
  static constexpr int kFragments = Layout::kKeyTiles * kSteps / 2;

  struct Queries {
    Row rows[kRows];
    f32x4 origin = kOrigin;
    float mean_scores[kRows] = {};  // q . mean(K), if the pass subtracted it; added back to the LSE
  };

  // Only the quantizing pass smooths keys, and what it writes is not paged.
  template <bool kPaged>
  DEVICE static void load_queries(const Params& params, const WaveTile& tile, const auto& scales,
                                  const Lane& lane, Queries& q) {
    const WaveRows rows(params.q, tile);
    const BufferResource buffer = rows.buffer();
    if (!kInteger && params.format == Format::kFp8) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const u32 offset = (kMmaSize * row + lane.row) * rows.stride + 8 * lane.quarter;
        UNROLL for (int i = 0; i < kSteps; ++i) {
          q.rows[row].codes[i] = buffer.load<u32x2>(offset + 32 * i);
        }
        q.rows[row].descale = 1;
      }
    } else {
      RawRow<kDim> raw[kRows];
      UNROLL for (int i = 0; i < kRows * kSteps; ++i) {
        raw[i / kSteps][i % kSteps][0] =
            buffer.load<u32x4>(lane.chunk_offset(i / kSteps, i % kSteps, rows.stride));
      }
      with_half_type(params.format, [&]<class Half>(Half) {
        quantize<Half, !kPaged>(params, scales.smoothing, raw, q);
      });
    }
    if (kInteger) pin_vgpr(q.origin);  // or the loop would fill these registers for every block
    if (!kInteger && UNLIKELY(scales.negates_q)) {
      UNROLL for (Row& row : q.rows) {
        UNROLL for (u32x2& codes : row.codes) codes = {negate(codes[0]), negate(codes[1])};
      }
    }
  }

  // Lane l loads bytes 32 i + 8 (l % 4) + 0..7 of key l / 4, as one chunk or as two. Two such runs
  // make a fragment's slot.
  using Chunk = Vector<u32, Layout::kChunkChannels / 4>;
  static constexpr int kPanelFragments = sizeof(Chunk) / 4;
  DEVICE static ChunkPattern load_pattern(const Lane& lane) {
    const u32 row = lane.id / 4, byte = 8 * (lane.id % 4);
    if (sizeof(Chunk) == 4)
      return {.row = row, .byte = byte, .row_step = 0, .byte_step = 4, .gap = 24};
    return {.row = row, .byte = byte, .row_step = 0, .byte_step = 32};
  }
  DEVICE static int first_byte(int panel) { return panel * kPanelFragments * kFragmentBytes; }
  DEVICE static void write(const Chunk (&chunks)[4], const auto& slots) {
    const auto word = [&](int n) { return chunks[n / kPanelFragments][n % kPanelFragments]; };
    UNROLL for (int i = 0; i < kPanelFragments; ++i) {
      slots[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    }
  }

  // The lane that loaded what this lane multiplies.
  DEVICE static u32 loading_lane(const Lane& lane) { return 4 * lane.row + lane.quarter; }

  static constexpr auto place = Layout::template place_of_keys<kSteps / 2, kPanelFragments>;

  // Multiplies `half` of fragment i, for every row tile.
  DEVICE static void mfma(int i, int half, u32x2 k, const Queries& q, typename Layout::Scores& s) {
    const int tile = (2 * i + half) / kSteps, step = (2 * i + half) % kSteps;
    UNROLL for (int row = 0; row < kRows; ++row) {
      const f32x4 so_far = step == 0 ? q.origin : s[row][tile];
      const u32x2 codes = q.rows[row].codes[step];
      s[row][tile] =
          kInteger ? mfma_16x16x32_i8(k, codes, so_far) : mfma_16x16x32_fp8(k, codes, so_far);
    }
  }

  // Positive floats order as integers do, and a mask's -inf is negative in both. Unlike `fmax`,
  // this needs no instruction to quiet what could be a signalling NaN.
  DEVICE static float max_of(float a, float b) {
    return kInteger ? bit_cast<float>(max(bit_cast<int>(a), bit_cast<int>(b))) : fmax(a, b);
  }

  using ScoreMap = LinearMap<kInteger>;
  DEVICE static ScoreMap score_map(const Queries& q, int row, const BlockDescales& block) {
    return ScoreMap::of(q.rows[row].descale, block.keys, kOrigin);
  }

 private:
  template <class Half, bool kMaySmooth>
  DEVICE static void quantize(const Params& params, u64 smoothing, const RawRow<kDim> (&raw)[kRows],
                              Queries& q) {
    RawRow<kDim> shared;
    if (kMaySmooth && params.removes_mean && (params.lse || params.sinks)) {
      load_row(Lane(), smoothing + kMeanKey * 2 * kDim, shared);
      UNROLL for (int row = 0; row < kRows; ++row) q.mean_scores[row] = dot<Half>(shared, raw[row]);
    }
    if (kMaySmooth && params.rotates) {
      load_row(Lane(), smoothing + kQueryFactors * 2 * kDim, shared);
      UNROLL for (int row = 0; row < kRows; ++row) {
        q.rows[row] = Row::template of<Half, true>(raw[row], shared);
      }
    } else {
      UNROLL for (int row = 0; row < kRows; ++row) {
        q.rows[row] = Row::template of<Half, false>(raw[row], shared);
      }
    }
    UNROLL for (Row& row : q.rows) row.descale /= kInteger ? Int8Format::kUnit : 1;
  }

  // e4m3fnuz has no -0: that code is NaN. So only bytes with a magnitude change their sign.
  DEVICE static u32 negate(u32 codes) {
    return codes ^ (((codes & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080);
  }
};

}  // namespace wavepair
