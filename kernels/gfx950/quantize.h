// 16-bit K and V to FP8, in one pass over memory that also gathers a paged cache.
//
// A workgroup takes one block of one head, counted from its sequence's first key. So a scale never
// mixes sequences, and no padding reaches one. Inf becomes NaN, and neither moves a scale.
#pragma once

#include "common/paging.h"
#include "gfx950/rows.h"

namespace wavepair {

constexpr int kQuantizeThreads = kKeySlabs * kLanes;

// Keys that the mean is estimated from. Any vector would keep the result exact.
constexpr int kMeanSamples = 256;

// The keys of a sequence and head, as a tile with no queries.
DEVICE Tile keys_of(const Params& args, u32 sequence, u32 kv_head) {
  const RowRange rows = key_rows(args, sequence);
  Tile tile = {};
  tile.sequence = sequence;
  tile.kv_head = kv_head;
  tile.first_key_row = rows.first;
  tile.keys = rows.count;
  return tile;
}

// A gathered sequence has room for the caller's max_seqlen_k keys. One with more must not pass for
// a result, so its values become NaN.
DEVICE bool is_cut_short(const Params& args, const Tile& tile) {
  const auto starts = (Constant<u32>*)args.cu_seqlens_k;
  return args.paging.table && starts[tile.sequence + 1] - starts[tile.sequence] > u32(tile.keys);
}

// Zeros past the end.
DEVICE u64 row_address(const Params& args, const Tensor& tensor, const Tile& tile, int key) {
  if (args.paging.table) {
    const PagePool pool(args, tensor);
    const PagedSequence sequence(args, tensor, tile, tile.keys);
    return pool.row_or_zeros(sequence, sequence.pages().load4(pool.entry(key)), key);
  }
  const u64 row = tensor.address(tile.sequence, tile.kv_head, tile.first_key_row + key);
  return key < tile.keys ? row : u64(&kZeroRow);
}

template <class Combine>
DEVICE float over_rows(float value, Combine combine) {
  UNROLL for (int distance = 1; distance < kSlab; distance *= 2) {
    value = combine(value, from_lane(lane_id() ^ distance, value));
  }
  return value;
}

// Returns the block's scale. `tensor` picks the LDS through which the waves agree on it.
template <int kSlabs>
DEVICE u32 store_block(const Tensor& target, int tensor, const Tile& tile, int first_key,
                       f32x16 (&wide)[kSlabs]) {
  __attribute__((shared)) static float largest[2][kKeySlabs];
  const Lane lane;
  UNROLL for (f32x16& slab : wide) {
    UNROLL for (int i = 0; i < 16; ++i) slab[i] = fma(slab[i], 0, slab[i]);
  }
  const float own = over_rows(largest_magnitude(wide), fmax);
  if (lane.id == 0) largest[tensor][wave_id()] = own;
  barrier();
  const float* all = largest[tensor];
  const u32 scale = scale_for(fmax(fmax(all[0], all[1]), fmax(all[2], all[3])));

  const Window rows(target.address(tile.sequence, tile.kv_head, tile.first_key_row + first_key),
                    clamp(tile.keys - first_key, 0, kSlab) * target.row_stride);
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    rows.store16(lane.row * target.row_stride + 16 * lane.half + kSlab * slab,
                 to_fp8(wide[slab], scale));
  }
  return scale;
}

// Workgroups go head by head, then block by block, in the numbering of `args.scales`.
template <int kDim, class Half>
DEVICE void quantize(const Params& args) {
  const u32 number = args.kv_heads.divide(workgroup_id());
  u32 sequence = number / args.scales.rows, block = number % args.scales.rows;
  if (args.cu_seqlens_k && !args.paging.table) {
    const auto starts = (Constant<u32>*)args.cu_seqlens_k;
    const auto first_block = [&](u32 s) { return starts[s] / kBlockKeys + s; };
    sequence = sequence_owning(number, args.sequences, first_block);
    block = min(number - first_block(sequence), args.scales.rows);
  }
  const Tile tile = keys_of(args, sequence, args.kv_heads.remainder(workgroup_id()));
  if (int(block * kBlockKeys) >= tile.keys) return;

  const Lane lane;
  const int first_key = block * kBlockKeys + wave_id() * kSlab, key = first_key + lane.row;
  const u64 key_address = row_address(args, args.k, tile, key);
  const u64 value_address = row_address(args, args.v, tile, key);
  RawRow<kDim> raw_key;
  RawRow<kValueChannels> raw_value;
  load_row<kDim>(lane, key_address, raw_key);
  load_row<kValueChannels>(lane, value_address, raw_value);

  WideRow<kDim> wide_key;
  widen_row<Half, kDim>(lane, args.rotates, raw_key, wide_key);
  if (args.means.base) {
    const u64 mean = args.means.address(sequence, tile.kv_head, 0);
    load_row<kDim>(lane, key < tile.keys ? mean : u64(&kZeroRow), raw_key);
    WideRow<kDim> wide_mean;
    widen_row<Half, kDim>(lane, args.rotates, raw_key, wide_mean);
    UNROLL for (int slab = 0; slab < kDim / kSlab; ++slab) wide_key[slab] -= wide_mean[slab];
  }
  const u32 key_scale = store_block(args.k8, 0, tile, first_key, wide_key);

  WideRow<kValueChannels> wide_value;
  widen_row<Half, kValueChannels>(lane, false, raw_value, wide_value);
  const u32 value_scale = store_block(args.v8, 1, tile, first_key, wide_value);
  if (thread_id() == 0) {
    ((Global<u32>*)scales_address(args, tile))[block] =
        key_scale << 8 * kKeyScaleByte | (is_cut_short(args, tile) ? kNanScale : value_scale)
                                             << 8 * kValueScaleByte;
  }
}

// A workgroup of one wave for each sequence, head and slab of channels.
template <class Half>
DEVICE void average_keys(const Params& args) {
  const u32 slabs = args.k8.row_stride / kSlab, head = workgroup_id() / slabs;
  const Tile tile = keys_of(args, args.kv_heads.divide(head), args.kv_heads.remainder(head));
  const Lane lane;
  const u32 byte = 2 * kSlab * (workgroup_id() % slabs) + 32 * lane.half;
  const int samples = min(tile.keys, kMeanSamples), spread = max(tile.keys, kMeanSamples);
  f32x16 sum = {};
  UNROLL for (int first = 0; first < kMeanSamples; first += kSlab) {
    const int key = u64(first + lane.row) * spread / kMeanSamples;
    const auto* chunks = (const Global<u32x4>*)(row_address(args, args.k, tile, key) + byte);
    sum += widen<Half>({chunks[0], chunks[1]});
  }
  u32x8 words;
  UNROLL for (int i = 0; i < 16; ++i) {
    const float mean =
        over_rows(sum[i], [](float a, float b) { return a + b; }) * reciprocal(samples);
    sum[i] = __builtin_isfinite(mean) ? mean : 0;  // a bad key must spoil only the rows that see it
    if (i % 2) words[i / 2] = narrow<Half>(sum[i - 1], sum[i]);
  }
  if (lane.row == 0) {
    auto* chunks = (Global<u32x4>*)(args.means.address(tile.sequence, tile.kv_head, 0) + byte);
    chunks[0] = words.lo;
    chunks[1] = words.hi;
  }
}

}  // namespace wavepair
