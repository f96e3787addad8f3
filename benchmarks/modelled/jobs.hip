// Writes down what each wave of a launch would do, by the kernels' own schedule code.
#include "common/mask.h"

using namespace wavepair;

struct Work {
  int sequence, head, kv_head, first_query, queries, is_split, first_block, end_block, blocks_seen;
};

KERNEL(kStrips) list_jobs(Work* work, const Params* args) {
  const Job job = job_of(args->schedule, workgroup_id());
  const Tile tile = locate_tile<STRIP_ROWS>(*args, job.tile);
  const Strip last_queries = strip_of<STRIP_ROWS>(*args, tile, 0);
  const Strip strip = strip_of<STRIP_ROWS>(*args, tile, thread_id());
  const BlockRange range =
      blocks_of(args->schedule, job, blocks_seen<BLOCK_KEYS>(tile, last_queries, args->causal));
  work[workgroup_id() * kStrips + thread_id()] = {
      int(tile.sequence), int(strip.head), int(tile.kv_head),
      strip.first_query,  strip.queries,   job.is_split,
      range.first,        range.end,       blocks_seen<BLOCK_KEYS>(tile, strip, args->causal)};
}
