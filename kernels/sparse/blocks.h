// The pass that copies K and V in their order, and finds each block's means and variances.
#pragma once

#include "sparse/params.h"

#include "sparse/mma.h"

namespace wavepair {

// A wave takes a block, and a lane 8 channels of some of its rows.
template <class Half, int kHeadDim>
class OrderedBlocks {
  static constexpr int kWaves = 4, kRowLanes = kHeadDim / 8, kRows = kLanes / kRowLanes;

 public:
  static constexpr KernelInfo kInfo = sparse_info<Half>(kWaves, kHeadDim, kWaves);

  DEVICE static void run(const SparseParams& params) {
    const auto own = HeadOfTokens::of_workgroup();
    const Tokens& keys = params.keys;
    const u32 block = own.index * kWaves + wave_id(), lane = thread_id() % kLanes;
    if (block >= keys.units) return;
    const u32 sequence = own.sequence(), head = own.head();
    const auto chunk = [&](const Tensor& tensor, u32 row) {
      return (Global<u32x4>*)tensor.address(sequence, head, row) + lane % kRowLanes;
    };
    const auto store = [&](u32 row, u32x4 key, u32x4 value) {
      *chunk(params.k_ordered, row) = key, *chunk(params.v_ordered, row) = value;
    };

    constexpr int kDepth = 4;
    const u32 mean_rows = params.mean_blocks * keys.unit;
    Moments k, v;
    const u32 first = block * keys.unit, end = min(first + keys.unit, keys.x.rows);
    const auto order = own.part<u32>(keys.order);
    u32 tokens = 0;
    for (u32 start = first; start < end; start += kDepth * kRows) {
      if (start % kLanes == 0) tokens = order[min(start + lane, end - 1)];
      u32x4 key_rows[kDepth], value_rows[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const u32 token = bpermute(tokens, start + i * kRows + lane / kRowLanes);
        key_rows[i] = *chunk(keys.x, token), value_rows[i] = *chunk(params.v, token);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        k.add_row(key_rows[i]), v.add_row(value_rows[i]);
        const u32 place = start + i * kRows + lane / kRowLanes;
        if (place < end) store(mean_rows + place, key_rows[i], value_rows[i]);
      }
    }
    if (end - first < keys.unit) return;  // a partial block is always exact

    k.finish(keys.unit), v.finish(keys.unit);
    float v_variance = 0;
    UNROLL for (int i = 0; i < 8; ++i) v_variance += v.squares[i];
    v_variance = butterfly<1, kRowLanes / 2>(v_variance, add);

    // The last mean also pads its block of means: zeros could spoil that block's scale in 8 bits.
    const u32 last = block + 1 == params.whole_blocks ? mean_rows - 1 : block;
    const u32x4 key = narrow<Half>(k.sum), value = narrow<Half>(v.sum);
    for (u32 row = block + lane / kRowLanes; row <= last; row += kRows) store(row, key, value);
    if (lane >= kRowLanes) return;
    const u64 number = u64(own.number) * keys.units + block;
    // The outliers' spread would leave the other blocks no weight.
    ((Global<u32x4>*)params.k_variances)[number * kRowLanes + lane] =
        block ? as_operand(k.squares.lo, k.squares.hi) : 0;
    if (lane == 0) ((Global<float>*)params.v_variances)[number] = v_variance;
  }

 private:
  struct Moments {
    DEVICE void add_row(u32x4 values) {
      const f32x8 x = widen<Half>(values);
      UNROLL for (int i = 0; i < 8; ++i) sum[i] += x[i], squares[i] = fma(x[i], x[i], squares[i]);
    }

    // Makes them the mean and the variance. `rows` is a power of two, so a constant stays exact.
    DEVICE void finish(u32 rows) {
      const auto mean_of = [&](float x) {
        return butterfly<kRowLanes, kLanes / 2>(x, add) * reciprocal(rows);
      };
      UNROLL for (int i = 0; i < 8; ++i) {
        sum[i] = mean_of(sum[i]);
        squares[i] = fmax(fma(-sum[i], sum[i], mean_of(squares[i])), 0);
      }
    }

    f32x8 sum = 0, squares = 0;
  };
};

}  // namespace wavepair
