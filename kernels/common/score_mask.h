// What a block's scores may need before softmax: a soft cap, and -inf for the keys that are hidden.
// Most blocks need neither, and pay one scalar compare.
#pragma once

#include "common/mask.h"
#include "isa/math.h"

namespace wavepair {

// The blocks that need nothing.
struct PlainBlocks {
  int first;
  u32 count;

  DEVICE bool contains(int block) const { return u32(block - first) < count; }
};

template <class Config>
class ScoreMask {
  using Layout = typename Config::Layout;
  using Blocks = typename Config::Blocks;
  using Scores = typename Layout::Scores;
  static constexpr int kBlockN = Layout::kBlockN;
  static constexpr bool kMayCap = is_16bit(Config::QK::kFormat) && !Blocks::kListed;

 public:
  // An accumulator times `score_descale` is q . k.
  DEVICE ScoreMask(const Params& params, const Mask& mask, float score_descale)
      : mask_(mask), cap_(kMayCap ? params.softcap * reciprocal(score_descale) : 0) {}

  DEVICE PlainBlocks plain_blocks(const Params& params, const Blocks& blocks) const {
    int first = u32(max(mask_.seen_by(Layout::kRowsPerWave - 1).first, 0) + kBlockN - 1) / kBlockN;
    if constexpr (Blocks::kListed) first = blocks.mean_blocks + 1;
    const int end = u32(max(mask_.seen_by(0).end, 0)) / kBlockN;
    return {first, kMayCap && bit_cast<u32>(params.softcap) ? 0 : u32(max(end - first, 0))};
  }

  DEVICE void apply(const Blocks& blocks, int block, Scores& s, auto& softmax,
                    typename Layout::Outputs& o) const {
    if (kMayCap && UNLIKELY(cap_ != 0)) soft_cap(s);
    if constexpr (Blocks::kListed) {
      if (block < blocks.mean_blocks) return hide_means(blocks, block, s);
      // A mean stands for kBlockN keys, so what the means have added up is weighed by that, once.
      if (block == blocks.mean_blocks) softmax.weigh_so_far(kBlockN, o);
    }
    const typename Layout::Lane lane;
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      const int query = Layout::query(lane, row);
      const KeyRange seen = Blocks::kListed ? mask_.positions_of(0)
                                            : mask_.template seen_by</*kPerLane=*/true>(query);
      UNROLL for (int group = 0; group < kGroups; ++group) {
        const int key = block * kBlockN + 32 * group + Layout::first_key(lane);
        Layout::hide_range(s, row, group, bits_from(seen.end - key) | ~bits_from(seen.first - key));
      }
    }
  }

 private:
  static constexpr int kGroups = kBlockN / 32;  // of keys, with a word of bits each

  // No layout gives a lane the key of bit 31.
  DEVICE static u32 bits_from(int first) { return ~0u << min(max(first, 0), 31); }

  DEVICE static void hide_means(const Blocks& blocks, int block, Scores& s) {
    const auto words = blocks.hidden_means(block);
    const int first_key = Layout::first_key(typename Layout::Lane());
    UNROLL for (int group = 0; group < kGroups; ++group) {
      UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
        Layout::hide(s, row, group, words[group] >> first_key);
      }
    }
  }

  // cap tanh(s / cap) = cap - 2 cap / (e^(2 s / cap) + 1). Near 0 that cancels, and s itself is
  // closer. Either is within 2e-5 of the result.
  DEVICE void soft_cap(Scores& s) const {
    constexpr float kTwoLog2e = 2.88539008f, kLinear = kTwoLog2e / 128;
    const float gain = kTwoLog2e * reciprocal(cap_);
    UNROLL for (int row = 0; row < Layout::kRowsPerLane; ++row) {
      UNROLL for (auto& tile : Layout::of_row(s, row)) {
        UNROLL for (u32 i = 0; i < sizeof(tile) / sizeof(float); ++i) {
          const float x = tile[i] * gain;
          float capped = fma(reciprocal(exp2(x) + 1), -2 * cap_, cap_);
          pin_vgpr(capped);  // or each score would get a branch
          tile[i] = fabs(x) < kLinear ? tile[i] : capped;
          if (i % 4 == 3) sched_barrier();  // more at once would spill
        }
      }
    }
  }

  Mask mask_;
  float cap_;                         // in the accumulator's units; or 0
  [[maybe_unused]] u32 padding_ = 0;  // the compiler would copy unnamed padding byte by byte
};

}  // namespace wavepair
