// Every sparse pass, for the chip that is being compiled for. The host finds them by name.
#pragma once

#include "sparse/params.h"  // first, since it names the kernels' argument

#include "sparse/basis.h"
#include "sparse/blocks.h"
#include "sparse/budget.h"
#include "sparse/errors.h"
#include "sparse/features.h"
#include "sparse/lists.h"
#include "sparse/order.h"
#include "sparse/outliers.h"
#include "sparse/scatter.h"

namespace wavepair {

#define PASS(name, ...) \
  EXPORT_KERNEL(name, __VA_ARGS__::kInfo) { __VA_ARGS__::run(params); }

#define PASSES_FOR(name, Half, head_dim)             \
  PASS(basis_##name, Basis<Half, head_dim>)          \
  PASS(features_##name, Features<Half, head_dim>)    \
  PASS(blocks_##name, OrderedBlocks<Half, head_dim>) \
  PASS(errors_##name, Errors<Half, head_dim>)

PASSES_FOR(bf16_64, __bf16, 64)
PASSES_FOR(bf16_128, __bf16, 128)
PASSES_FOR(fp16_64, _Float16, 64)
PASSES_FOR(fp16_128, _Float16, 128)

PASS(outliers, Outliers)
PASS(halve_large, HalveLarge)
PASS(halve_small, HalveSmall)
PASS(floors, Floor)
PASS(count_errors, Count)
PASS(narrow_search, Narrow)
PASS(lists, Lists)
PASS(jobs, Jobs)
PASS(scatter_outputs, Scatter)

}  // namespace wavepair
