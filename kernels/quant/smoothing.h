// The pass that finds, for each sequence and KV head, how to smooth Q and K before quantizing.
//
//   k' = (k - mean) / b        q' = q * b        q' . k' = q . k - q . mean
//
// Subtracting one vector from all keys leaves softmax as it was (SageAttention), and b balances
// each channel between Q and K (SmoothQuant). Any mean and any b keep the result exact, so both are
// estimated from a sample, and a channel that would gain little is left alone.
#pragma once

#include "common/manifest.h"
#include "quant/kv_rows.h"
#include "quant/scales.h"

namespace wavepair {

// A workgroup takes one head of one sequence, a channel to each thread.
template <class Half, int kHeadDim>
class Smooth {
  static constexpr int kHeadWaves = kHeadDim / kLanes;

 public:
  static constexpr KernelInfo kInfo = {.role = Role::kSmooth,
                                       .threads = kHeadDim,
                                       .dtypes = set_of(kFormatOf<Half>),
                                       .head_dim = kHeadDim,
                                       .workgroup_rows = kSmoothingRows};

  DEVICE static void run(const Params& params) {
    const auto kv = KvSequence::of(params, params.kv_heads.divide(workgroup_id()),
                                   params.kv_heads.remainder(workgroup_id()));
    const u32 lane = lane_id(), channel = thread_id();
    float keys[kSamples], queries[kSamples];
    const u64 key = key_address(params, kv, lane);
    if (params.kv_format == Format::kFp8) {
      const float sign = key_sign(params, kv);
      gather<unsigned char>(key, channel, keys,
                            [&](u32 code) { return unpack_fp8<false>(code)[0] * sign; });
    } else {
      gather<Half>(key, channel, keys, to_float);
    }
    gather<Half>(query_address(params, kv, lane), channel, queries, to_float);
    const Moments k = moments(keys), q = moments(queries);

    // A mean under half a deviation may be noise, and would save under 12% of the error.
    const bool removes = params.removes_mean && 4 * k.mean * k.mean > k.variance;

    // b = (rms k / rms q)^(1/2) equalizes the two. But each side is only brought down as far as
    // its other channels: more would gain little, and risk the rows that the sample missed.
    __attribute__((shared)) static f32x2 totals[2][kHeadWaves];
    const float k_size = relative_size(removes ? k.variance : k.power(), totals[0]);
    const float q_size = relative_size(q.power(), totals[1]);
    const float log_b = med3((k_size - q_size) / 2, -fmax(q_size, 0), fmax(k_size, 0));
    const int shift = fabs(log_b) >= 1 ? __builtin_rintf(med3(log_b, -kMostShift, kMostShift)) : 0;

    const auto store = [&](SmoothingRow row, float value) {
      ((Global<Half>*)smoothing_address(params, kv, row))[channel] = Half(value);
    };
    store(kMeanKey, removes ? k.mean : 0);
    store(kKeyFactors, __builtin_ldexpf(1, -shift));
    store(kQueryFactors, __builtin_ldexpf(kRotationDescale, shift));
  }

 private:
  static constexpr int kSamples = kLanes;  // evenly spaced tokens
  static constexpr float kMostShift = 7;   // log2 of b

  struct Moments {
    float mean;
    float variance;
    DEVICE float power() const { return fma(mean, mean, variance); }
  };

  DEVICE static u32 spread(u32 sample, u32 tokens) {
    return u64(2 * sample + 1) * tokens / (2 * kSamples);
  }

  DEVICE static u64 key_address(const Params& params, const KvSequence& kv, u32 sample) {
    return row_address(params, params.k, kv, spread(sample, kv.seqlen_k));
  }

  // The samples take the KV head's query heads in turn.
  DEVICE static u64 query_address(const Params& params, const KvSequence& kv, u32 sample) {
    const FastDivmod& group = params.heads_per_kv_head;
    const RowRange rows = query_rows(params, kv.sequence);
    const u64 row =
        params.q.address(kv.sequence, kv.kv_head * group.value + group.remainder(sample),
                         rows.first + spread(sample, rows.count));
    return rows.count ? row : u64(&kZeroRow);
  }

  // Lane i has the address of sample i, and each lane reads its channel of them all.
  template <class Stored>
  DEVICE static void gather(u64 row, u32 channel, float (&values)[kSamples], auto decode) {
    Stored stored[kSamples];
    UNROLL for (int i = 0; i < kSamples; ++i) {
      const u64 address = bit_cast<u64>(u32x2{readlane(row, i), readlane(row >> 32, i)});
      stored[i] = ((const Global<Stored>*)address)[channel];
      sched_barrier();  // or all the addresses would be read first, and spill
    }
    UNROLL for (int i = 0; i < kSamples; ++i) values[i] = decode(stored[i]);
  }

  DEVICE static float to_float(Half x) { return x; }

  // The median of medians of nine values.
  DEVICE static float remedian(auto value) {
    const auto of_three = [&](int i) { return med3(value(i), value(i + 3), value(i + 6)); };
    return med3(of_three(0), of_three(1), of_three(2));
  }

  // Winsorized, so that a loud token cannot move them: deviations from a median are clipped to four
  // times a typical largest among 7 neighbouring samples. That also clips a NaN.
  DEVICE static Moments moments(const float (&x)[kSamples]) {
    constexpr int kRun = kSamples / 9;
    const float center = remedian([&](int i) { return x[kRun * i + kRun / 2]; });
    const auto largest_of_run = [&](int i) {
      float largest = 0;
      UNROLL for (int j = 0; j < kRun; ++j) largest = fmax(largest, fabs(x[kRun * i + j] - center));
      return largest;
    };
    const float bound = 4 * remedian(largest_of_run);
    float sum = 0, squares = 0;
    UNROLL for (float value : x) {
      const float deviation = med3(value - center, -bound, bound);
      sum += deviation;
      squares = fma(deviation, deviation, squares);
    }
    const float offset = sum / kSamples, variance = fmax(squares / kSamples - offset * offset, 0);
    const bool finite = __builtin_isfinite(center + offset + squares);
    return finite ? Moments{center + offset, variance} : Moments{0, 0};
  }

  // log2 of the channel's rms over the geometric mean of all that are not zero. The waves add up
  // their logarithms and their counts through `totals` in LDS.
  DEVICE static float relative_size(float power, f32x2 (&totals)[kHeadWaves]) {
    const float size = log2(power) / 2;
    const bool counts = __builtin_isfinite(size);
    const f32x2 own = {reduce_lanes<kLanes>(counts ? size : 0, add),
                       reduce_lanes<kLanes>(counts, add)};
    if (lane_id() == 0) totals[wave_id()] = own;
    barrier();
    f32x2 all = 0;
    UNROLL for (f32x2 each : totals) all += each;
    return size - all[0] * reciprocal(all[1]);
  }
};

}  // namespace wavepair

#define SMOOTHING_KERNELS(dim)                          \
  PASS_KERNEL(smooth_##dim##_bf16, Smooth<__bf16, dim>) \
  PASS_KERNEL(smooth_##dim##_fp16, Smooth<_Float16, dim>)
