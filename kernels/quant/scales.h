// The scales of a job's keys and values. A config names one of these two.
//
// Each gives the job's constant factors, and a `Reader` of one word of E8M0 scales for each block.
// The main loop calls the reader's steps for the next block, each where its cost is hidden.
#pragma once

#include "common/tile.h"
#include "isa/math.h"
#include "quant/e8m0.h"

namespace wavepair {

// 16-bit operands have none.
struct NoScales {
  DEVICE NoScales(const Params& params, const Tile&, const WaveTile&, int /*first_block*/)
      : scale_log2(params.scale_log2) {}

  struct Reader {
    DEVICE explicit Reader(const NoScales&) {}
    DEVICE void locate_next(int /*block*/) {}
    DEVICE void load_next() {}
    DEVICE void wait_next() {}
    DEVICE void advance_keys() {}
    DEVICE void advance_values() {}
  };

  float scale_log2;
  static constexpr float score_descale = 1;
  static constexpr float value_descale = 1;
};

// The keys of a block share one scale, and so do its values. Both are bytes of one word.
constexpr int kKeyScaleByte = 0;
constexpr int kValueScaleByte = 1;
constexpr int kScaleBlockKeys = 128;
__attribute__((constant)) const u32 kUnitScales = kUnitScale * 0x0101;

// Packed sequences have a batch stride of one word, which leaves each room for a partial block.
DEVICE u64 block_scales_address(const Params& params, const KvSequence& kv) {
  return params.scales.address(kv.sequence, kv.kv_head, kv.first_row / kScaleBlockKeys);
}

// FP8 operands have the quantizing pass's block scales, or else the caller's descales.
struct Fp8Scales {
  DEVICE Fp8Scales(const Params& params, const Tile& tile, const WaveTile& rows, int first_block) {
    const KvSequence& kv = tile.kv;
    const bool from_pass = params.scales.base && kv.seqlen_k > 0;
    blocks = from_pass ? block_scales_address(params, kv) : u64(&kUnitScales);
    last_block = from_pass ? u32(kv.seqlen_k - 1) / kScaleBlockKeys : 0;
    first_word = word_at(offset_of(first_block));
    mean_key = params.means.address(kv.sequence, kv.kv_head, 0);

    // Masks are -inf, so the factor of the scores must be positive. Q takes its sign.
    const float q = params.q_descale.of(kv.sequence, rows.head);
    const float k = params.k_descale.of(kv.sequence, kv.kv_head);
    value_descale = params.v_descale.of(kv.sequence, kv.kv_head);
    score_descale = maximum(fabs(q * k), 0x1p-64f);
    scale_log2 = params.scale_log2 * score_descale;
    negates_q = q * k < 0;
  }

  class Reader {
   public:
    DEVICE explicit Reader(const Fp8Scales& scales) : of_keys(scales.first_word), scales_(scales) {}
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
    const Fp8Scales& scales_;
    u32 offset_;
    u32 next_;
  };

  // Words past the last block were never written, and might hold kNanScale.
  DEVICE u32 offset_of(u32 block) const { return 4 * min(block, last_block); }
  DEVICE u32 word_at(u32 offset) const { return *(Constant<u32>*)(blocks + offset); }

  u64 blocks;
  u32 last_block;
  u32 first_word;
  u64 mean_key;  // the address of what the pass subtracted from every key
  float score_descale;
  float scale_log2;  // the softmax's, times score_descale
  float value_descale;
  u32 negates_q;
};

}  // namespace wavepair
