// What else a wave issues under each MFMA of its matrix phase.
//
// Softmax leaves the vector port few free cycles, so all bookkeeping goes here, in tasks that are
// short enough to hide under one MFMA. Tasks that share an MFMA run in the order of the enum.
#pragma once

#include "isa/types.h"

namespace wavepair {

enum Task : u32 {
  kLocateKv = 1 << 0,      // the addresses of the block to prefetch
  kAdvanceKv = 1 << 1,     // on to the block after it, which may be the next job's
  kLookUpPages = 1 << 2,   // for that one
  kLoad0 = 1 << 3,         // the wave's direct loads: one subtile each
  kLoad1 = kLoad0 << 1,    //
  kLoad2 = kLoad0 << 2,    //
  kLoad3 = kLoad0 << 3,    //
  kLoadWideK = 1 << 7,     // the further subtiles of a K that is wider than V
  kNextStage = 1 << 8,     // of the ring that the loads write
  kLocateScales = 1 << 9,  // of the next block
  kLocateV = 1 << 10,      // the lane's LDS addresses for P V
  kCountBlock = 1 << 11,   // the loop's counters
  kPrefetchQ = 1 << 12,    // near a job's end, a batch of the next job's queries
};

// The tasks under each MFMA of the two products.
struct IssueTable {
  static constexpr int kMostMfmas = 24;
  u32 qk[kMostMfmas];
  u32 pv[kMostMfmas];
};

// The waits in prefetch.h rely on the order of the loads: queries, then pages, then K or V.
template <int kMfmaCycles, bool kPaged>
extern const IssueTable kIssueTable;

template <>
constexpr IssueTable kIssueTable<64, false> = {
    .qk = {kLocateKv, kLoad0 | kLoad1, kLoad2 | kLoad3, kLoadWideK | kLocateScales, kNextStage,
           kAdvanceKv, kLocateV},
    .pv = {kCountBlock, kPrefetchQ}};

template <>
constexpr IssueTable kIssueTable<64, true> = {
    .qk = {kLocateKv, kAdvanceKv, kLookUpPages, kLoad0 | kLoad1 | kLocateScales, kLoad2 | kLoad3,
           kLoadWideK, kNextStage | kLocateV},
    .pv = {kCountBlock, kPrefetchQ}};

}  // namespace wavepair
