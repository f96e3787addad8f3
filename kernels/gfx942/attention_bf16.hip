// bf16 attention for gfx942 (MI300X), head dim 128.
//
// A workgroup takes 384 queries: 8 waves of 48. Waves w and w + 4 share a SIMD and run one phase
// apart, so one multiplies while the other does softmax. Every | is a barrier:
//
//   waves 0-3   | QK 0 | softmax 0 | PV 0, QK 1 | softmax 1  | PV 1, QK 2 | ...
//               |      | stage K 1 |            | stage K 2  |            |
//   waves 4-7   |      | QK 0      | softmax 0  | PV 0, QK 1 | softmax 1  | ...
//               |      |           | stage V 1  |            | stage V 2  |
//
// A block is staged into the buffer that both groups finished reading a barrier earlier.

#include "common/mask.h"
#include "common/merge.h"
#include "gfx942/epilogue.h"
#include "gfx942/products.h"
#include "gfx942/softmax.h"

namespace wavepair {

DEVICE void load_queries(const Params& args, const Strip& strip, const Lane& lane, Queries& q) {
  const Window rows = StripRows(args.q, strip).window();
  UNROLL for (int i = 0; i < kLaneChunks; ++i) {
    UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
      q[slab][i] = rows.load16(lane.chunk_offset(slab, i, args.q.row_stride));
    }
  }
}

// While the first loads fly. Left alone, the compiler would do it after the first barrier.
DEVICE void zero_now(Outputs& o) {
  UNROLL for (auto& slab : o) { UNROLL for (f32x4& four : slab) pin(four = 0); }
}

DEVICE void hide_unseen_keys(const Mask& mask, int block, Scores& s) {
  const int first_key = block * kBlockKeys;
  if (__builtin_expect(first_key + kBlockKeys <= mask.keys_seen_by(0), true)) return;
  const Lane lane;
  int seen[kQuerySlabs];
  UNROLL for (int slab = 0; slab < kQuerySlabs; ++slab) {
    seen[slab] = mask.keys_seen_by(kSlab * slab + lane.query) - first_key - 4 * lane.quarter;
  }
  for_each_score(s, [&](float x, int slab, int key) { return key < seen[slab] ? x : -kInfinity; });
}

template <Rounding kRounding, class Rows>
DEVICE void attend(const Params& args) {
  const Job job = job_of(args.schedule, workgroup_id());
  const Tile tile = locate_tile<kStripRows>(args, job.tile);
  const Strip last_queries = strip_of<kStripRows>(args, tile, 0);
  if (!last_queries.queries) return;

  const u32 wave = wave_id();
  const bool trails = wave >= kGroupWaves;
  const Strip strip = strip_of<kStripRows>(args, tile, wave);
  const Mask mask(tile, strip, args.causal);
  const BlockRange blocks =
      blocks_of(args.schedule, job, blocks_seen<kBlockKeys>(tile, last_queries, args.causal));
  const int wave_end =
      clamp(blocks_seen<kBlockKeys>(tile, strip, args.causal), blocks.first + 1, blocks.end);

  const Lane lane;
  Stager<Rows> stager(args, tile, blocks, wave, lane);
  Products products(lane);
  Softmax<kRounding> softmax(args.scale_log2, args.lse);
  Queries q;
  Probabilities p;
  Outputs o;

  // The trailing group loads its queries a phase later, so as not to hold up the leading group's.
  stager.fetch();
  if (trails) barrier();
  load_queries(args, strip, lane, q);
  zero_now(o);
  stager.commit();

  int block = blocks.first;
  do {
    Scores s;
    if (__builtin_expect(block == blocks.first, false)) {
      products.start_with_keys();
    } else {
      products.start_with_values();
      products.weigh_values</*kKeysFollow=*/true>(p, o);
    }
    products.score_keys(q, s);
    barrier();

    set_priority<0>();
    stager.fetch();
    hide_unseen_keys(mask, block, s);
    softmax.step(s, p, o);
    stager.commit();
  } while (++block < wave_end);
  products.start_with_values();
  products.weigh_values</*kKeysFollow=*/false>(p, o);
  set_priority<0>();

  // Above the diagonal this wave has nothing to multiply, but others still need its staging.
  for (; block < blocks.end; ++block) {
    barrier();
    stager.fetch();
    stager.commit();
    barrier();
  }
  if (!trails) barrier();

  const Lane writer;
  RowTotals totals[kQuerySlabs];
  softmax.totals(writer, totals);
  if (job.is_split) {
    store_partial(args, job.slot, wave, writer, o, totals);
  } else {
    store_finished<kRounding>(args, strip, writer, o, totals);
  }
}

constexpr KernelInfo attention_info(Rounding rounding, bool paged) {
  return {.role = Role::kAttention,
          .threads = kThreads,
          .dtypes = set_of(Format::kBf16),
          .qk = Format::kBf16,
          .pv = Format::kBf16,
          .rounding = rounding,
          .head_dim = kHeadDim,
          .head_dim_v = kValueChannels,
          .paged = paged,
          .features = set_of(Feature::kCausal, Feature::kGqa, Feature::kVarlen),
          .wave_rows = kStripRows,
          .waves = kWaves,
          .block_keys = kBlockKeys,
          .partial_row_bytes = sizeof(Partial<kStripRows>) / kStripRows};
}

#define KERNELS_FOR(name, rounding)                                              \
  EXPORT_KERNEL(attention_##name, attention_info(rounding, false)) {             \
    attend<rounding, ContiguousRows>(params);                                    \
  }                                                                              \
  EXPORT_KERNEL(paged_attention_##name, attention_info(rounding, true)) {        \
    attend<rounding, PagedRows>(params);                                         \
  }                                                                              \
  EXPORT_KERNEL(merge_##name, merge_info<kStripRows>(Format::kBf16, rounding)) { \
    merge<kStripRows>(params, pack_bf16<rounding>);                              \
  }

KERNELS_FOR(rtne, Rounding::kNearestEven)
KERNELS_FOR(rtna, Rounding::kNearestAway)
KERNELS_FOR(rtz, Rounding::kTowardZero)

}  // namespace wavepair
