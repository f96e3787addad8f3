// What else a wave issues under each MFMA of its matrix phase.
//
// Softmax leaves the vector port few free cycles, so all bookkeeping goes here, in tasks that are
// short enough to hide under one MFMA. Tasks that share an MFMA run in the order of the enum.
#pragma once

#include "common/params.h"

namespace wavepair {

enum Task : u32 {
  kReadList = 1 << 0,     // the number of the block to prefetch, if it is listed
  kCountRows = 1 << 1,    // those of its rows that exist
  kLocateKv = 1 << 2,     // its addresses
  kAdvanceKv = 1 << 3,    // on to the block after it, which may be the next job's
  kFindEntries = 1 << 4,  // that block's places in the page table
  kLookUpPages = 1 << 5,  // the load of those entries
  kFindRows = 1 << 6,     // its keys' offsets within their pages
  kLoad0 = 1 << 7,        // the wave's four direct loads, of one subtile each
  kLoad1 = 1 << 8,
  kLoad2 = 1 << 9,
  kLoad3 = 1 << 10,
  kLoadWideK = 1 << 11,       // the further subtiles of a K that is wider than V
  kNextWriteStage = 1 << 12,  // of the ring that the loads write
  kLocateScales = 1 << 13,    // of the next block
  kNextReadStage = 1 << 14,   // of the rings that the products read
  kLocateK = 1 << 15,         // the lane's LDS addresses in that stage, for Q K'
  kLocateV = 1 << 16,         // and for P V
  kCountBlock = 1 << 17,      // the loop's counter
  kPrefetchQ = 1 << 18,       // near a job's end, a batch of the next job's queries

  kNextKeyScale = 1 << 19,    // for the coming Q K'
  kNextValueScale = 1 << 20,  // for the coming P V
  kPlaceInMask = 1 << 21,     // how far the next block lies past the first that needs no mask

  kLocateBlock = kReadList | kCountRows | kLocateKv,
  kFindPages = kFindEntries | kLookUpPages | kFindRows,
};

// The tasks under each MFMA of a product. It has kSome long ones or kMany short ones, and at head
// dim 64 in FP8 only four.
struct IssueTable {
  static constexpr int kSome = 8, kMany = 16;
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
constexpr IssueTable qk_issue_table(int mfmas, bool paged, bool listed, bool microscaled) {
  if (microscaled) {  // its MFMAs are too short to hide a load
    return {.under = {kReadList, kLocateScales, kLocateV | kNextValueScale, 0,
                      kCountRows | kLocateKv, kAdvanceKv},
            .after = kFindPages | kLoad0 | kLoad1 | kLoad2 | kLoad3 | kNextWriteStage};
  }
  if (mfmas < IssueTable::kSome) {
    return {{kLocateBlock, kLoad0 | kLoad1, kAdvanceKv | kLocateScales | kLocateV | kNextValueScale,
             kNextWriteStage}};
  }
  if (mfmas < IssueTable::kMany && listed) {
    return {{kReadList | kLocateScales, kCountRows | kLocateKv, kAdvanceKv, kFindPages,
             kLoad0 | kLoad1, kLoad2 | kLoad3, kNextWriteStage | kLocateV | kNextValueScale}};
  }
  if (mfmas < IssueTable::kMany && paged) {
    return {{kLocateBlock, kAdvanceKv, kFindPages, kLoad0 | kLoad1 | kLocateScales,
             kLoad2 | kLoad3, kLoadWideK, kNextWriteStage | kLocateV | kNextValueScale}};
  }
  if (mfmas < IssueTable::kMany) {
    return {{kLocateBlock, kLoad0 | kLoad1, kLoad2 | kLoad3, kLoadWideK | kLocateScales,
             kNextWriteStage, kAdvanceKv, kLocateV | kNextValueScale}};
  }
  if (listed) {
    return {{0, kReadList, kCountRows, kLocateKv, kAdvanceKv, kLookUpPages, kLoad0, kLoad1, kLoad2,
             kLoad3, kNextWriteStage, kLocateScales, 0, kLocateV | kNextValueScale}};
  }
  if (paged) {
    return {{0, kLocateBlock, kAdvanceKv, kFindEntries, kLookUpPages, kLoad0, kLoad1, kLoad2,
             kLoad3, kLoadWideK, kNextWriteStage, kFindRows, kLocateV}};
  }
  return {{0, kLocateBlock, kLoad0, 0, kLoad1, 0, kLoad2, 0, kLoad3, kLoadWideK,
           kNextWriteStage, kLocateScales, kAdvanceKv, kLocateV | kNextValueScale}};
}

constexpr IssueTable pv_issue_table(int mfmas) {
  if (mfmas < IssueTable::kSome) {
    return {{kNextReadStage | kLocateK, kCountBlock | kPlaceInMask | kNextKeyScale, kPrefetchQ}};
  }
  if (mfmas < IssueTable::kMany) {
    return {{kCountBlock, kPrefetchQ, kNextReadStage, kLocateK, kNextKeyScale | kPlaceInMask}};
  }
  return {{kCountBlock, 0, kPrefetchQ, 0, kNextReadStage, kLocateK, kNextKeyScale | kPlaceInMask}};
}
// clang-format on

template <class Config>
struct Issue {
  static constexpr int kQkMfmas = Config::Layout::kKeyTiles * Config::QK::kSteps;
  static constexpr int kPvMfmas = Config::Layout::kChannelTiles * Config::PV::kSteps;
  static constexpr IssueTable kQk =
      qk_issue_table(kQkMfmas, Config::Loader::kPaged, Config::Blocks::kListed,
                     is_microscaled(Config::QK::kFormat));
  static constexpr IssueTable kPv = pv_issue_table(kPvMfmas);
};

}  // namespace wavepair
