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
// A workgroup takes many jobs. Its copies of K and V run on into the next job, and it loads that
// job's queries during this one's last few steps.

#include "common/merge.h"
#include "gfx950/epilogue.h"
#include "gfx950/products.h"
#include "gfx950/quantize.h"
#include "gfx950/queries.h"
#include "gfx950/softmax.h"
#include "gfx950/stream.h"

namespace wavepair {

template <int kDim, class Codes, class Source>
class Wave {
 public:
  using JobPlan = Plan<typename Source::Cursor>;
  using Job = InLanes<JobPlan>;
  static_assert(Rings<kDim>::kBytes + Queue<JobPlan>::kLdsBytes <= 160 * 1024);

  DEVICE Wave(const Params& args, u32 wave, Job& first)
      : trails_(wave >= kGroupWaves),
        rotates_(kFromPass && args.rotates),
        has_means_(kFromPass && args.means.base),
        wants_lse_(args.lse),
        early_batches_(args.format == Format::kFp8 ? QueryLoader<kDim>::kBatches / 2 : kMostEarly),
        fetch_lead_(early_batches_ + wave % kGroupWaves),
        stream_(args, wave, first),
        products_(Lane()),
        queries_(args, Lane()),
        anchor_(Codes::anchor()) {
    queries_.aim((*first).q.window());
    queries_.fetch_from(0);
    stream_.start();
    queries_.await();
    bare_barrier();
  }

  DEVICE void run(Job& job, Job& next) {
    const JobPlan plan = *job;
    const Sweep& sweep = plan.sweep;
    Softmax<Codes> softmax(plan.descales.scale_log2, anchor_);
    stream_.then(next);
    queries_.aim((*next).q.window());
    float mean_score = 0;
    if (__builtin_expect(has_means_, false)) {
      mean_score = queries_.product_with_mean(plan.format, (*job).mean_key);
    }
    const Queries<kDim> q = queries_.finish(plan.format, rotates_, plan.descales.negates_scores);
    Outputs o;
    zero(o);

    if (trails_) bare_barrier();
    attend(sweep, plan.scales, q, softmax, o);
    idle(plan.steps - (sweep.end - sweep.first));
    if (!trails_) bare_barrier();
    store(job, o, softmax.totals(), mean_score);
  }

 private:
  // Only the quantizing pass rotates keys or takes their mean, and what it writes is not paged.
  static constexpr bool kFromPass = __is_same(Source, ContiguousSource);

  // Batches of the next job's queries that there are registers for while the loop runs.
  static constexpr int kMostEarly = 2;

  DEVICE static const Params& args() { return reread_argument<Params>(); }

  // Softmax leaves the vector port few free cycles, so all else issues under matrix instructions.
  DEVICE void attend(const Sweep& sweep, const BlockScales& block_scales, const Queries<kDim>& q,
                     Softmax<Codes>& softmax, Outputs& o) {
    u32 scales = block_scales.first();
    const int first_fetch = max(sweep.end - fetch_lead_, sweep.first + 1);
    const auto fetches = [&](int block) { return u32(block - first_fetch) < early_batches_; };
    int block = sweep.first;
    set_priority<1>();
    products_.read_first_keys(step_);
    do {
      Scores s;
      u32 next_offset;
      products_.score_keys(scales, q, s, [&](int i) {
        stream_.fetch_part(i);
        if (i == 3) next_offset = here(block_scales.offset_of(here(block) + 1));
        if (i == 6) products_.aim_at_values(step_);
      });
      set_priority<0>();
      const u32 next_scales = block_scales.at(next_offset);
      bare_barrier();

      Probabilities p;
      sweep.hide_unseen_keys(block, s);
      softmax.survey(s, p, o);
      softmax.encode(s, 0, p);
      load_together(next_scales);
      products_.read_first_values();
      softmax.encode(s, 1, p);
      // Queries that were fetched a step ago are given a step longer.
      stream_.template await<QueryLoader<kDim>::kBatchLoads>(!fetches(block));
      bare_barrier();

      set_priority<1>();
      products_.weigh_values(step_, scales, p, softmax.sums, o, [&](int i) {
        if (i == 0) block = here(here(block) + 1), step_ = here(here(step_) + 1);
        if (i == 1 && __builtin_expect(fetches(block), false)) {
          if (block == first_fetch) queries_.fetch(0);
          if (block != first_fetch) queries_.fetch(1);
        }
      });
      scales = next_scales;
      pin(scales);
    } while (block < sweep.end);
    set_priority<0>();
    if (block == first_fetch) queries_.fetch(1);  // the job had one step
    queries_.fetch_from(kMostEarly);
  }

  // With nothing to multiply, a wave still makes its copies for the others.
  DEVICE void idle(int steps) {
    for (; steps > 0; --steps, ++step_) {
      stream_.fetch();
      barrier();  // also ends the read of first keys that had no use
      stream_.await();
      bare_barrier();
    }
  }

  DEVICE void store(Job& job, const Outputs& o, RowTotals totals, float mean_score) const {
    const JobPlan plan = *job;
    const float descale = plan.descales.values;
    totals.reference = fma(totals.reference, plan.descales.scores, mean_score);
    if (__builtin_expect(plan.partial, 0)) return store_partial(plan.partial, o, descale, totals);
    store_finished(plan.out, plan.format, o, totals.normalizer() * descale);
    if (!wants_lse_) return;
    const Lane lane;
    const Strip strip = (*job).strip;
    if (lane.half == 0) store_lse(args(), strip, lane.row, totals);
  }

  bool trails_;
  bool rotates_;
  bool has_means_;
  bool wants_lse_;
  u32 early_batches_;
  int fetch_lead_;  // in steps. The waves take turns, or their loads would hold up K and V
  Stream<kDim, Source> stream_;
  Products<kDim> products_;
  QueryLoader<kDim> queries_;
  float anchor_;
  u32 step_ = 0;  // counts through all jobs, and picks the slots of the rings
};

template <int kDim, class Codes, class Source>
DEVICE void attend() {
  using ThisWave = Wave<kDim, Codes, Source>;
  const Params& args = reread_argument<Params>();
  warm_scalar_cache(args);
  Queue<typename ThisWave::JobPlan> queue(args, wave_id());
  if (queue.empty()) return;
  auto job = queue.pop();
  ThisWave wave(args, wave_id(), job);
  bool more;
  do {
    more = !queue.empty();
    auto next = queue.pop();
    wave.run(job, next);
    job = next;
  } while (more);
  await_memory<0>();  // the stream's last copies must not outlive the workgroup's LDS
}

template <int kDim, class Codes, class Source>
constexpr KernelInfo kAttentionInfo = {
    .role = Role::kAttention,
    .threads = kThreads,
    .dtypes = set_of(Format::kBf16, Format::kFp16, Format::kFp8),
    .qk = Format::kFp8,
    .pv = Format::kFp8,
    .p_form = __is_same(Codes, LeanCodes) ? PForm::kLean : PForm::kExact,
    .head_dim = kDim,
    .head_dim_v = kValueChannels,
    .paged = __is_same(Source, PagedSource),
    .features = set_of(Feature::kCausal, Feature::kGqa, Feature::kVarlen),
    .wave_rows = kStripRows,
    .waves = kWaves,
    .block_keys = kBlockKeys,
    .max_jobs = Queue<Plan<typename Source::Cursor>>::kMostRounds,
    .partial_row_bytes = sizeof(Partial<kStripRows>) / kStripRows};

template <int kDim, class Half>
constexpr KernelInfo kQuantizeInfo = {.role = Role::kQuantize,
                                      .threads = kQuantizeThreads,
                                      .dtypes = set_of(kFormatOf<Half>),
                                      .qk = Format::kFp8,
                                      .pv = Format::kFp8,
                                      .head_dim = kDim,
                                      .head_dim_v = kValueChannels,
                                      .block_keys = kBlockKeys};

template <class Half>
constexpr KernelInfo kMeanKeyInfo = {.role = Role::kMeanKey,
                                     .threads = kLanes,
                                     .dtypes = set_of(kFormatOf<Half>),
                                     .workgroup_channels = kSlab};

#define ATTENTION(name, ...) \
  EXPORT_KERNEL(name, kAttentionInfo<__VA_ARGS__>) { attend<__VA_ARGS__>(); }

#define ATTENTION_FOR(name, dim, Codes)                     \
  ATTENTION(attention_##name, dim, Codes, ContiguousSource) \
  ATTENTION(paged_attention_##name, dim, Codes, PagedSource)

ATTENTION_FOR(128_lean, 128, LeanCodes)
ATTENTION_FOR(128_exact, 128, ExactCodes)
ATTENTION_FOR(192_lean, 192, LeanCodes)
ATTENTION_FOR(192_exact, 192, ExactCodes)

#define PASSES_FOR(name, Half)                                                                   \
  EXPORT_KERNEL(quantize_128_##name, kQuantizeInfo<128, Half>) { quantize<128, Half>(params); }  \
  EXPORT_KERNEL(quantize_192_##name, kQuantizeInfo<192, Half>) { quantize<192, Half>(params); }  \
  EXPORT_KERNEL(average_keys_##name, kMeanKeyInfo<Half>) { average_keys<Half>(params); }         \
  EXPORT_KERNEL(merge_##name, merge_info<kStripRows>(kFormatOf<Half>, Rounding::kNearestEven)) { \
    merge<kStripRows>(params, pack_channels<Half>);                                              \
  }

PASSES_FOR(bf16, __bf16)
PASSES_FOR(fp16, _Float16)

}  // namespace wavepair
