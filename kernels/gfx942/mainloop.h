// The main loop of gfx942 (MI300X), for every config. A workgroup takes one job.
//
// Waves w and w + 4 share a SIMD and run one phase apart (ping-pong), so one multiplies while the
// other does softmax. Every | is a barrier:
//
//   waves 0-3   | QK 0 | softmax 0 | PV 0, QK 1 | softmax 1  | PV 1, QK 2 | ...
//               |      | load K 1  |            | load K 2   |            |
//   waves 4-7   |      | QK 0      | softmax 0  | PV 0, QK 1 | softmax 1  | ...
//               |      |           | load V 1   |            | load V 2   |
//
// A block is written to the LDS stage that both groups finished reading a barrier earlier. The
// 8-bit kernels start its loads an iteration before that.
#pragma once

#include "common/config.h"
#include "common/score_mask.h"
#include "gfx942/epilogue.h"
#include "gfx942/gemm.h"
#include "gfx942/prefetch.h"

namespace wavepair {

template <class Config>
DEVICE void attention(const Params& params) {
  using Layout = typename Config::Layout;
  using Softmax = typename Config::Softmax;

  const u32 wave = wave_id();
  const bool trails = wave >= kGroupWaves;
  const auto [job, tile, is_empty, rows, seen, blocks, own_blocks] =
      Config::Blocks::template assign<Layout::kRowsPerWave>(params, workgroup_id(), wave);
  if (is_empty) return;

  const Lane lane;
  KvPrefetcher<Config> prefetcher(params, tile.kv, blocks, wave, lane);
  MatrixPhase<Config> matrix(lane);
  const typename Config::Scales scales(params, tile, rows, own_blocks);
  const ScoreMask<Config> mask(params, seen, scales.score_descale);
  PlainBlocks plain = mask.plain_blocks(params, blocks);
  plain.count = pin_sgpr(plain.count);  // or the loop would test for a soft cap too
  Softmax softmax(typename Softmax::Setup(params), scales.scale_log2, tile.kv.seqlen_k);
  typename Config::QK::Queries q;
  typename Config::PV::Probabilities p;
  typename Layout::Outputs o;

  // The trailing group loads its queries a phase later, so as not to hold up the leading group's.
  // But quantizing them takes several phases, so there both groups start at once.
  constexpr bool kQuantizes = Config::PV::kFormat == Format::kFp8;
  prefetcher.load();
  if (trails && !kQuantizes) barrier();
  Config::QK::template load_queries<Config::Loader::kPaged>(params, rows, scales, lane, q);
  // Pinned, so that O is zeroed while those loads are in flight and not after the first barrier.
  UNROLL for (auto& tiles : o) { UNROLL for (f32x4& tile : tiles) pin_vgpr(tile = 0); }
  prefetcher.commit();
  if (prefetcher.kLoadsAhead) prefetcher.load();
  if (trails && kQuantizes) barrier();

  // Outside its own blocks a wave has nothing to multiply, but the others still need its loads.
  int block = blocks.first;
  for (; block < own_blocks.first; ++block) {
    barrier();
    matrix.skip_block();
    barrier();
    prefetcher.whole_phase();
  }

  auto descales = scales.of_block(block);
  do {
    typename Layout::Scores s;
    if (UNLIKELY(block == own_blocks.first)) {
      matrix.start_with_qk();
    } else {
      matrix.start_with_pv();
      matrix.template gemm_pv</*kQkFollows=*/true>(p, softmax.row_sums, o);
    }
    matrix.gemm_qk(q, s);
    barrier();

    set_priority<0>();
    prefetcher.begin_phase();
    if (UNLIKELY(!plain.contains(block))) mask.apply(blocks, block, s, softmax, o);
    softmax.update_row_max(s, o, q, descales);
    descales = scales.of_block(block + 1);
    softmax.to_probabilities(s, p);
    prefetcher.end_phase();
  } while (++block < own_blocks.end);
  matrix.start_with_pv();
  matrix.template gemm_pv</*kQkFollows=*/false>(p, softmax.row_sums, o);
  set_priority<0>();

  for (; block < blocks.end; ++block) {
    barrier();
    prefetcher.whole_phase();
    barrier();
  }
  if (!trails) barrier();

  RowStats stats[Layout::kRowsPerLane];
  softmax.row_stats(stats);
  UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
    stats[row].row_max = (stats[row].row_max + q.mean_scores[row]) * scales.score_descale;
  }
  const float descale = softmax.output_descale() * scales.value_descale;
  if (job.is_split) {
    Epilogue<Config>::store_partial(Partial<Layout>::at(params, job.partial, wave), Lane(), o,
                                    descale, stats);
  } else {
    Epilogue<Config>::store_output(params, rows, Lane(), o, descale, stats);
  }
}

}  // namespace wavepair

#define ATTENTION_KERNEL(name, ...) \
  EXPORT_KERNEL(name, attention_info<__VA_ARGS__>()) { attention<__VA_ARGS__>(params); }
