// The main loop of gfx950 (MI355X), for every config. A workgroup is persistent: it takes many
// jobs.
//
// Waves w and w + 4 share a SIMD and run one phase apart (ping-pong), so one multiplies while the
// other does softmax. Every | is a barrier:
//
//   waves 0-3   QK 0     | softmax 0 | PV 0, QK 1 | ... | PV n      | store, next QK 0 | softmax 0
//               load K 2 |           | load K 3   |     |           |                  |
//   waves 4-7            | QK 0      | softmax 0  | ... | softmax n | PV n, store      | next QK 0
//                        | load V 2  |            |     |           |                  |
//
// The prefetch of K and V runs on into the next job, whose queries are loaded during this job's
// last few iterations.
#pragma once

#include "common/config.h"
#include "gfx950/epilogue.h"
#include "gfx950/gemm.h"
#include "gfx950/prefetch.h"
#include "gfx950/q_loader.h"

namespace wavepair {

// What a wave keeps from one job to the next.
template <class Config>
class Mainloop {
  using Layout = typename Config::Layout;
  using QK = typename Config::QK;
  using PV = typename Config::PV;
  using Softmax = typename Config::Softmax;
  using QLoader = QueryLoader<QK>;
  using Plan = JobPlan<Config>;
  using Job = InLanes<Plan>;
  using Outputs = typename Layout::Outputs;

 public:
  DEVICE Mainloop(const Params& params, u32 wave, Job& first)
      : trails_(wave >= kGroupWaves),
        needs_lse_(params.lse || params.sinks),
        qk_(params, Config::Loader::kPaged),
        prefetcher_(params, wave, first),
        matrix_(Lane()),
        queries_(QK::query_format(params.format) == Format::kFp8, params.q, Lane()),
        query_lead_(queries_.early_batches() + wave % kGroupWaves),
        softmax_setup_(params) {
    queries_.locate((*first).q.buffer());
    queries_.load_from(0);
    qk_.prefetch(first);
    prefetcher_.start();
    queries_.wait();
    unfenced_barrier();
  }

  DEVICE void run(Job& job, Job& next) {
    const Plan plan = *job;
    Softmax softmax(softmax_setup_, plan.scales.scale_log2, plan.keys);
    prefetcher_.continue_with(next);
    queries_.locate((*next).q.buffer());
    const typename QK::Queries q = qk_.prepare(queries_.raw, softmax.query_gain(), plan, job);
    Outputs o;
    Layout::zero(o);

    if (trails_) unfenced_barrier();
    if (UNLIKELY(plan.idle_before)) idle(plan.idle_before);
    attend(plan, job, q, softmax, o);
    idle((*job).idle_after);
    qk_.prefetch(next);
    if (!trails_) unfenced_barrier();
    RowStats stats[1];
    softmax.row_stats(stats);
    store(job, o, stats[0], q.mean_score);
  }

 private:
  DEVICE void attend(const Plan& plan, Job& job, const typename QK::Queries& q, Softmax& softmax,
                     Outputs& o) {
    constexpr int kTiles = Layout::kKeyTiles;
    constexpr int kFirstTiles = max(kTiles / 2, (PV::kStepKeys + kMmaSize - 1) / kMmaSize);
    const auto& blocks = plan.own_blocks;
    typename Config::Scales::Reader scales(plan.scales);
    int block = blocks.first;
    u32 past_first_plain = block - plan.plain.first;  // counted under an MFMA, to spare the softmax

    const int first_q_block = max(blocks.end - query_lead_, blocks.first + 1);
    const auto loads_queries = [&] {
      return u32(block - first_q_block) < queries_.early_batches();
    };
    const auto run_tasks = [&](u32 tasks) {
      prefetcher_.run(tasks);
      if (tasks & kLocateScales) scales.locate_next(block);
      if (tasks & kNextKeyScale) scales.advance_keys();
      if (tasks & kNextValueScale) scales.advance_values();
      matrix_.run(tasks);
      if (tasks & kCountBlock) block = pin_sgpr(pin_sgpr(block) + 1);
      if (tasks & kPlaceInMask) past_first_plain = pin_sgpr(pin_sgpr(block) - plan.plain.first);
      if (tasks & kPrefetchQ && UNLIKELY(loads_queries())) {
        if (block == first_q_block) queries_.load(0);
        if (block != first_q_block) queries_.load(1);
      }
    };

    align_code<5>();  // so that edits to the prologue cannot shift the loop's alignment
    set_priority<1>();
    matrix_.read_first_keys();
    do {
      typename Layout::Scores s;
      matrix_.gemm_qk(scales, q, softmax.origin(), s,
                      [&](int i) { run_tasks(Issue<Config>::kQk.under[i]); });
      set_priority<0>();
      scales.load_next();
      unfenced_barrier();

      run_tasks(Issue<Config>::kQk.after);
      typename PV::Probabilities p;
      if (UNLIKELY(past_first_plain >= plan.plain.count)) {
        const Plan fresh = *job;  // so that the mask holds no SGPR through the loop
        fresh.mask.apply(fresh.own_blocks, block, s, softmax, o);
      }
      softmax.update_row_max(s, o, QK::score_map(q, scales));
      softmax.template to_probabilities<0, kFirstTiles>(s, p);
      scales.wait_next();  // it shares a counter with the LDS reads, which must stay in flight
      matrix_.read_first_values();
      if (Layout::kHeadDimV == 64) align_code();  // its softmax ends alone, at the rate of fetch
      if constexpr (kFirstTiles < kTiles)
        softmax.template to_probabilities<kFirstTiles, kTiles>(s, p);
      prefetcher_.template wait<QLoader::kMostEarly ? QLoader::kBatchLoads : 0>(loads_queries());
      set_priority<1>();
      unfenced_barrier();

      matrix_.gemm_pv(scales, p, softmax.row_sums[0], o,
                      [&](int i) { run_tasks(Issue<Config>::kPv.under[i]); });
    } while (block < blocks.end);
    set_priority<0>();
    if (QLoader::kMostEarly && block == first_q_block)
      queries_.load(1);  // the wave had only one block
    queries_.load_from(QLoader::kMostEarly);
  }

  // Outside its own blocks a wave has nothing to multiply, but the others still need its loads.
  DEVICE void idle(int iterations) {
    for (; iterations > 0; --iterations) {
      matrix_.run(kNextReadStage);
      prefetcher_.load_block();
      barrier();  // the fence ends the reads of first keys that `gemm_pv` left unused
      prefetcher_.wait();
      unfenced_barrier();
    }
  }

  DEVICE void store(Job& job, const Outputs& o, RowStats stats, float mean_score) const {
    const Plan plan = *job;
    const float descale = plan.scales.value_descale;
    stats.row_max = (stats.row_max + mean_score) * plan.scales.score_descale;
    if (UNLIKELY(plan.partial))
      return Epilogue<Layout>::store_partial(plan.partial, o, descale, stats);
    float normalizer = RowEnd(stats, 0).normalizer;
    if (UNLIKELY(needs_lse_)) {
      const Params& params = reload_kernarg<Params>();
      const WaveTile rows = (*job).rows;
      const RowEnd end(stats, params, rows.head);
      const Lane lane;
      if (params.lse && lane.half == 0) store_lse(params, rows, lane.row, end.lse);
      normalizer = end.normalizer;
    }
    Epilogue<Layout>::store_output(
        plan.out, is_16bit(PV::kFormat) ? plan.out_row_bytes : 2 * Layout::kHeadDimV,
        QK::query_format(plan.format), o, normalizer * descale);
  }

  bool trails_;
  bool needs_lse_;
  QK qk_;
  KvPrefetcher<Config> prefetcher_;
  MatrixPhase<Config> matrix_;
  QLoader queries_;
  int query_lead_;  // in blocks. The waves take turns, or their loads would hold up K and V
  typename Softmax::Setup softmax_setup_;
};

template <class Config>
DEVICE void attention() {
  const Params& params = reload_kernarg<Params>();
  prefetch_scalar_cache(params);
  JobQueue<JobPlan<Config>> queue(params, wave_id());
  if (queue.empty()) return;
  auto job = queue.pop();
  Mainloop<Config> mainloop(params, wave_id(), job);
  bool more;
  do {
    more = !queue.empty();
    auto next = queue.pop();
    mainloop.run(job, next);
    job = next;
  } while (more);
  wait_vmcnt<0>();  // the last prefetches must not outlive the workgroup's LDS
}

}  // namespace wavepair

#define ATTENTION_KERNEL(name, ...)                                                            \
  EXPORT_KERNEL(name, attention_info<__VA_ARGS__>(JobQueue<JobPlan<__VA_ARGS__>>::kMaxJobs)) { \
    attention<__VA_ARGS__>();                                                                  \
  }
