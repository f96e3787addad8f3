// Sparse attention: a job takes a list of blocks, which passes have chosen for its tile.
//
// A head's keys are blocks of means, one mean for each later block, and then the keys themselves:
//
//   K, V     | means | means | block 0 | block 1 | block 2 | ... | partial block |
//   a list   0, 1, then the blocks that are exact, with the partial one last
//   hidden   a bit for each mean, set if its block is in the list
//
// To the main loop a list is a short sequence: it counts places in the list, and only the loader
// looks up which block each is.
#pragma once

#include "common/block_range.h"

namespace wavepair {

// The records of Params::lists.jobs, in the order in which they run.
struct ListedJob {
  u32 sequence;
  u32 head;  // of q. A tile is consecutive queries of one head, counted from the first
  u32 tile;
  u32 mean_blocks;
  u32 first_entry;  // in lists.blocks and lists.scales
  u32 entries;      // more than mean_blocks, or 0 if there is nothing to do
  u32 first_hidden_word;
  u32 padding;
};

// Places first <= block < end of a list.
template <int kBlockN>
struct BlockList {
  static constexpr bool kListed = true;
  static constexpr int first = 0;

  int end;
  int mean_blocks;
  u64 entries;  // u32: the number of each block in K and V
  u64 scales;   // u32: its BlockDescales
  u64 hidden;

  template <int kRows>
  DEVICE static Assignment<BlockList> assign(const Params& params, u32 number, u32 wave) {
    const BlockLists& lists = params.lists;
    const auto job = bit_cast<ListedJob>(u32x8(((Constant<u32x8>*)lists.jobs)[number]));
    const RowRange all = query_rows(params, job.sequence);
    const Tile tile = {
        .batch = params.cu_seqlens_q ? 0 : job.sequence,
        .first_wave_tile = job.tile * kWaves,
        .first_row = all.first,
        .seqlen_q = int(all.count),
        .kv = KvSequence::of(params, job.sequence, params.heads_per_kv_head.divide(job.head))};
    const u32 query = min((tile.first_wave_tile + wave) * kRows, all.count);
    const WaveTile rows = {.batch = tile.batch,
                           .head = job.head,
                           .first_row = all.first + query,
                           .first_query = int(query),
                           .queries = int(min<u32>(all.count - query, kRows))};
    const BlockList list = {.end = int(job.entries),
                            .mean_blocks = int(job.mean_blocks),
                            .entries = lists.blocks + 4 * u64(job.first_entry),
                            .scales = lists.scales + 4 * u64(job.first_entry),
                            .hidden = lists.hidden + 4 * u64(job.first_hidden_word)};
    const Mask mask(job.entries * kBlockN - u32(-tile.kv.seqlen_k) % kBlockN);
    return {{}, tile, job.entries == 0, rows, mask, list, list};
  }

  DEVICE int size() const { return end; }

  // A bit for each mean of that block.
  DEVICE auto hidden_means(u32 block) const {
    Vector<u32, kBlockN / 32> words;
    UNROLL for (int i = 0; i < kBlockN / 32; ++i) words[i] =
        ((Constant<u32>*)(hidden + block * sizeof(words)))[i];
    return words;
  }
};

}  // namespace wavepair
