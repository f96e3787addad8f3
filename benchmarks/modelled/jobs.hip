// Writes down what each wave of a launch would do, by the kernels' own schedule code.
#include "common/block_range.h"

using namespace wavepair;

struct Work {
  int sequence, head, kv_head, first_query, queries, is_split, first_block, end_block, blocks_seen;
};

KERNEL(kWaves) list_jobs(Work* work, const Params* params) {
  const auto [job, tile, is_empty, rows, mask, blocks, own_blocks] =
      BlockRange<BLOCK_KEYS>::assign<WAVE_ROWS>(*params, workgroup_id(), thread_id());
  const int keys = rows.queries ? max(mask.seen_by(rows.queries - 1).end, 0) : 0;
  work[workgroup_id() * kWaves + thread_id()] = {
      int(tile.kv.sequence), int(rows.head), int(tile.kv.kv_head),
      rows.first_query,      rows.queries,   job.is_split,
      blocks.first,          blocks.end,     (keys + BLOCK_KEYS - 1) / BLOCK_KEYS};
}
