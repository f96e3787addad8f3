// The jobs that one workgroup takes, one after another, so that each can load the next one's data.
//
// Jobs are numbered as in common/schedule.h, longest first, and dealt in rounds. Odd rounds run
// backwards, so whoever had the longest of one round has the shortest of the next.
#pragma once

#include "common/mask.h"
#include "gfx950/arguments.h"
#include "gfx950/geometry.h"

namespace wavepair {

struct Work {
  Job job;
  Tile tile;
  BlockRange blocks;

  DEVICE bool exists() const { return tile.queries > 0; }
  DEVICE int end_key() const { return min(blocks.end * kBlockKeys, tile.keys); }
};

class Queue {
 public:
  // After the last job, work with no queries and no keys.
  DEVICE Work pop(const Fp8Arguments& args) {
    Work work;
    do {
      const u32 first = round_ * args.workgroups;
      const u32 number = first + (round_ % 2 ? mirrored(args) : workgroup_id());
      if (max(first, number) >= args.jobs) return {};
      ++round_;
      work.job = job_of(args.schedule, number);
      work.tile = locate_tile<kTileRows>(args, work.job.tile);
    } while (!work.exists());
    const int blocks =
        Mask(work.tile, args.causal).blocks_seen_by<kBlockKeys>(work.tile.queries - 1);
    work.blocks = blocks_of(args.schedule, work.job, blocks);
    return work;
  }

 private:
  // It stays on its XCD. A grid with more than one round is a multiple of the XCDs.
  DEVICE static u32 mirrored(const Fp8Arguments& args) {
    const Divisor& xcds = args.schedule.xcds;
    return args.workgroups - xcds.value - workgroup_id() + 2 * xcds.remainder(workgroup_id());
  }

  u32 round_ = 0;
};

}  // namespace wavepair
