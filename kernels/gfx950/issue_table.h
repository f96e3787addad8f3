// What else a wave issues under each MFMA of its matrix phase.
//
// Softmax leaves the vector port few free cycles, so all bookkeeping goes here, in tasks that are
// short enough to hide under one MFMA. Tasks that share an MFMA run in the order of the enum.
#pragma once

#include "isa/types.h"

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
constexpr IssueTable kIssueTable</*cycles of an MFMA=*/64, /*paged=*/false> = {
    .qk = {kLocateKv, kLoad0 | kLoad1, kLoad2 | kLoad3, kLoadWideK | kLocateScales, kNextWriteStage,
           kAdvanceKv, kLocateV | kNextValueScale},
    .pv = {kCountBlock, kPrefetchQ, kNextReadStage, kLocateK, kNextKeyScale}};

template <>
constexpr IssueTable kIssueTable<64, true> = {
    .qk = {kLocateKv, kAdvanceKv, kFindPages, kLoad0 | kLoad1 | kLocateScales, kLoad2 | kLoad3,
           kLoadWideK, kNextWriteStage | kLocateV | kNextValueScale},
    .pv = {kCountBlock, kPrefetchQ, kNextReadStage, kLocateK, kNextKeyScale}};

template <>
constexpr IssueTable kIssueTable<32, false> = {
    .qk = {0, kLocateKv, kLoad0, 0, kLoad1, 0, kLoad2, 0, kLoad3, kLoadWideK, kNextWriteStage, 0,
           kAdvanceKv, kLocateV},
    .pv = {kCountBlock, 0, kPrefetchQ, 0, kNextReadStage, kLocateK}};

template <>
constexpr IssueTable kIssueTable<32, true> = {
    .qk = {kLocateKv, kAdvanceKv, kFindEntries, kLookUpPages, kLoad0, kLoad1, kLoad2, kLoad3,
           kLoadWideK, kNextWriteStage, kFindRows, kLocateV},
    .pv = {kCountBlock, 0, kPrefetchQ, 0, kNextReadStage, kLocateK}};

}  // namespace wavepair
