// Writes down what each workgroup of a launch would do, by the kernels' own schedule code.
#include "common/mask.h"

using namespace wavepair;

struct Work {
  int sequence, head, kv_head, first_query, queries, is_split, first_block, end_block, tile_blocks;
};

KERNEL(64) list_jobs(Work* work, const Arguments* args) {
  const Job job = job_of(args->schedule, workgroup_id());
  const Tile tile = locate_tile<TILE_ROWS>(*args, job.tile);
  const int blocks = Mask(tile, args->causal).blocks_seen_by<BLOCK_KEYS>(tile.queries - 1);
  const BlockRange range = blocks_of(args->schedule, job, blocks);
  work[workgroup_id()] = {int(tile.sequence), int(tile.head), int(tile.kv_head),
                          tile.first_query,   tile.queries,   job.is_split,
                          range.first,        range.end,      blocks};
}
