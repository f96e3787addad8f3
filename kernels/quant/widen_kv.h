// The pass that copies an FP8 cache into 16 bits, gathering its pages, for queries that stay in 16
// bits. Attention then applies the cache's descales.
#pragma once

#include "common/config.h"
#include "quant/kv_rows.h"

namespace wavepair {

template <class Half, class Config>
class WidenKv {
  static constexpr int kHeadDim = Config::QK::kHeadDim, kHeadDimV = Config::Layout::kHeadDimV;
  static constexpr int kBlockN = Config::Layout::kBlockN;

 public:
  static constexpr KernelInfo kInfo =
      convert_info<Half, Config>(kBlockN / kMmaSize * kLanes, sizeof(Half));

  DEVICE static void run(const Params& params) {
    const auto [kv, converted, block] = KvBlock::of_workgroup<kBlockN>(params);
    const int first_key = block * kBlockN + wave_id() * kMmaSize;
    if (first_key >= kv.seqlen_k) return;

    const Lane lane;
    const int key = first_key + lane.row;
    RawRow<kHeadDim> k;
    RawRow<kHeadDimV> v;
    const float value_sign = is_cut_short(params, kv) ? __builtin_nanf("") : 1;
    load_fp8_row<Half>(lane, row_address(params, params.k, kv, key), key_sign(params, kv), k);
    load_fp8_row<Half>(lane, row_address(params, params.v, kv, key), value_sign, v);
    store(params.k_converted, converted, first_key, k);
    store(params.v_converted, converted, first_key, v);
  }

 private:
  template <int kGroups>
  DEVICE static void store(const Tensor& target, const KvSequence& kv, int first_key,
                           const RawGroup (&raw)[kGroups]) {
    const Lane lane;
    const BufferResource rows = wave_rows(target, kv, first_key);
    UNROLL for (int i = 0; i < kGroups * kLaneChunks; ++i) {
      const int channel =
          i / kLaneChunks * kGroupChannels + first_channel(lane) + i % kLaneChunks * 8;
      rows.store(lane.row * target.row_stride + sizeof(Half) * channel,
                 raw[i / kLaneChunks][i % kLaneChunks]);
    }
  }
};

}  // namespace wavepair
