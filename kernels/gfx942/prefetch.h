// One wave's share of bringing the next block from memory, through registers, into LDS. The leading
// group brings K and the trailing one V, a key tile to each wave.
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
  static constexpr int kWaveFragments = QK::kFragments / kGroupWaves;
  static_assert(Config::Layout::kBlockN == kGroupWaves * kRowsPerLoad, "a wave loads 16 keys");
  static_assert(kWaveFragments * 16 == sizeof(Chunks), "a lane loads four chunks");

 public:
  DEVICE KvPrefetcher(const Params& params, const Tile& tile, const typename Config::Blocks& blocks,
                      u32 wave, const Lane& lane)
      : loads_v_(wave >= kGroupWaves),
        loader_(params, loads_v_ ? Tensor(params.v) : Tensor(params.k), tile.kv,
                loads_v_ ? PV::load_pattern(lane) : QK::load_pattern(lane),
                {.first = blocks.first_key(blocks.first) + int(wave % kGroupWaves) * kRowsPerLoad,
                 .stride = Config::Layout::kBlockN,
                 .end = blocks.end_key(tile)}),
        slots_((loads_v_ ? Cursor::kValuesAt : Cursor::kKeysAt) +
                   wave % kGroupWaves * kWaveFragments * Cursor::kFragmentBytes,
               lane.id) {}

  // Starts the loads of the next block.
  DEVICE void load() {
    loader_.load_next(chunks_);
    sched_barrier();
  }

  // Waits for them, and writes them to LDS.
  DEVICE void commit() {
    sched_barrier();
    if (loads_v_) {
      UNROLL for (int i = 0; i < kWaveFragments; ++i) slots_[i] = PV::to_fragment(chunks_, i);
      sched_barrier();  // or the two branches would share their writes, through copies
    } else {
      UNROLL for (int i = 0; i < kWaveFragments; ++i) slots_[i] = QK::to_fragment(chunks_, i);
    }
    slots_.next_stage();
  }

 private:
  bool loads_v_;
  typename Config::Loader loader_;
  Cursor slots_;
  Chunks chunks_;
};

}  // namespace wavepair
