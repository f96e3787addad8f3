// Which tile of queries, and which KV split of it, a job is.
//
// The hardware deals workgroups to the XCDs in turn, and each XCD has its own L2. Tiles are
// numbered section by section. A section is some KV heads, with their last tiles first, since
// under a causal mask those are the longest.
//
//   Equal tiles    A section is one head, and each XCD takes a run of consecutive tiles.
//   Unequal tiles  A section has heads for every XCD, and jobs take tiles in order, so all XCDs
//                  get the same mix of lengths and end on short tiles.
//
// If the heads divide evenly among the XCDs, each head's keys are read through one L2. One run of
// tiles may be split along the keys (split-KV): those of a partly filled last round, or the
// longest.
#pragma once

#include "common/params.h"

namespace wavepair {

// The XCD swizzle: renumbers 0..count-1 so that the numbers dealt to one XCD become consecutive.
// With 2 XCDs, 0 1 2 3 4 become 0 3 1 4 2.
DEVICE u32 swizzle_by_xcd(u32 dealt, u32 count, const FastDivmod& xcds) {
  const u32 xcd = xcds.remainder(dealt);
  return xcd * xcds.divide(count) + min(xcd, xcds.remainder(count)) + xcds.divide(dealt);
}

struct Job {
  u32 tile;
  bool is_split;
  u32 kv_split;
  u32 partial;  // if split: the number of its partial result in the workspace
};

DEVICE u32 partial_number(const Schedule& schedule, u32 split_tile, u32 kv_split) {
  return kv_split * schedule.split_tiles.value + split_tile;
}

DEVICE Job job_of(const Schedule& schedule, u32 number) {
  const FastDivmod& split = schedule.split_tiles;
  const u32 first = schedule.first_split_tile, partials = split.value * schedule.kv_splits.value;
  const auto in_order = [&](u32 dealt, u32 count) {
    return schedule.equal_tiles ? swizzle_by_xcd(dealt, count, schedule.xcds) : dealt;
  };
  if (number < first) return {in_order(number, first), false, 0, 0};
  if (number >= first + partials) return {number - partials + split.value, false, 0, 0};
  const u32 partial = in_order(number - first, partials);
  return {first + split.remainder(partial), true, split.divide(partial), partial};
}

struct TileCoord {
  u32 batch;
  u32 kv_head;
  u32 index;  // among that head's tiles; see tile.h
};

DEVICE TileCoord coord_of(const Params& params, u32 tile) {
  const Schedule& schedule = params.schedule;
  const FastDivmod& heads = schedule.section_heads;
  const u32 in_section = schedule.section_tiles.remainder(tile);
  const u32 head = schedule.section_tiles.divide(tile) * heads.value +
                   swizzle_by_xcd(heads.remainder(in_section), heads.value, schedule.xcds);
  return {params.kv_heads.divide(head), params.kv_heads.remainder(head), heads.divide(in_section)};
}

}  // namespace wavepair
