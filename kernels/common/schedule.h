// Which tile of queries, and which part of its keys, a workgroup takes.
//
// The hardware deals workgroups to the XCDs in turn, and each XCD has its own L2. Tiles are
// numbered section by section; a section is some KV heads, with their last (under a causal mask,
// longest) tiles first.
//
//   Equal tiles    A section is one head, and each XCD takes a run of consecutive tiles.
//   Unequal tiles  A section has heads for every XCD, and workgroups take tiles in order, so all
//                  XCDs get the same mix of lengths and end on short tiles.
//
// If the heads divide evenly among the XCDs, each head's keys are read through one L2. A run of
// tiles may be split along their keys: those of a partly filled last round, or the longest.
#pragma once

#include "common/params.h"

namespace wavepair {

// Renumbers 0..count-1 so that the numbers that are dealt to one XCD become consecutive.
DEVICE u32 gather_by_xcd(u32 dealt, u32 count, const FastDivmod& xcds) {
  const u32 xcd = xcds.remainder(dealt);
  return xcd * xcds.divide(count) + min(xcd, xcds.remainder(count)) + xcds.divide(dealt);
}

struct Job {
  u32 tile;
  bool is_split;
  u32 part;
  u32 slot;  // in the workspace, if split
};

DEVICE u32 slot_of(const Schedule& schedule, u32 split_tile, u32 part) {
  return part * schedule.split_tiles.value + split_tile;
}

DEVICE Job job_of(const Schedule& schedule, u32 workgroup) {
  const FastDivmod& split = schedule.split_tiles;
  const u32 first = schedule.first_split_tile, slots = split.value * schedule.kv_splits.value;
  const auto in_order = [&](u32 dealt, u32 count) {
    return schedule.equal_tiles ? gather_by_xcd(dealt, count, schedule.xcds) : dealt;
  };
  if (workgroup < first) return {in_order(workgroup, first), false, 0, 0};
  if (workgroup >= first + slots) return {workgroup - slots + split.value, false, 0, 0};
  const u32 slot = in_order(workgroup - first, slots);
  return {first + split.remainder(slot), true, split.divide(slot), slot};
}

struct TilePlace {
  u32 batch;
  u32 kv_head;
  u32 index;  // among that head's tiles; see tile.h
};

DEVICE TilePlace place_of(const Params& args, u32 tile) {
  const Schedule& schedule = args.schedule;
  const FastDivmod& heads = schedule.section_heads;
  const u32 in_section = schedule.section_tiles.remainder(tile);
  const u32 head = schedule.section_tiles.divide(tile) * heads.value +
                   gather_by_xcd(heads.remainder(in_section), heads.value, schedule.xcds);
  return {args.kv_heads.divide(head), args.kv_heads.remainder(head), heads.divide(in_section)};
}

// Blocks of keys, first <= block < end. Never empty: a block of masked keys does no harm.
struct BlockRange {
  int first;
  int end;
};

DEVICE BlockRange blocks_of(const Schedule& schedule, const Job& job, int blocks) {
  const int share =
      job.is_split ? schedule.kv_splits.divide(blocks + schedule.kv_splits.value - 1) : blocks;
  const int first = job.part * share;
  return {first, max(first + 1, min(first + share, blocks))};
}

}  // namespace wavepair
