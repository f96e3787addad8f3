"""Launches the Hopper kernel, which serves head dim 128 in 16 bits or 8."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import shared_memory_descriptor

from wavepair.core import config
from wavepair.core.call import FP8_DTYPES, Call, Feature, Operands, Result, empty_lse
from wavepair.paths.triton import arguments, sparse
from wavepair.paths.triton.arguments import Problem, rows
from wavepair.paths.triton.hopper import combine, kernel, layouts, mask, quantize, work_list
from wavepair.paths.triton.launch import MAX_PROGRAMS, SCRATCH_BYTES, Constants, Kernel
from wavepair.paths.triton.numerics import TRITON_DTYPES

_TILE_ROWS, _KEYS = 2 * layouts.ROWS.value, layouts.KEYS.value

if not hasattr(shared_memory_descriptor, "_reinterpret"):  # Triton 3.9 has only its public name
    shared_memory_descriptor._reinterpret = shared_memory_descriptor.reinterpret


@dataclass(frozen=True)
class _Variant(Constants):
    signature: str  # which optional tensors are given
    dtype: Any  # of Q and the output
    kv_dtype: Any  # in shared memory
    fp8: bool  # PV, and QK unless that is INT8
    int8: bool
    quantized: bool  # K and V, by this call
    fp8_cache: bool  # K and V arrive in FP8, and are read in place
    rotate: bool
    restores_mean: bool  # q . mean(K), to the LSE
    lean: bool
    lift: float  # P is scaled by 2^lift, towards the top of its format's range
    rescale_threshold: float  # on a thread's sum of one block of 16-bit P
    key_mask: bool
    tiling: work_list.Tiling
    tma_keys: int  # in one TMA box; 0 gathers rows with `cp.async`
    relayed: bool  # see `producer.relay`
    stages: int
    warps: tuple[int, ...]  # of each role after the first consumer, in the order of `kernel.attend`
    registers: tuple[int, ...]


class Launcher:
    """Precomputes all that it can, for host time.

    The launches are the work list, smoothing, quantizing and attention, where a call needs them.
    The first waits for the stream. A later one may start early, as a programmatic dependent
    launch, but waits for the one before it to end before it reads that one's results, or ends
    itself. A sparse call's passes stand in for the work list: the last of them lets smoothing
    start only once the order and the means, which quantizing reads, are written.
    """

    name = "hopper"

    def __init__(self, call: Call) -> None:
        settings = config.table("tiles")["hopper"]
        self._call, pack = call, 1 if call.sparse else math.gcd(call.group, settings["pack"])
        quantizes = call.precision.reduced and call.kv_dtype not in FP8_DTYPES
        self._attend = _attention(_variant(call, pack, settings), call.varlen or quantizes)
        self._select = sparse.Selector(call, copies=not quantizes) if call.sparse else None
        mean_keys = self._select.mean_keys if self._select else 0
        self._quantize = quantize.Quantizer(call, mean_keys) if quantizes else None
        self._problem: Problem | None = None  # kept if it holds no tensor

        units = min(call.chip.compute_units, MAX_PROGRAMS)
        tiles = call.batch * -(-call.seqlen_q * pack // _TILE_ROWS) * (call.heads // pack)
        self._mask_blocks = self._work_words = self._partials = 0
        if Feature.KEY_MASK in call.extras:
            self._mask_blocks = call.batch * -(-call.seqlen_k // _KEYS)
        if call.varlen:
            self._work_words = work_list.SEQUENCES.value + work_list.ENTRY_WORDS.value * call.batch
            self._partials = _most_partials(call, units) if settings["split_kv"] else 0
            self._build = _helper(work_list.build, _tiling(call, pack, settings))
            outputs = str((call.dtype, call.return_lse, Feature.SINKS in call.extras))
            self._combine = _helper(combine.combine, combine.Variant(outputs, pack))
        elif call.window[0] < 0 and (call.causal or call.window[1] >= 0):  # dealt in pairs
            tiles = -(-tiles // 2)
        self._programs = min(units, tiles + self._partials)
        self._partial_floats = self._partials * _TILE_ROWS * combine.PARTIAL_ROW.value
        self.workspace_bytes = (
            self._quantize.most_bytes if self._quantize else SCRATCH_BYTES
        ) + 4 * (4 * self._mask_blocks + self._work_words + self._partial_floats)
        if self._select:
            self.workspace_bytes = self._select.most_bytes(beside=self.workspace_bytes)

    def __call__(self, operands: Operands, out: Tensor) -> Result:
        call, (q, k, v) = self._call, operands[:3]
        device, problem = q.device, self._problem or arguments.problem(call, operands)
        lse = lse_table = sinks = key_mask = mask_bits = pages = work = partials = lists = None
        if call.return_lse:
            lse = empty_lse(q)
            lse_table = arguments.lse(lse)
        if call.extras:
            sinks, key_mask = arguments.sinks(operands), arguments.key_mask(operands)
        if key_mask:
            mask_bits = q.new_empty(4 * self._mask_blocks, dtype=torch.int32)
            _mask_packer().launch(device, self._mask_blocks, key_mask, mask_bits, call.seqlen_k)
        if call.varlen:
            pages = arguments.pages(operands)
            work = torch.empty(self._work_words, dtype=torch.int32, device=device)
            partials = torch.empty(self._partial_floats, dtype=torch.float32, device=device)
            self._build.launch(device, 1, work, problem, self._programs, self._partials)
        else:
            self._problem = problem
        selected = self._select(problem, q, k, v) if self._select else None
        keys: tuple[Any, ...]
        if self._quantize:
            scratch, smoothing = self._quantize(problem, operands, key_mask, selected)
            keys = scratch, None, None, None, smoothing
        else:
            scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device=device)
            k, v = selected[1:] if selected else (k, v)
            keys = rows(k), rows(v), None, None, None
            if operands.k_descale is not None:
                descales = map(arguments.table, (operands.k_descale, operands.v_descale))
                keys = *keys[:2], *descales, None
        if selected:
            problem, lists = selected.with_means(problem), selected.lists
        outputs = rows(out), lse_table, sinks
        self._attend.launch(
            device, self._programs, problem, rows(q), *keys, pages, key_mask, mask_bits, work,
            partials, lists, *outputs, scratch=scratch,
        )  # fmt: skip
        if call.varlen:  # with no programs this only compiles it, so that no later length does
            programs = self._partials // 2 * combine.PROGRAMS_PER_TILE.value
            self._combine.launch(device, programs, work, partials, *outputs)
        return Result(out, lse)


def _most_partials(call: Call, units: int) -> int:
    """Room for the partial results of split tiles. With none, the launch of `combine` is saved.

    The lengths are on the device. So this compares the longest tile that their bounds allow with a
    program's share of the least work: that of equal causal sequences with no prefix.
    """
    keys = call.seqlen_k if call.window[0] < 0 else min(call.seqlen_k, call.window[0] + _TILE_ROWS)
    mean_keys = max(call.all_queries / call.batch / 2, _KEYS)
    share = call.all_queries * call.heads / _TILE_ROWS * min(mean_keys, keys) / units
    if keys < max(share, 2 * work_list.MIN_SPLIT_BLOCKS.value * _KEYS):
        return 0
    return min(work_list.MAX_WAVES.value * units, work_list.MAX_PARTIALS.value)


def _tiling(call: Call, pack: int, settings: dict[str, Any]) -> work_list.Tiling:
    return work_list.Tiling(
        signature=arguments.locators(call),
        varlen=call.varlen,
        paged=call.page_size > 0,
        left=call.window[0] >= 0,
        right=call.causal or call.window[1] >= 0,
        pack=pack,
        tokens=_TILE_ROWS // pack,
        longest_first=settings["longest_first"],
        dynamic=settings["dynamic"],
    )


def _variant(call: Call, pack: int, settings: dict[str, Any]) -> _Variant:
    fp8, fp8_cache = call.precision.reduced, call.kv_dtype in FP8_DTYPES
    quantized, key_mask = fp8 and not fp8_cache, Feature.KEY_MASK in call.extras
    # TMA cannot skip single rows: those that are masked, or those in a window's first page.
    tma_keys = math.gcd(call.page_size, _KEYS)
    if tma_keys < settings["min_tma_keys"] or key_mask or (call.page_size and call.window[0] >= 0):
        tma_keys = _KEYS if quantized else 0
    loader = "gather" if not tma_keys else "pages" if tma_keys < _KEYS else "blocks"
    roles = settings["fp8_cache_roles" if fp8_cache else "roles"][loader]
    removes_mean = call.precision.removes_mean_key
    needs_lse = call.return_lse or Feature.SINKS in call.extras
    # fp16 ends at 2^16: a thread's 32 values may each reach 2^7, and then grow eightfold.
    lift, threshold = (6.0, 2.0**15) if call.dtype == torch.float16 else (0.0, 2.0**24)
    return _Variant(
        signature=str((call.return_lse, call.sparse, sorted(call.extras), removes_mean)),
        dtype=TRITON_DTYPES[call.dtype],
        kv_dtype=TRITON_DTYPES[torch.float8_e4m3fn if fp8 else call.dtype],
        fp8=fp8,
        int8=call.precision.qk == "int8",
        quantized=quantized,
        fp8_cache=fp8_cache,
        rotate=quantized and call.precision.rotate,
        restores_mean=removes_mean and needs_lse,
        lean=fp8 and call.precision.lean_p,
        lift=8.0 if fp8 else lift,
        rescale_threshold=threshold,
        key_mask=key_mask,
        tiling=_tiling(call, pack, settings),
        tma_keys=tma_keys,
        relayed=fp8_cache or not tma_keys,
        stages=settings["stages"]["fp8" if fp8 else "native"],
        warps=tuple(roles["warps"]),
        registers=tuple(roles["registers"]),
    )


@cache
def _attention(variant: _Variant, early: bool) -> Kernel:
    # A fused `score * scale - row_max` is not 0 where the two are equal, so huge logits overflow.
    return Kernel(kernel.attend, variant, num_warps=4, enable_fp_fusion=False, launch_pdl=early)


@cache
def _helper(function: Any, variant: Constants) -> Kernel:
    return Kernel(function, variant)


@cache
def _mask_packer() -> Kernel:
    return Kernel(mask.pack_key_mask, None, num_warps=1)
