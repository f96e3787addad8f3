// One wave's share of prefetching K and V into their rings, kPrefetchBlocks ahead of the products.
// It runs on from one job into the next.
//
// Loads complete in order, and `wait_vmcnt<n>` lets the latest n stay in flight. At the wait of
// iteration i these may be outstanding, oldest first:
//
//   issued under   loads                              awaited?
//   QK i - 1       block i + 1, kLoads of them        yes: the next matrix phase reads it
//   PV i - 1       a batch of the next job's queries  only if a page look-up follows
//   QK i           the page look-up for block i + 3   yes: the next `locate` reads it
//   QK i           block i + 2, kLoads or more        no
#pragma once

#include "gfx950/issue_table.h"
#include "gfx950/job_plan.h"
#include "gfx950/job_queue.h"

namespace wavepair {

template <class Config>
class KvPrefetcher {
  using Loader = typename Config::Loader;
  using Share = LoadShare<typename Config::Layout>;
  using Job = InLanes<JobPlan<Config>>;

 public:
  DEVICE KvPrefetcher(const Params& params, u32 wave, Job& first)
      : share_(wave),
        ring_(share_.of_v ? Rings<Config>::values() : Rings<Config>::keys()),
        loader_(params, share_.tensor(params), {share_.tensor(params), share_.first_byte}),
        now_(loads_of(first)),
        next_(now_) {
    if (Loader::kLooksUp) settle_sgprs();
    run(kFindPages);
  }

  // Fills the pipeline, and waits for the first block.
  DEVICE void start() {
    if (Loader::kLooksUp) wait_vmcnt<0>();
    loader_.receive_pages();
    UNROLL for (int i = 1; i <= kPrefetchBlocks; ++i) {
      load_block();
      if (Loader::kLooksUp || i == kPrefetchBlocks) wait();
    }
  }

  DEVICE void continue_with(Job& next) { next_ = loads_of(next); }

  // Runs those of `tasks` that are the prefetcher's.
  DEVICE void run(u32 tasks) {
    if constexpr (Config::Blocks::kListed) {
      if (tasks & kReadList) loader_.read_list();
      if (tasks & kCountRows) loader_.count_rows(now_.cursor);
    }
    if (tasks & kLocateKv) loader_.locate(now_.cursor);
    if (tasks & kAdvanceKv) {
      loader_.advance(now_.cursor);
      if (UNLIKELY(--now_.blocks_left == 0)) now_ = next_;
    }
    if (tasks & kFindEntries) loader_.find_entries(now_.cursor);
    if (tasks & kLookUpPages) loader_.look_up_pages(now_.cursor);
    if (tasks & kFindRows) loader_.find_rows();
    UNROLL for (int i = 0; i < kLoads; ++i) {
      if (tasks & kLoad0 << i) load(i / kValueColumns, i % kValueColumns);
    }
    if (tasks & kLoadWideK && kKeyColumns > kValueColumns && !share_.of_v) {
      UNROLL for (int row = 0; row < kSubtileRows; ++row) {
        UNROLL for (int column = kValueColumns; column < kKeyColumns; ++column) load(row, column);
      }
    }
    if (tasks & kNextWriteStage) {
      const u32 stage = stage_ + ring_.stage_bytes();
      stage_ = pin_sgpr(stage == ring_.stages * ring_.stage_bytes() ? 0 : stage);
    }
  }

  // An iteration's tasks at once.
  DEVICE void load_block() {
    constexpr IssueTable kTable = Issue<Config>::kQk;
    UNROLL for (u32 tasks : kTable.under) run(tasks);
    run(kTable.after);
  }

  // Waits for every block but the latest. A barrier then shows them to the other waves.
  // `follows_queries` says that kQueryLoads loads of queries came just before that block's.
  template <int kQueryLoads = 0>
  DEVICE void wait(bool follows_queries = false) {
    if (kQueryLoads && !Loader::kLooksUp) wait_vmcnt<kLoads + kQueryLoads>();
    if (LIKELY(!follows_queries || Loader::kLooksUp)) wait_vmcnt<kLoads>();
    loader_.receive_pages();
  }

 private:
  static constexpr int kSubtileRows = Share::kKeys / kSubtileKeys;
  static constexpr int kKeyColumns = Config::QK::kRowBytes / kSubtileWidth / Share::kRowShares;
  static constexpr int kValueColumns = Config::PV::kRowBytes / kSubtileWidth / Share::kRowShares;
  static constexpr int kLoads = kSubtileRows * kValueColumns;
  static_assert(kLoads <= 4, "the issue tables place four loads");
  static_assert(kKeyColumns >= kValueColumns, "only K may have further columns");
  static_assert(Config::QK::kRowBytes <= sizeof(kZeroRow), "an idle load reads kZeroRow");

  struct JobLoads {
    typename Loader::Cursor cursor;
    int blocks_left;
    u32 padding = 0;
  };

  DEVICE static JobLoads loads_of(Job& job) { return {(*job).loads, (*job).iterations}; }

  DEVICE void load(int row, int column) const {
    const u32 subtile = ring_.subtile(share_.first_key + kSubtileKeys * row,
                                      share_.first_byte / kSubtileWidth + column);
    loader_.load(row, column, ring_.start + subtile + stage_);
  }

  Share share_;
  Ring ring_;
  Loader loader_;
  JobLoads now_;
  JobLoads next_;
  u32 stage_ = 0;  // in bytes
};

}  // namespace wavepair
