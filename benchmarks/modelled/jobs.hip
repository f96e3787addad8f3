// Writes down what each wave of a launch would do, by the kernels' own schedule code.
#include "common/kv_blocks.h"

using namespace wavepair;

struct Work {
  int sequence, head, kv_head, first_query, queries, is_split, first_block, end_block, blocks_seen;
};

KERNEL(kWaves) list_jobs(Work* work, const Params* params) {
  using Blocks = BlockRange<BLOCK_KEYS>;
  const Job job = job_of(params->schedule, workgroup_id());
  const Tile tile = locate_tile<WAVE_ROWS>(*params, job.tile);
  const WaveTile last_queries = wave_tile_of<WAVE_ROWS>(*params, tile, 0);
  const WaveTile rows = wave_tile_of<WAVE_ROWS>(*params, tile, thread_id());
  const Blocks blocks = Blocks::of_job(*params, job, tile, last_queries);
  work[workgroup_id() * kWaves + thread_id()] = {
      int(tile.kv.sequence), int(rows.head), int(tile.kv.kv_head),
      rows.first_query,      rows.queries,   job.is_split,
      blocks.first,          blocks.end,     Blocks::seen_by(*params, tile, rows)};
}
