// One wave's share of bringing the next block from memory, through registers, into LDS. The leading
// group brings K and the trailing one V, a panel to each wave.
#pragma once

#include "common/tile.h"
#include "gfx942/kv_loader.h"
#include "gfx942/lds.h"

namespace wavepair {

template <class Config>
class KvPrefetcher {
  using QK = typename Config::QK;
  using PV = typename Config::PV;
  using Cursor = FragmentCursor<Config>;
  using Chunk = typename QK::Chunk;
  static constexpr u32 kKeyTiles = Config::Layout::kKeyTiles;
  static_assert(__is_same(Chunk, typename PV::Chunk), "both groups run the same loads");

 public:
  DEVICE KvPrefetcher(const Params& params, const KvSequence& kv,
                      const typename Config::Blocks& blocks, u32 wave, const Lane& lane)
      : KvPrefetcher(params, kv, blocks, wave >= kGroupWaves, wave % kKeyTiles,
                     wave % kGroupWaves / kKeyTiles, lane) {}

  // A softmax phase brings in the next block between these two. Loads that are a block further
  // ahead have longer to arrive, and let the writes end under the softmax, but they hold registers
  // through the matrix phase. Only kernels with small chunks have those to spare.
  static constexpr bool kLoadsAhead = sizeof(Chunk) <= 8;
  DEVICE void begin_phase() {
    if (kLoadsAhead) commit();
    load();
  }
  DEVICE void end_phase() {
    if (!kLoadsAhead) commit();
  }
  DEVICE void whole_phase() { begin_phase(), end_phase(); }

  // Starts the loads of the next block.
  DEVICE void load() {
    loader_.load_next(chunks_);
    sched_barrier();
  }

  // Waits for them, and writes them to LDS.
  DEVICE void commit() {
    sched_barrier();
    if (loads_v_) {
      PV::write(chunks_, slots_);
      sched_barrier();  // or the two branches would share their writes, through copies
    } else {
      QK::write(chunks_, slots_);
    }
    slots_.next_stage();
  }

 private:
  // The wave's panel is in that tile of keys, and that column of panels.
  DEVICE KvPrefetcher(const Params& params, const KvSequence& kv,
                      const typename Config::Blocks& blocks, bool loads_v, u32 key_tile, u32 column,
                      const Lane& lane)
      : loads_v_(loads_v),
        loader_(params, loads_v ? Tensor(params.v) : Tensor(params.k), kv, blocks,
                (loads_v ? PV::load_pattern(lane) : QK::load_pattern(lane))
                    .after(16 * sizeof(Chunk) * column),
                key_tile * kRowsPerLoad),
        slots_(loads_v ? Cursor::kValuesAt + PV::first_byte(key_tile + kKeyTiles * column)
                       : Cursor::kKeysAt + QK::first_byte(key_tile + kKeyTiles * column),
               lane.id) {}

  bool loads_v_;
  typename Config::Loader loader_;
  Cursor slots_;
  Chunk chunks_[4];
};

}  // namespace wavepair
