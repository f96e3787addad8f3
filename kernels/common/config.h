// A variant is a config: a struct that names one of each unit, for its chip's main loop.
//
//   Layout    the tile sizes, and how lanes hold S and O
//   QK, PV    the two products, each with its number format and its layout in LDS
//   Softmax   from scores to the probabilities that PV takes
//   Blocks    which blocks of keys a job takes: a range, or a list
//   Loader    where K and V lie in memory
//   Scales    the scales of quantized K and V
//
// What changes only the prologue or one scalar compare is a run-time value in Params, and not part
// of a config: masks, soft caps, sinks, GQA, varlen, LSE and KV splits.
#pragma once

#include "common/combine.h"
#include "common/manifest.h"
#include "isa/chip.h"

namespace wavepair {

template <class Config>
constexpr SetOf<Feature> features_of() {
  using enum Feature;
  if (Config::Blocks::kListed) return set_of(kGqa, kVarlen, kSparse);
  return set_of(kCausal, kGqa, kVarlen, kWindow, kSinks, kSequsedK, kKeyMask) |
         (is_16bit(Config::QK::kFormat) ? set_of(kSoftcap) : 0);
}

// The manifest's entry for a config, so that the host mirrors none of its constants.
template <class Config>
constexpr KernelInfo attention_info(u32 max_jobs = 0) {
  using Layout = typename Config::Layout;
  return {.role = Role::kAttention,
          .threads = kThreads,
          .dtypes = Config::QK::kQueryFormats,
          .qk = Config::QK::kFormat,
          .pv = Config::PV::kFormat,
          .p_form = Config::Softmax::kPForm,
          .rounding = Config::PV::kRounding,
          .head_dim = Config::QK::kHeadDim,
          .head_dim_v = Layout::kHeadDimV,
          .fnuz = kFp8IsFnuz,
          .paged = Config::Loader::kPaged,
          .features = features_of<Config>(),
          .wave_rows = Layout::kRowsPerWave,
          .waves = kWaves,
          .block_keys = Layout::kBlockN,
          .max_jobs = max_jobs,
          .partial_row_bytes = sizeof(Partial<Layout>) / Layout::kRowsPerWave};
}

// For the pass that brings K and V into the config's formats, when q is of the type `Half`.
template <class Half, class Config>
constexpr KernelInfo convert_info(u32 threads, u32 element_bytes) {
  return {.role = Role::kQuantize,
          .threads = threads,
          .dtypes = set_of(kFormatOf<Half>),
          .qk = Config::QK::kFormat,
          .pv = Config::PV::kFormat,
          .head_dim = Config::QK::kHeadDim,
          .head_dim_v = Config::Layout::kHeadDimV,
          .block_keys = Config::Layout::kBlockN,
          .key_row_bytes = element_bytes * Config::QK::kHeadDim,
          .value_row_bytes = element_bytes * Config::Layout::kHeadDimV};
}

template <class Layout>
constexpr KernelInfo combine_info(Format output, Rounding rounding = Rounding::kNearestEven) {
  return {.role = Role::kCombine,
          .threads = Combine<Layout>::kThreads,
          .dtypes = set_of(output),
          .rounding = rounding,
          .head_dim_v = Layout::kHeadDimV,
          .wave_rows = Layout::kRowsPerWave,
          .waves = kWaves,
          .partial_row_bytes = sizeof(Partial<Layout>) / Layout::kRowsPerWave,
          .workgroup_rows = Combine<Layout>::kRows};
}

}  // namespace wavepair
