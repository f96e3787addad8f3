// What else a wave issues under each MFMA of its matrix phase.
//
// Softmax leaves the vector port few free cycles, so all bookkeeping goes here, in tasks that are
// short enough to hide under one MFMA. Tasks that share an MFMA run in the order of the enum.
#pragma once

#include "common/params.h"

namespace wavepair {

enum Task : u32 {
  kLocateKv = 1 << 0,     // the addresses of the block to prefetch
  kAdvanceKv = 1 << 1,    // on to the block after it, which may be the next job's
  kFindEntries = 1 << 2,  // that block's places in the page table
  kLookUpPages = 1 << 3,  // the load of those entries
  kFindRows = 1 << 4,     // its keys' offsets within their pages
  kLoad0 = 1 << 5,        // the wave's four direct loads, of one subtile each
  kLoad1 = 1 << 6,
  kLoad2 = 1 << 7,
  kLoad3 = 1 << 8,
  kLoadWideK = 1 << 9,        // the further subtiles of a K that is wider than V
  kNextWriteStage = 1 << 10,  // of the ring that the loads write
  kLocateScales = 1 << 11,    // of the next block
  kNextReadStage = 1 << 12,   // of the rings that the products read
  kLocateK = 1 << 13,         // the lane's LDS addresses in that stage, for Q K'
  kLocateV = 1 << 14,         // and for P V
  kCountBlock = 1 << 15,      // the loop's counter
  kPrefetchQ = 1 << 16,       // near a job's end, a batch of the next job's queries

  kNextKeyScale = 1 << 17,    // for the coming Q K'
  kNextValueScale = 1 << 18,  // for the coming P V

  kFindPages = kFindEntries | kLookUpPages | kFindRows,
};

// The tasks under each MFMA of a product. It has few long ones, or kMany short ones.
struct IssueTable {
  static constexpr int kMany = 16;
  u32 under[24];
  u32 after = 0;  // at the start of the softmax phase

  constexpr int place_of(Task task) const {
    int i = 0;
    while (!(under[i] & task)) ++i;
    return i;
  }
};

// The waits in prefetch.h rely on the order of the loads: queries, then pages, then K or V.
// clang-format off
constexpr IssueTable qk_issue_table(int mfmas, bool looks_up, bool microscaled) {
  if (microscaled) {  // its MFMAs are few and short, and its softmax has time to spare
    return {.under = {0, kLocateScales, kLocateV | kNextValueScale},
            .after = kLocateKv | kAdvanceKv | kFindPages | kLoad0 | kLoad1 | kLoad2 | kLoad3 |
                     kNextWriteStage};
  }
  if (mfmas < IssueTable::kMany && !looks_up) {
    return {{kLocateKv, kLoad0 | kLoad1, kLoad2 | kLoad3, kLoadWideK | kLocateScales,
             kNextWriteStage, kAdvanceKv, kLocateV | kNextValueScale}};
  }
  if (mfmas < IssueTable::kMany) {
    return {{kLocateKv, kAdvanceKv, kFindPages, kLoad0 | kLoad1 | kLocateScales,
             kLoad2 | kLoad3, kLoadWideK, kNextWriteStage | kLocateV | kNextValueScale}};
  }
  if (!looks_up) {
    return {{0, kLocateKv, kLoad0, 0, kLoad1, 0, kLoad2, 0, kLoad3, kLoadWideK,
             kNextWriteStage, kLocateScales, kAdvanceKv, kLocateV | kNextValueScale}};
  }
  return {{kLocateKv, kAdvanceKv, kFindEntries, kLookUpPages, kLoad0, kLoad1, kLoad2, kLoad3,
           kLoadWideK, kNextWriteStage, kFindRows, kLocateV | kNextValueScale, kLocateScales}};
}

constexpr IssueTable pv_issue_table(int mfmas) {
  if (mfmas < IssueTable::kMany) {
    return {{kCountBlock, kPrefetchQ, kNextReadStage, kLocateK, kNextKeyScale}};
  }
  return {{kCountBlock, 0, kPrefetchQ, 0, kNextReadStage, kLocateK}};
}
// clang-format on

template <class Config>
struct Issue {
  static constexpr int kQkMfmas = Config::Layout::kKeyTiles * Config::QK::kSteps;
  static constexpr int kPvMfmas = Config::Layout::kChannelTiles * Config::PV::kSteps;
  static constexpr IssueTable kQk =
      qk_issue_table(kQkMfmas, Config::Loader::kLooksUp, is_microscaled(Config::QK::kFormat));
  static constexpr IssueTable kPv = pv_issue_table(kPvMfmas);
};

}  // namespace wavepair
