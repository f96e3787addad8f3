// How a .hip file tells the host what each of its kernels is.
//
//   EXPORT_KERNEL(name, KernelInfo{.role = Role::kCombine, ...}) { combine(params); }
//
// The build evaluates each KernelInfo and writes it, with the layout of Params, to a manifest
// beside the code object. The host picks kernels by these attributes, so names are free. A field or
// an enumerator that is added here reaches the manifest with no other change.
#pragma once

#include "common/params.h"

namespace wavepair {

// In the order in which a call launches them. Only attention is always needed.
enum class Role : u32 {
  kSparse,    // a pass that orders tokens or chooses blocks; see sparse/params.h
  kKeyMask,   // lists the keys that a key_mask leaves
  kSmooth,    // fills Params::smoothing
  kQuantize,  // converts K and V to the formats that attention reads, and gathers their pages
  kAttention,
  kCombine,  // joins the KV splits of split tiles
};

// What a kernel supports beyond plain attention.
enum class Feature : u32 {
  kCausal,
  kGqa,
  kVarlen,
  kWindow,
  kSinks,
  kSequsedK,
  kKeyMask,
  kSoftcap,
  kSparse
};

// How the probabilities are made: by an exponential that is then rounded, or straight from the
// bits of the scaled score.
enum class PForm : u32 { kExact, kLean };

// Of fp32 to 16 bits.
enum class Rounding : u32 { kNearestEven, kNearestAway, kTowardZero };

// A bit for each enumerator.
template <class Enum>
using SetOf = u32;

template <class... Enum>
constexpr u32 set_of(Enum... members) {
  return (0 | ... | (1u << u32(members)));
}

template <class Half>
constexpr Format kFormatOf = __is_same(Half, _Float16) ? Format::kFp16 : Format::kBf16;

// Each comment names the roles that state the field; the others leave it. An attention kernel is
// launched with the passes of its chip that agree with it on the fields that they state.
struct KernelInfo {
  Role role;
  u32 threads;  // of a workgroup

  // Attention: the formats of q that it takes. The others: the 16-bit format of the call.
  SetOf<Format> dtypes{};
  Format qk{};          // attention, quantize: the format in which K is read and multiplied
  Format pv{};          // likewise for V
  PForm p_form{};       // attention
  Rounding rounding{};  // attention, combine
  u32 head_dim{};       // attention, quantize, smooth
  u32 head_dim_v{};     // attention, quantize, combine

  bool fnuz{};  // attention: its FP8 is e4m3fnuz, and not e4m3fn

  bool paged{};               // attention: it reads K and V through Params::paging, and only so
  SetOf<Feature> features{};  // attention

  u32 wave_rows{};   // attention, combine: the queries of a wave tile
  u32 waves{};       // attention, combine: the wave tiles of a tile
  u32 block_keys{};  // attention: the keys of one iteration. Quantize: of one workgroup and scale

  // Attention: the most jobs that a persistent workgroup takes. 0 if each job has a workgroup.
  u32 max_jobs{};
  u32 partial_row_bytes{};  // attention, combine: one query and split of Params::partials
  u32 workgroup_rows{};     // combine, smooth: the rows that one workgroup writes
  u32 key_row_bytes{};      // quantize: of what it writes
  u32 value_row_bytes{};

  // Attention. A wave reaches up to 64 rows with one signed 32-bit offset.
  u32 max_row_stride = 1 << 25;
  // Attention. Pages are addressed with 24-bit multiplies, of the page size and the row stride.
  u32 max_page_factor = (1 << 24) - 1;
};

// What the kernels of a file take. One with a struct of its own names it before any #include.
#ifndef KERNEL_ARGUMENT
#define KERNEL_ARGUMENT Params
#endif
using KernelArgument = struct KERNEL_ARGUMENT;

}  // namespace wavepair

// Starts the definition of a kernel, whose body sees `params`. The rest of the arguments are a
// constant KernelInfo. The manifest comes from a compilation of its own, which emits no code.
#ifdef WAVEPAIR_MANIFEST
#define EXPORT_KERNEL(name, ...)                                                            \
  extern "C" __attribute__((constant, used)) constexpr ::wavepair::KernelInfo info_##name = \
      (__VA_ARGS__);                                                                        \
  DEVICE void name([[maybe_unused]] ::wavepair::KernelArgument params)
#else
#define EXPORT_KERNEL(name, ...) \
  KERNEL((__VA_ARGS__).threads) name([[maybe_unused]] ::wavepair::KernelArgument params)
#endif

// For a class with a `kInfo` and a `run`.
#define PASS_KERNEL(name, ...) \
  EXPORT_KERNEL(name, __VA_ARGS__::kInfo) { __VA_ARGS__::run(params); }
