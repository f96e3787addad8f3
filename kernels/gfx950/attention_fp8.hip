// FP8 attention for gfx950 (MI355X), head dims 128/128 and 192/128.
//
// A job is 256 queries: 8 waves of 32. Waves w and w + 4 share a SIMD and run one phase apart, so
// one multiplies while the other does softmax. Every | is a barrier:
//
//   waves 0-3   QK 0     | softmax 0 | PV 0, QK 1 | ... | PV n      | store, next QK 0 | softmax 0
//               copy K 2 |           | copy K 3   |     |           |                  |
//   waves 4-7            | QK 0      | softmax 0  | ... | softmax n | PV n, store      | next QK 0
//                        | copy V 2  |            |     |           |                  |
//
// The copies run on into the next job, whose queries are loaded before this one's last product.

#include "common/merge.h"
#include "gfx950/epilogue.h"
#include "gfx950/products.h"
#include "gfx950/quantize.h"
#include "gfx950/queries.h"
#include "gfx950/softmax.h"
#include "gfx950/stream.h"

namespace wavepair {

DEVICE void hide_unseen_keys(const Mask& mask, int first_row, int block, Scores& s) {
  const int first_key = block * kBlockKeys;
  const int seen_by_all = mask.keys_seen_by(first_row) - first_key;
  if (__builtin_expect(seen_by_all >= kBlockKeys, true)) return;
  const Lane lane;
  const int seen = mask.keys_seen_by(first_row + lane.row) - first_key - 4 * lane.half;
  UNROLL for (int slab = 0; slab < kKeySlabs; ++slab) {
    if (seen_by_all >= kSlab * (slab + 1)) continue;
    const int seen_in_slab = seen - kSlab * slab;
    UNROLL for (int r = 0; r < 16; ++r) {
      s[slab][r] = place_in_slab(r) < seen_in_slab ? s[slab][r] : -kInfinity;
    }
    pin(s[slab]);
  }
}

// What turns a product of codes into one of Q and K. It must be positive: masks are -inf.
struct ScoreUnit {
  DEVICE ScoreUnit(const Fp8Arguments& args, const Tile& tile) {
    const float product = args.q_descale.of(tile.sequence, tile.head) *
                          args.k_descale.of(tile.sequence, tile.kv_head);
    magnitude = uniform(maximum(__builtin_fabsf(product), 0x1p-64f));
    negative = any_lane(product < 0);
  }

  float magnitude;
  bool negative;
};

template <int kDim, class Codes, class Source>
DEVICE void attend() {
  const auto args = reread_argument<Fp8Arguments>;
  Queue queue;
  Work work = queue.pop(args());
  if (!work.exists()) return;

  // The leading waves take the later rows, which have a causal tile's last block to themselves.
  const u32 wave = wave_id();
  const bool trails = wave >= kGroupWaves;
  const int first_row = (wave ^ kGroupWaves) * kSlab;

  QueryLoader<kDim> loader;
  loader.fetch(args(), work.tile, first_row);
  Stream<kDim, Source> stream(args(), work, wave);
  UNROLL for (int i = 0; i < kStepsAhead; ++i) stream.fetch();
  Products<kDim> products{Lane()};
  u32 step = 0;

  do {
    const Fp8Arguments& before = args();
    const Tile& tile = work.tile;
    const Mask mask(tile, before.causal);
    const int wave_blocks =
        first_row < tile.queries ? mask.blocks_seen_by<kBlockKeys>(first_row + kSlab - 1) : 0;
    const int wave_end = clamp(wave_blocks, work.blocks.first + 1, work.blocks.end);
    const BlockScales block_scales(before, tile);
    u32 key_scales = block_scales[work.blocks.first], value_scales = 0;
    const ScoreUnit unit(before, tile);
    const float value_descale = before.v_descale.of(tile.sequence, tile.kv_head);
    const Work next = queue.pop(before);
    stream.then(before, next);
    Softmax<Codes> softmax(before.scale_log2 * unit.magnitude);
    keep_order();

    const float mean_score = loader.product_with_mean(before, tile);
    const Queries<kDim> q = loader.finish(before, unit.negative);
    Probabilities p;
    Outputs o = {};
    if (step == 0) {
      stream.await();
      barrier();
    }
    if (trails) barrier();
    set_priority<1>();

    int block = work.blocks.first;
    do {
      Scores s;
      if (block != work.blocks.first) {
        products.template weigh_values</*kKeysFollow=*/true>(step - 1, value_scales, p,
                                                             softmax.sums, o);
      } else {
        products.read_first_keys(step);
      }
      products.score_keys(step, key_scales, q, s, [&](int i) {
        stream.fetch_part(i);
        if (i == products.kKeyFragments - 2) barrier();
      });

      set_priority<0>();
      const u32 next_scales = block_scales[block + 1];
      keep_order();
      hide_unseen_keys(mask, first_row, block, s);
      softmax.step(s, p, o);
      value_scales = key_scales;
      key_scales = next_scales;
      pin(key_scales);
      stream.await();
      set_priority<1>();
      barrier();
      ++step;
    } while (++block < wave_end);

    loader.fetch(args(), next.tile, first_row);
    products.template weigh_values</*kKeysFollow=*/false>(step - 1, value_scales, p, softmax.sums,
                                                          o);
    set_priority<0>();

    // Above the diagonal this wave has nothing to multiply, but others still need its copies.
    for (; block < work.blocks.first + steps_of(work); ++block, ++step) {
      stream.fetch();
      barrier();
      stream.await();
      barrier();
    }
    if (!trails) barrier();

    RowTotals totals = softmax.totals();
    totals.reference = fma(totals.reference, unit.magnitude, mean_score);
    if (work.job.is_split) {
      store_partial(args(), work.job.slot, first_row, o, value_descale, totals);
    } else {
      store_finished(args(), tile, first_row, o, value_descale, totals);
    }
    work = next;
  } while (work.exists());
  await_memory<0>();  // the stream's last copies must not outlive the workgroup's LDS
}

#define ATTENTION_FOR(name, dim, Codes)                                                       \
  KERNEL(kThreads) attention_##name(Fp8Arguments) { attend<dim, Codes, ContiguousSource>(); } \
  KERNEL(kThreads) paged_attention_##name(Fp8Arguments) { attend<dim, Codes, PagedSource>(); }

ATTENTION_FOR(128_lean, 128, LeanCodes)
ATTENTION_FOR(128_exact, 128, ExactCodes)
ATTENTION_FOR(192_lean, 192, LeanCodes)
ATTENTION_FOR(192_exact, 192, ExactCodes)

#define PASSES_FOR(name, Half)                                                                   \
  KERNEL(kQuantizeThreads) quantize_128_##name(Fp8Arguments args) { quantize<128, Half>(args); } \
  KERNEL(kQuantizeThreads) quantize_192_##name(Fp8Arguments args) { quantize<192, Half>(args); } \
  KERNEL(kLanes) average_keys_##name(Fp8Arguments args) { average_keys<Half>(args); }            \
  KERNEL(kMergeThreads) merge_##name(Fp8Arguments args) {                                        \
    merge<kTileRows>(args, pack_channels<Half>);                                                 \
  }

PASSES_FOR(bf16, __bf16)
PASSES_FOR(fp16, _Float16)

}  // namespace wavepair
