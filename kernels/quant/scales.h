// The scales of a job's keys and values. A config names one of these two.
//
// Each gives the job's constant factors, and each block's descales: at once from `of_block`, or
// from a `Reader`, whose steps a main loop calls a block ahead, each where its cost is hidden.
#pragma once

#include "common/tile.h"
#include "isa/math.h"
#include "quant/e8m0.h"

namespace wavepair {

// The caller's descales for FP8 tensors, which are 1 for others.
struct TensorScales {
  DEVICE TensorScales(const Params& params, const Tile& tile, const WaveTile& rows,
                      const auto& /*own_blocks*/) {
    // Masks are -inf, so the factor of the scores must be positive. Q or K takes its sign.
    const KvSequence& kv = tile.kv;
    const float q = params.q_descale.of(kv.sequence, rows.head);
    const float k = params.k_descale.of(kv.sequence, kv.kv_head);
    value_descale = params.v_descale.of(kv.sequence, kv.kv_head);
    score_descale = maximum(fabs(q * k), 0x1p-64f);
    scale_log2 = params.scale_log2 * score_descale;
    negates_q = q * k < 0;
  }

  DEVICE int of_block(int) const { return 0; }

  struct Reader {
    DEVICE explicit Reader(const TensorScales&) {}
    DEVICE void locate_next(int /*block*/) {}
    DEVICE void load_next() {}
    DEVICE void wait_next() {}
    DEVICE void advance_keys() {}
    DEVICE void advance_values() {}
  };

  float score_descale;
  float scale_log2;  // the softmax's, times score_descale
  float value_descale;
  u32 negates_q;  // for keys that are read in place. A pass negates the others
};

constexpr int kKeyScaleByte = 0;
constexpr int kValueScaleByte = 1;

// The keys of a block share one descale, and so do its values. One word holds both:
//
//   byte 0   K's, as E8M0, for the scaled MFMA
//   byte 1   V's, as E8M0
//   2 and 3  K's, as bf16, since that of INT8 is no power of two
struct BlockDescales {
  DEVICE static BlockDescales of(u32 word) {
    return {bit_cast<float>(word & 0xffff0000), from_e8m0(word >> 8 * kValueScaleByte & 0xff)};
  }
  DEVICE u32 word() const {
    return (bit_cast<u32>(keys) & 0xffff0000) | to_e8m0(keys) << 8 * kKeyScaleByte |
           to_e8m0(values) << 8 * kValueScaleByte;
  }

  float keys;
  float values;
};

__attribute__((constant)) const u32 kUnitScales = 0x3f800000 | kUnitScale * 0x0101;

// Packed sequences have a batch stride of one word, which leaves each room for a partial block.
template <int kBlockN>
DEVICE u64 block_scales_address(const Params& params, const KvSequence& kv) {
  return params.scales.address(kv.sequence, kv.kv_head, kv.first_row / kBlockN);
}

// The rows of Params::smoothing for one sequence and head, which lie end to end.
enum SmoothingRow : u32 { kMeanKey, kKeyFactors, kQueryFactors, kSmoothingRows };

DEVICE u64 smoothing_address(const Params& params, const KvSequence& kv, SmoothingRow row) {
  return params.smoothing.address(kv.sequence, kv.kv_head, row);
}

// The caller's descales, and the block scales of the quantizing pass if it has run.
template <int kBlockN>
struct BlockScales : TensorScales {
  template <class Blocks>
  DEVICE BlockScales(const Params& params, const Tile& tile, const WaveTile& rows,
                     const Blocks& own_blocks)
      : TensorScales(params, tile, rows, own_blocks) {
    const KvSequence& kv = tile.kv;
    if constexpr (Blocks::kListed) {
      blocks = own_blocks.size() ? own_blocks.scales : u64(&kUnitScales);
      last_block = max(own_blocks.size() - 1, 0);
    } else {
      const bool from_pass = params.scales.base && kv.seqlen_k > 0;
      blocks = from_pass ? block_scales_address<kBlockN>(params, kv) : u64(&kUnitScales);
      last_block = from_pass ? u32(kv.seqlen_k - 1) / kBlockN : 0;
    }
    first_word = word_at(offset_of(own_blocks.first));
    smoothing = smoothing_address(params, kv, kMeanKey);
  }

  DEVICE BlockDescales of_block(int block) const {
    return BlockDescales::of(word_at(offset_of(block)));
  }

  class Reader {
   public:
    DEVICE explicit Reader(const BlockScales& scales)
        : of_keys(scales.first_word), scales_(scales) {}
    DEVICE void locate_next(int block) {
      offset_ = pin_sgpr(scales_.offset_of(pin_sgpr(block) + 1));
    }
    DEVICE void load_next() { next_ = scales_.word_at(offset_); }
    DEVICE void wait_next() { wait_scalar_loads(next_); }
    DEVICE void advance_keys() { pin_vgpr(of_keys = next_); }
    DEVICE void advance_values() { pin_vgpr(of_values = of_keys); }

    // The same word, half an iteration apart. Each changes while the other product runs, and so
    // never just after an MFMA has read it.
    u32 of_keys;
    u32 of_values;

   private:
    const BlockScales& scales_;
    u32 offset_;
    u32 next_;
  };

  // Words past the last block were never written, and might hold NaN.
  DEVICE u32 offset_of(u32 block) const { return 4 * min(block, last_block); }
  DEVICE u32 word_at(u32 offset) const { return *(Constant<u32>*)(blocks + offset); }

  u64 blocks;
  u32 last_block;
  u32 first_word;
  u64 smoothing;  // the address of its first SmoothingRow
};

}  // namespace wavepair
