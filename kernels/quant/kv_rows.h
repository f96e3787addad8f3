// How the passes find and read a key's rows: contiguous or paged, in 16 bits or from an FP8 cache.
#pragma once

#include "common/paged_kv.h"
#include "quant/rows.h"

namespace wavepair {

// Whether the pass gives each sequence a room of its own. Otherwise its result lies as K and V do.
DEVICE bool gathers(const Params& params) { return params.paging.table || params.seqused_k; }

// A workgroup's block of one head, counted from its sequence's first key. It may lie past the end.
struct KvBlock {
  KvSequence kv;
  KvSequence converted;  // the same keys in the result
  u32 block;

  // Workgroups go head by head, then block by block, in the numbering of `params.scales`.
  template <int kBlockN>
  DEVICE static KvBlock of_workgroup(const Params& params) {
    const u32 number = params.kv_heads.divide(workgroup_id());
    u32 sequence = number / params.scales.rows, block = number % params.scales.rows;
    if (params.cu_seqlens_k && !gathers(params)) {
      const auto cu_seqlens = (Constant<u32>*)params.cu_seqlens_k;
      const auto first_block = [&](u32 s) { return cu_seqlens[s] / kBlockN + s; };
      sequence = find_sequence(number, params.sequences, first_block);
      block = min(number - first_block(sequence), params.scales.rows);
    }
    auto kv = KvSequence::of(params, sequence, params.kv_heads.remainder(workgroup_id()));
    kv.seqlen_k = min<u32>(kv.seqlen_k, params.k_converted.rows);
    return {kv, {sequence, kv.kv_head, gathers(params) ? 0 : kv.first_row, kv.seqlen_k}, block};
  }
};

// A gathered sequence has room for the caller's max_seqlen_k keys. One with more must not pass for
// a result, so its values become NaN.
DEVICE bool is_cut_short(const Params& params, const KvSequence& kv) {
  return gathers(params) && given_keys(params, kv.sequence) > u32(kv.seqlen_k);
}

// Zeros past the end.
DEVICE u64 row_address(const Params& params, const Tensor& tensor, const KvSequence& kv, int key) {
  if (params.paging.table) {
    const PagePool pool(params, tensor);
    const PagedSequence sequence(params, tensor, kv, kv.seqlen_k);
    return pool.row_or_zeros(sequence, sequence.page_table().load<u32>(4 * pool.entry(key)), key);
  }
  const u64 row = kv.address(tensor, key);
  return key < kv.seqlen_k ? row : u64(&kZeroRow);
}

// Where a wave stores its kMmaSize rows.
DEVICE BufferResource wave_rows(const Tensor& target, const KvSequence& kv, int first_key) {
  return {kv.address(target, first_key),
          scalar_clamp(kv.seqlen_k - first_key, 0, kMmaSize) * target.row_stride};
}

// Attention multiplies scores by the magnitude of an FP8 cache's descale, so keys take its sign.
DEVICE float key_sign(const Params& params, const KvSequence& kv) {
  return __builtin_copysignf(1, params.k_descale.of(kv.sequence, kv.kv_head));
}

// Both 16-bit types hold every e4m3 value, so this rounds nothing.
template <class Half, int kGroups>
DEVICE void load_fp8_row(const Lane& lane, u64 address, float sign, RawGroup (&raw)[kGroups]) {
  using Codes = CodesOf<WideGroup>;
  UNROLL for (int group = 0; group < kGroups; ++group) {
    const Codes codes =
        *(const Global<Codes>*)(address + kGroupChannels * group + first_channel(lane));
    UNROLL for (int i = 0; i < kLaneValues / 2; ++i) {
      const f32x2 x = i % 2 ? unpack_fp8<true>(codes[i / 2]) : unpack_fp8<false>(codes[i / 2]);
      raw[group][i / 4][i % 4] =
          __is_same(Half, __bf16)
              ? high_halves(bit_cast<u32>(x[0] * sign), bit_cast<u32>(x[1] * sign))
              : pack_16bit<_Float16>(x[0] * sign, x[1] * sign);
    }
  }
}

template <class Half>
DEVICE void load_kv(const Params& params, const KvSequence& kv, const Lane& lane, int key, auto& k,
                    auto& v) {
  const u64 key_address = row_address(params, params.k, kv, key);
  const u64 value_address = row_address(params, params.v, kv, key);
  if (params.kv_format == Format::kFp8) {
    load_fp8_row<Half>(lane, key_address, key_sign(params, kv), k);
    load_fp8_row<Half>(lane, value_address, 1, v);
  } else {
    load_row(lane, key_address, k);
    load_row(lane, value_address, v);
  }
}

}  // namespace wavepair
