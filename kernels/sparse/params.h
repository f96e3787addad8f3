// The argument of the sparse passes, and the constants of the method.
// wavepair/core/sparse_method.py is its definition in PyTorch, and docs/reference/sparse-kernels.md
// lists the passes.
#pragma once

#define KERNEL_ARGUMENT SparseParams
#include "common/manifest.h"
#include "isa/lanes.h"

namespace wavepair {

constexpr int kFeatures = 64;      // numbers that stand for a token. The tree goes by the first 32
constexpr u32 kAlwaysExact = ~0u;  // in place of a block's error

// An error is an estimate, so the first two bytes of its rank key are enough.
constexpr u32 kBudgetSteps = 2, kErrorBits = 0xffff0000;

// The queries, or the keys. Each array is contiguous, and starts [sequence, head].
struct Tokens {
  Tensor x;
  u64 basis;          // [kFeatures + 1, head dim] in x's type: W, transposed, and then x's mean
  u64 features;       // bf16 [token, 32]
  u64 ranked;         // u32 [place]: what the next split goes by
  u64 order;          // u32 [place]: the token
  u64 earlier_order;  // a copy, while a launch changes it
  u64 node_keys;      // 16 bytes for each place of whole units; see order.h
  u32 heads;
  u32 unit;      // tokens of a tile or of a block
  u32 units;     // the last may be partial
  u32 per_head;  // workgroups of this launch
  u32 outliers;  // tokens before the tree's first
  u32 level;     // of the tree, which has 2^level groups there
  u32 levels;    // that this launch goes down
  u32 rounds;    // of 2-means, for each split
};

struct SparseParams {
  Tokens queries, keys;
  Tensor v, out;
  u64 lse;  // fp32 [sequence, head, token]; or 0
  u32 sequences;
  u32 group;  // query heads for each KV head

  // Attention's operands, with contiguous rows. Its output replaces the queries.
  Tensor q_ordered, k_ordered, v_ordered;
  u64 lse_ordered;
  u32 mean_blocks;   // before the keys and values; see common/block_list.h
  u32 whole_blocks;  // a partial one has no mean

  u64 k_variances;  // bf16 [sequence, KV head, block, channel]
  u64 v_variances;  // fp32 [sequence, KV head, block]
  float scale_log2;
  u32 row_step;  // a tile's errors are summed over every so many of its rows

  // Each tile has a row of mean_blocks + keys.units words in `lists.blocks`. Until its list is
  // written there, that holds a rank key for each block's error, and 0 for the means.
  BlockLists lists;
  u64 counts;        // u32 [tile]: the entries of its list
  Tensor kv_scales;  // those of the quantizing pass, if it has run

  u32 floor;   // blocks that every tile gets
  u32 budget;  // of each sequence

  // The budget's radix selection. Each workgroup has a share of a sequence's tiles.
  u64 histograms;  // [sequence, share]
  u64 searches;    // [sequence, step]
  u32 shares;
  u32 wave_tiles;  // of a share, for each of its waves
  u32 step;

  DEVICE u32 list_words() const { return mean_blocks + keys.units; }
  DEVICE u32 hidden_words() const { return mean_blocks * keys.unit / 32; }
  DEVICE u32 tiles_of_sequence() const { return queries.heads * queries.units; }

  // `tile` counts over all sequences and heads.
  DEVICE Global<u32>* list_of(u32 tile) const {
    return (Global<u32>*)lists.blocks + u64(tile) * list_words();
  }
  DEVICE Global<u32>* errors_of(u32 tile) const { return list_of(tile) + mean_blocks; }
};

DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// A pass that takes queries and keys together gives its first workgroups to the queries.
struct HeadOfTokens {
  DEVICE static HeadOfTokens of_workgroup() {
    const auto& params = reload_kernarg<SparseParams>();
    const u32 for_queries = params.sequences * params.queries.heads * params.queries.per_head;
    const bool is_keys = workgroup_id() >= for_queries;
    const Tokens& tokens = (&params.queries)[is_keys];
    const u32 workgroup = workgroup_id() - (is_keys ? for_queries : 0);
    const u32 number = readfirstlane(workgroup / tokens.per_head);
    return {tokens, is_keys, number, workgroup - number * tokens.per_head};
  }

  DEVICE u32 sequence() const { return readfirstlane(number / tokens.heads); }
  DEVICE u32 head() const { return number - sequence() * tokens.heads; }

  // This head's part of an array with so many items for each token.
  template <class T>
  DEVICE Global<T>* part(u64 array, u32 items = 1) const {
    return (Global<T>*)array + u64(number) * tokens.x.rows * items;
  }

  const Tokens& tokens;
  bool is_keys;
  u32 number;  // sequence * heads + head
  u32 index;   // among the head's workgroups
};

// One token from each of kCount equal runs. Equal steps could keep to one column of a video.
template <int kCount>
DEVICE u32 sample_of(u32 run, u32 tokens) {
  constexpr u32 kGolden = 40503;  // 2^16 / the golden ratio
  return u64((run << 16 | (run * kGolden & 0xffff)) * (0x10000 / kCount)) * tokens >> 32;
}

// For a pass that takes any type and head dim, the defaults.
template <class Half = void>
constexpr KernelInfo sparse_info(u32 waves, u32 head_dim = 0, u32 workgroup_rows = 0) {
  return {.role = Role::kSparse,
          .threads = waves * kLanes,
          .dtypes = __is_same(Half, void) ? 0 : set_of(kFormatOf<Half>),
          .head_dim = head_dim,
          .waves = waves,
          .workgroup_rows = workgroup_rows};
}

}  // namespace wavepair
