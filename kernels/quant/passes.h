// The passes before FP8 attention on 16-bit K and V: one estimates the mean key, and one quantizes,
// gathering a paged cache as it goes.
#pragma once

#include "common/manifest.h"
#include "common/paged_kv.h"
#include "quant/rows.h"
#include "quant/scales.h"

namespace wavepair {

// Zeros past the end.
DEVICE u64 row_address(const Params& params, const Tensor& tensor, const KvSequence& kv, int key) {
  if (params.paging.table) {
    const PagePool pool(params, tensor);
    const PagedSequence sequence(params, tensor, kv, kv.seqlen_k);
    return pool.row_or_zeros(sequence, sequence.page_table().load4(4 * pool.entry(key)), key);
  }
  const u64 row = kv.address(tensor, key);
  return key < kv.seqlen_k ? row : u64(&kZeroRow);
}

// Reduces over the 32 rows that a wave holds.
template <class Reduce>
DEVICE float reduce_over_keys(float value, Reduce reduce) {
  UNROLL for (int distance = 1; distance < kMmaSize; distance *= 2) {
    value = reduce(value, bpermute(value, lane_id() ^ distance));
  }
  return value;
}

// A workgroup takes one block of one head, counted from its sequence's first key. So a scale never
// mixes sequences, and no padding reaches one. Inf becomes NaN, and neither moves a scale.
template <class Half, int kHeadDim, int kHeadDimV>
class QuantizeKv {
 public:
  static constexpr int kBlockWaves = kScaleBlockKeys / kMmaSize;
  static constexpr KernelInfo kInfo = {.role = Role::kQuantize,
                                       .threads = kBlockWaves * kLanes,
                                       .dtypes = set_of(kFormatOf<Half>),
                                       .qk = Format::kFp8,
                                       .pv = Format::kFp8,
                                       .head_dim = kHeadDim,
                                       .head_dim_v = kHeadDimV,
                                       .block_keys = kScaleBlockKeys};
  static_assert(2 * kHeadDim <= sizeof(kZeroRow), "a row past the end is read from kZeroRow");

  // Workgroups go head by head, then block by block, in the numbering of `params.scales`.
  DEVICE static void run(const Params& params) {
    const u32 number = params.kv_heads.divide(workgroup_id());
    u32 sequence = number / params.scales.rows, block = number % params.scales.rows;
    if (params.cu_seqlens_k && !params.paging.table) {
      const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_k;
      const auto first_block = [&](u32 s) { return cu_seqlens[s] / kScaleBlockKeys + s; };
      sequence = find_sequence(number, params.sequences, first_block);
      block = min(number - first_block(sequence), params.scales.rows);
    }
    const auto kv = KvSequence::of(params, sequence, params.kv_heads.remainder(workgroup_id()));
    if (int(block * kScaleBlockKeys) >= kv.seqlen_k) return;

    const Lane lane;
    const int first_key = block * kScaleBlockKeys + wave_id() * kMmaSize;
    const int key = first_key + lane.row;
    const u64 key_address = row_address(params, params.k, kv, key);
    const u64 value_address = row_address(params, params.v, kv, key);
    RawRow<kHeadDim> raw_key;
    RawRow<kHeadDimV> raw_value;
    load_row<kHeadDim>(lane, key_address, raw_key);
    load_row<kHeadDimV>(lane, value_address, raw_value);

    WideRow<kHeadDim> wide_key;
    widen_row<Half, kHeadDim>(lane, params.rotates, raw_key, wide_key);
    if (params.means.base) {
      const u64 mean = params.means.address(sequence, kv.kv_head, 0);
      load_row<kHeadDim>(lane, key < kv.seqlen_k ? mean : u64(&kZeroRow), raw_key);
      WideRow<kHeadDim> wide_mean;
      widen_row<Half, kHeadDim>(lane, params.rotates, raw_key, wide_mean);
      UNROLL for (int i = 0; i < kHeadDim / kMmaSize; ++i) wide_key[i] -= wide_mean[i];
    }
    __attribute__((shared)) static float amax[2][kBlockWaves];
    const u32 key_scale = store_block(params.k8, kv, first_key, wide_key, amax[0]);

    WideRow<kHeadDimV> wide_value;
    widen_row<Half, kHeadDimV>(lane, false, raw_value, wide_value);
    const u32 value_scale = store_block(params.v8, kv, first_key, wide_value, amax[1]);
    if (thread_id() == 0) {
      ((Global<u32>*)block_scales_address(params, kv))[block] =
          key_scale << 8 * kKeyScaleByte | (is_cut_short(params, kv) ? kNanScale : value_scale)
                                               << 8 * kValueScaleByte;
    }
  }

 private:
  // A gathered sequence has room for the caller's max_seqlen_k keys. One with more must not pass
  // for a result, so its values become NaN.
  DEVICE static bool is_cut_short(const Params& params, const KvSequence& kv) {
    const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_k + kv.sequence;
    return params.paging.table && cu_seqlens[1] - cu_seqlens[0] > u32(kv.seqlen_k);
  }

  // Returns the block's scale, which the waves agree on through `amax` in LDS.
  template <int kGroups>
  DEVICE static u32 store_block(const Tensor& target, const KvSequence& kv, int first_key,
                                f32x16 (&wide)[kGroups], float (&amax)[kBlockWaves]) {
    const Lane lane;
    UNROLL for (f32x16& group : wide) {
      UNROLL for (int i = 0; i < 16; ++i) group[i] = inf_to_nan(group[i]);
    }
    const float own = reduce_over_keys(row_amax(wide), fmax);
    if (lane.id == 0) amax[wave_id()] = own;
    barrier();
    const u32 scale = scale_for(fmax(fmax(amax[0], amax[1]), fmax(amax[2], amax[3])));

    const BufferResource rows(
        kv.address(target, first_key),
        scalar_clamp(kv.seqlen_k - first_key, 0, kMmaSize) * target.row_stride);
    UNROLL for (int i = 0; i < kGroups; ++i) {
      rows.store16(lane.row * target.row_stride + 16 * lane.half + kMmaSize * i,
                   to_fp8(wide[i], scale));
    }
    return scale;
  }
};

// A workgroup of one wave takes 32 channels of one sequence and head.
template <class Half>
struct MeanKey {
  static constexpr int kChannels = kMmaSize;
  static constexpr KernelInfo kInfo = {.role = Role::kMeanKey,
                                       .threads = kLanes,
                                       .dtypes = set_of(kFormatOf<Half>),
                                       .workgroup_channels = kChannels};

  // Evenly spaced keys that the mean is estimated from. Softmax is unchanged by subtracting any one
  // vector from every key, so the estimate need not be exact.
  static constexpr int kSamples = 256;

  DEVICE static void run(const Params& params) {
    const u32 groups = params.k8.row_stride / kChannels, head = workgroup_id() / groups;
    const auto kv =
        KvSequence::of(params, params.kv_heads.divide(head), params.kv_heads.remainder(head));
    const Lane lane;
    const u32 byte = 2 * kChannels * (workgroup_id() % groups) + 32 * lane.half;
    const int samples = min(kv.seqlen_k, kSamples), spread = max(kv.seqlen_k, kSamples);
    f32x16 sum = {};
    UNROLL for (int first = 0; first < kSamples; first += kMmaSize) {
      const int key = u64(first + lane.row) * spread / kSamples;
      const auto* chunks = (const Global<u32x4>*)(row_address(params, params.k, kv, key) + byte);
      sum += widen<Half>({chunks[0], chunks[1]});
    }
    u32x8 words;
    UNROLL for (int i = 0; i < 16; ++i) {
      const float mean = reduce_over_keys(sum[i], add) * reciprocal(samples);
      sum[i] = __builtin_isfinite(mean) ? mean : 0;  // a bad key must spoil only rows that see it
      if (i % 2) words[i / 2] = pack_16bit<Half>(sum[i - 1], sum[i]);
    }
    if (lane.row == 0) {
      auto* chunks = (Global<u32x4>*)(params.means.address(kv.sequence, kv.kv_head, 0) + byte);
      chunks[0] = words.lo;
      chunks[1] = words.hi;
    }
  }
};

}  // namespace wavepair
