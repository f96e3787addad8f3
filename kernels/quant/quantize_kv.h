// The pass that quantizes K and V, gathering a paged cache as it goes.
//
// A workgroup takes one block of one head, counted from its sequence's first key. So a scale never
// mixes sequences, and no padding reaches one.
#pragma once

#include "common/config.h"
#include "quant/kv_rows.h"
#include "quant/rows.h"
#include "quant/scales.h"

namespace wavepair {

template <class Half, class Config>
class QuantizeKv {
  using KeyFormat = typename Config::QK::KeyFormat;
  using ValueFormat = typename Config::PV::ValueFormat;
  static constexpr int kHeadDim = Config::QK::kHeadDim, kHeadDimV = Config::Layout::kHeadDimV;
  static constexpr int kBlockN = Config::Layout::kBlockN, kBlockWaves = kBlockN / kMmaSize;
  static_assert(2 * kHeadDim <= sizeof(kZeroRow), "a row past the end is read from kZeroRow");

 public:
  static constexpr KernelInfo kInfo =
      convert_info<Half, Config>(kBlockWaves * kLanes, /*element_bytes=*/1);

  DEVICE static void run(const Params& params) {
    const auto [kv, converted, block] = KvBlock::of_workgroup<kBlockN>(params);
    if (int(block * kBlockN) >= kv.seqlen_k) return;

    const Lane lane;
    const int first_key = block * kBlockN + wave_id() * kMmaSize, key = first_key + lane.row;
    RawRow<kHeadDim> raw_key;
    RawRow<kHeadDimV> raw_value;
    load_kv<Half>(params, kv, lane, key, raw_key, raw_value);

    __attribute__((shared)) static float amax[2][kBlockWaves];
    WideRow<kHeadDim> wide_key;
    smooth(params, kv, /*exists=*/key < kv.seqlen_k, raw_key, wide_key);
    const float key_descale =
        store_block<KeyFormat>(params.k_converted, converted, first_key, wide_key, amax[0]);

    WideRow<kHeadDimV> wide_value;
    widen<Half>(raw_value, wide_value);
    const float value_descale =
        store_block<ValueFormat>(params.v_converted, converted, first_key, wide_value, amax[1]);
    if (thread_id() == 0) {
      ((Global<u32>*)block_scales_address<kBlockN>(params, converted))[block] =
          BlockDescales{key_descale, is_cut_short(params, kv) ? kInfinity : value_descale}.word();
    }
  }

 private:
  // Rows past the end stay zeros, so that they reach no descale.
  DEVICE static void smooth(const Params& params, const KvSequence& kv, bool exists,
                            const RawRow<kHeadDim>& raw, WideRow<kHeadDim>& wide) {
    if (!params.smoothing.base) return widen<Half>(raw, wide);
    const Lane lane;
    RawRow<kHeadDim> mean, factors;
    load_row(lane, exists ? smoothing_address(params, kv, kMeanKey) : u64(&kZeroRow), mean);
    if (params.rotates) {
      load_row(lane, smoothing_address(params, kv, kKeyFactors), factors);
      return rotate<Half>(lane, factors, raw, wide, mean);
    }
    WideRow<kHeadDim> wide_mean;
    widen<Half>(raw, wide);
    widen<Half>(mean, wide_mean);
    UNROLL for (int i = 0; i < kHeadDim / kGroupChannels; ++i) wide[i] -= wide_mean[i];
  }

  // Returns the block's descale.
  template <class Format, int kGroups>
  DEVICE static float store_block(const Tensor& target, const KvSequence& kv, int first_key,
                                  WideGroup (&wide)[kGroups], float (&amax)[kBlockWaves]) {
    float descale = 1;
    if constexpr (!is_microscaled(Format::kFormat)) descale = block_descale<Format>(wide, amax);
    CodesOf<WideGroup> codes[kGroups];
    encode_row<Format>(wide, descale, codes);

    const Lane lane;
    const BufferResource rows = wave_rows(target, kv, first_key);
    UNROLL for (int i = 0; i < kGroups; ++i) {
      rows.store(lane.row * target.row_stride + first_channel(lane) + kGroupChannels * i, codes[i]);
    }
    return descale;
  }

  // The waves agree on it through `amax` in LDS. Inf becomes NaN, which moves no FP8 descale.
  template <class Format, int kGroups>
  DEVICE static float block_descale(WideGroup (&wide)[kGroups], float (&amax)[kBlockWaves]) {
    UNROLL for (WideGroup& group : wide) {
      UNROLL for (int i = 0; i < kLaneValues; ++i) group[i] = inf_to_nan(group[i]);
    }
    const float own = reduce_lanes<kMmaSize>(row_amax<Format>(wide), Format::max_of);
    if (lane_id() == 0) amax[wave_id()] = own;
    barrier();
    float largest = 0;
    UNROLL for (float each : amax) largest = Format::max_of(largest, each);
    return Format::descale_for(largest);
  }
};

}  // namespace wavepair
