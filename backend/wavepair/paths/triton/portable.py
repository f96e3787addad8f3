"""The portable kernel: online softmax in plain Triton, for AMD, NVIDIA and the interpreter."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.core import stats
from wavepair.core.call import FP8_DTYPES, Call, Operands, Result, empty_lse
from wavepair.paths.triton import arguments, tiles
from wavepair.paths.triton.arguments import Pages, Problem, Rows, Table, rows
from wavepair.paths.triton.formats import top_exponent
from wavepair.paths.triton.launch import Constants, Kernel
from wavepair.paths.triton.numerics import INF, LN_2, LOG2_E, add_sink, convert, dot, steps
from wavepair.paths.triton.quantize import Quantizer
from wavepair.paths.triton.sequences import head_of, load_rows, span_of, unmasked

_DESCALE_BLOCK = tl.constexpr(tiles.BLOCK)


@dataclass(frozen=True)
class _Variant(Constants):
    types: str  # whatever else changes the signature
    rows: int
    keys: int
    dim: int
    lead: int  # QK runs over `lead` channels and then `rest`, so 192 is not padded to 256
    rest: int
    dim_v: int
    width_v: int
    fp8: bool  # PV, and QK unless that is INT8
    quantized: bool  # K and V, by this call
    lift: int  # P is scaled by 2^lift, towards the top of its format's range
    left: bool
    right: bool
    softcap: bool
    xcds: int


class Launcher:
    name = "portable"

    def __init__(self, call: Call) -> None:
        self._call = call
        self._kernel, self._matrix_dtype, tile_rows = _choose(call)
        self._programs = call.all_heads * -(-call.seqlen_q // tile_rows)
        quantizes = self._matrix_dtype != call.dtype
        self._quantize = Quantizer(call, self._matrix_dtype) if quantizes else None
        self.workspace_bytes = self._quantize.most_bytes if self._quantize else 0

    def __call__(self, operands: Operands, out: Tensor) -> Result:
        call, tensors = self._call, list(map(rows, operands[:3]))
        given = operands.q_descale, operands.k_descale, operands.v_descale
        descales = list(map(arguments.table, given))
        problem, key_mask = arguments.problem(call, operands), arguments.key_mask(operands)
        if self._matrix_dtype in FP8_DTYPES and call.precision.p == "lean":
            stats.warn_once(
                "the portable Triton kernel ignores WAVEPAIR_FP8_P=lean; its P is exact"
            )
        q_bias = None
        if self._quantize:
            quantized, q_bias = self._quantize(problem, operands, key_mask)
            for at, each in enumerate(quantized):
                tensors[at], descales[at] = each
        lse = empty_lse(operands.q) if call.return_lse else None
        self._kernel.launch(
            out.device, self._programs, problem, *tensors, rows(out), *descales,
            q_bias, arguments.lse(lse), arguments.sinks(operands), key_mask,
            arguments.pages(operands), call.seqlen_q, float(call.softcap),
        )  # fmt: skip
        return Result(out, lse)


def _choose(call: Call) -> tuple[Kernel, torch.dtype, int]:
    """The kernel, the type of its P, and the rows of its tile."""
    dtype = (call.precision.reduced and tiles.fp8_dtype(call.chip)) or call.dtype
    tile = tiles.portable(call.chip, max(call.head_dim, call.head_dim_v))
    side = tiles.fp8_matrix_side(call.chip) if dtype in FP8_DTYPES else None
    lead = 1 << (call.head_dim.bit_length() - 1)
    if side:  # a narrow rest would take another opcode, and LLVM omits the wait between the two
        lead = triton.next_power_of_2(call.head_dim)
    types = call.dtype, call.kv_dtype, dtype, call.precision.qk, call.precision.removes_mean_key
    variant = _Variant(
        str((types, call.varlen, call.page_size > 0, call.return_lse, sorted(call.extras))),
        tile.rows,
        tile.keys,
        call.head_dim,
        lead,
        rest=triton.next_power_of_2(call.head_dim - lead) if call.head_dim > lead else 0,
        dim_v=call.head_dim_v,
        width_v=triton.next_power_of_2(call.head_dim_v),
        fp8=dtype in FP8_DTYPES,
        quantized=dtype in FP8_DTYPES and call.kv_dtype != dtype,
        lift=0 if dtype == torch.bfloat16 else top_exponent(dtype),
        left=call.window[0] >= 0,
        right=call.causal or call.window[1] >= 0,
        softcap=call.softcap > 0,
        xcds=1 if call.varlen else call.chip.xcds,  # uneven sequences would leave dies idle
    )
    return _kernel(variant, tile, side), dtype, tile.rows


@cache
def _kernel(variant: _Variant, tile: tiles.Tile, matrix_side: int | None) -> Kernel:
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if matrix_side:
        options["matrix_instr_nonkdim"] = matrix_side
    # A fused `score * descale - top` is not 0 at the top score, and huge scores would overflow.
    return Kernel(_attend, variant, enable_fp_fusion=False, **options)


@triton.jit
def _attend(
    problem: Problem, q: Rows, k: Rows, v: Rows, out: Rows,
    q_descale: Table, k_descale: Table, v_descale: Table, q_bias: Table, lse: Table, sinks: Table,
    key_mask: Table, pages: Pages, max_seqlen_q: int, softcap: float, variant: tl.constexpr,
) -> None:  # fmt: skip
    heads, group, scale = problem.heads, problem.group, problem.scale
    left, right = problem.left, problem.right
    job = _job(variant.xcds)
    row_tiles = tl.cdiv(max_seqlen_q, variant.rows)
    sequence, head = job // row_tiles // heads, job // row_tiles % heads
    first_row = (row_tiles - 1 - job % row_tiles) * variant.rows  # the longest causal tile first
    first_q, seqlen_q, first_k, seqlen_k = span_of(problem, sequence, pages is not None)
    if variant.quantized:  # only as far as max_seqlen_k
        seqlen_k = tl.minimum(seqlen_k, tl.cast(k_descale.head, tl.int32) * _DESCALE_BLOCK)
    if first_row >= seqlen_q:
        return

    row = first_row + tl.arange(0, variant.rows)
    token = (first_q + row).to(tl.int64)
    q_rows = head_of(q, sequence, head) + token * q.token
    q_lead = load_rows(q_rows, row < seqlen_q, 0, variant.lead, variant.dim)
    q_rest = q_lead
    if variant.rest:
        q_rest = load_rows(q_rows, row < seqlen_q, variant.lead, variant.rest, variant.dim)
    q_unit = _of_each_row(q_descale, sequence, head, token, row < seqlen_q, 1.0)
    bias = _of_each_row(q_bias, sequence, head, token, row < seqlen_q, 0.0)

    diagonal = first_row + (seqlen_k - seqlen_q)  # the key that the first row lines up with
    start, inner_start, inner_end, end = _key_ranges(diagonal, seqlen_k, left, right, variant)
    if key_mask is not None:  # every step is masked
        inner_end = inner_start
    inner = inner_end - inner_start
    to_logit = softcap if variant.softcap else scale
    acc = tl.zeros([variant.rows, variant.width_v], tl.float32)
    top = tl.full([variant.rows], -INF, tl.float32)
    total = tl.zeros([variant.rows], tl.float32)
    for masked in tl.static_range(2):
        # The masked steps lie on both sides of the inner ones, and jump over them.
        for step in steps(
            start if masked else inner_start, end - inner if masked else inner_end, variant.keys
        ):
            first_key = tl.where(step < inner_start, step, step + inner) if masked else step
            key = first_key + tl.arange(0, variant.keys)
            present = key < seqlen_k
            if variant.left:  # a cache may have freed what lies left of the window
                present &= key >= diagonal - left
            present = unmasked(key_mask, sequence, key, present)
            k_rows, v_rows = _locate(k, v, pages, sequence, head // group, first_k, key, present)
            scores = _scores(q_lead, q_rest, k_rows, present if masked else None, variant)
            if k_descale is not None:
                scores *= q_unit * _descale(k_descale, sequence, head // group, first_key)
            if variant.softcap:
                scores = _tanh((scores + bias) * (scale / softcap))
            if masked:
                scores = _mask(scores, key, present, diagonal, left, right, variant)
            values = load_rows(
                v_rows, present if masked else None, 0, variant.width_v, variant.dim_v
            )
            if not variant.fp8:
                values = convert(values, q_lead.dtype)
            acc, top, total = _accumulate(
                acc, top, total, scores, to_logit * LOG2_E, values,
                _descale(v_descale, sequence, head // group, first_key), variant,
            )  # fmt: skip

    factor = 1.0 / tl.where(total == 0, 1.0, total)
    row_lse = top * to_logit + (tl.log2(total) - variant.lift) * LN_2
    if q_bias is not None and not variant.softcap:
        row_lse += bias.reshape(variant.rows) * scale
    if sinks is not None:
        share, row_lse = add_sink(row_lse, tl.load(head_of(sinks, sequence, head)))
        factor *= share
    acc *= factor[:, None]
    if not variant.fp8:
        acc *= _descale(v_descale, sequence, head // group, 0)
    channel = tl.arange(0, variant.width_v)[None, :]
    tl.store(
        head_of(out, sequence, head) + token[:, None] * out.token + channel,
        convert(acc, out.base.dtype.element_ty),
        (row < seqlen_q)[:, None] & (channel < variant.dim_v),
    )
    if lse is not None:
        tl.store(head_of(lse, sequence, head) + token, row_lse, row < seqlen_q)


@triton.jit
def _job(xcds: tl.constexpr) -> tl.tensor:
    """Programs are dealt to the dies in turn. This gives each die, and so each L2, whole heads."""
    job = tl.program_id(0)
    if xcds > 1:
        die, jobs = job % xcds, tl.num_programs(0)
        job = die * (jobs // xcds) + tl.minimum(die, jobs % xcds) + job // xcds
    return job


@triton.jit
def _key_ranges(
    diagonal: tl.tensor,
    seqlen_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    variant: tl.constexpr,
) -> tl.tuple:
    """The keys that some row sees, and within them the whole steps that every row sees."""
    start, inner_start, inner_end, end = 0, 0, seqlen_k, seqlen_k
    if variant.right:
        end = tl.maximum(tl.minimum(diagonal + variant.rows, seqlen_k - right) + right, 0)
        inner_end = tl.maximum(tl.minimum(diagonal + 1, seqlen_k - right) + right, 0)
    inner_end = inner_end // variant.keys * variant.keys
    if variant.left:
        start = tl.maximum(diagonal - left, 0) // variant.keys * variant.keys
        inner_start = tl.maximum(diagonal + variant.rows - 1 - left, 0)
        inner_start = tl.cdiv(inner_start, variant.keys) * variant.keys
        inner_end = tl.maximum(inner_end, inner_start)
    return start, inner_start, inner_end, end


@triton.jit
def _locate(
    k: Rows, v: Rows, pages: Pages, sequence: tl.tensor, head: tl.tensor, first: tl.tensor,
    key: tl.tensor, present: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Where each key's row begins, in K and in V."""
    if pages is None:
        page, slot = sequence, first + key
    else:
        entry = pages.base + sequence.to(tl.int64) * pages.stride + key // pages.size
        page = tl.minimum(tl.maximum(tl.load(entry, present, 0), 0), pages.pool - 1)
        slot = key % pages.size
    slot = slot.to(tl.int64)
    return head_of(k, page, head) + slot * k.token, head_of(v, page, head) + slot * v.token


@triton.jit
def _of_each_row(
    table: Table, sequence: tl.tensor, head: tl.tensor, token: tl.tensor, present: tl.tensor,
    default: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = default
    if table is not None:
        pointers = head_of(table, sequence, head) + token * table.entry
        values = tl.load(pointers, present, default)[:, None]
    return values


@triton.jit
def _descale(table: Table, sequence: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    unit = 1.0
    if table is not None:
        unit = tl.load(head_of(table, sequence, head) + token // _DESCALE_BLOCK * table.entry)
    return unit


@triton.jit
def _scores(
    q_lead: tl.tensor,
    q_rest: tl.tensor,
    k_rows: tl.tensor,
    present: tl.tensor,
    variant: tl.constexpr,
) -> tl.tensor:
    keys = load_rows(k_rows, present, 0, variant.lead, variant.dim)
    scores = dot(q_lead, tl.trans(convert(keys, q_lead.dtype)))
    if variant.rest:
        keys = load_rows(k_rows, present, variant.lead, variant.rest, variant.dim)
        scores = dot(q_rest, tl.trans(convert(keys, q_rest.dtype)), scores)
    return scores.to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The series takes over near 0, where the closed form cancels."""
    square = x * x
    series = x * tl.fma(square, tl.fma(square, 2 / 15, -1 / 3), 1.0)
    return tl.where(square < 0.01, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def _mask(
    scores: tl.tensor, key: tl.tensor, present: tl.tensor, diagonal: tl.tensor,
    left: tl.tensor, right: tl.tensor, variant: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ahead = key[None, :] - (diagonal + tl.arange(0, variant.rows))[:, None]
    seen = present[None, :]
    if variant.left:
        seen &= ahead >= -left
    if variant.right:
        seen &= ahead <= right
    return tl.where(seen, scores, -INF)


@triton.jit
def _accumulate(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, scores: tl.tensor, to_log2: tl.tensor,
    values: tl.tensor, v_unit: tl.tensor, variant: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One step of the online softmax. `top` is each row's largest score so far."""
    step_top = tl.max(scores, 1)
    new_top = tl.maximum(top, step_top)
    origin = tl.where(new_top == -INF, 0.0, new_top)
    decay = tl.exp2((top - origin) * to_log2)
    if variant.fp8:
        # FP8 spans too little to share one origin, so each step has its own and is weighted in
        # fp32. That also keeps long sums out of Hopper's narrow FP8 accumulator.
        weight = tl.exp2((step_top - origin) * to_log2)
        origin = tl.where(step_top == -INF, 0.0, step_top)
    p = tl.exp2(tl.fma(scores - origin[:, None], to_log2, variant.lift))
    rounded = convert(p, values.dtype)
    if variant.fp8:
        acc = tl.fma(dot(rounded, values), (weight * v_unit)[:, None], acc * decay[:, None])
        step_total = tl.sum(convert(rounded, tl.float32), 1) * weight
    else:
        acc = dot(rounded, values, acc * decay[:, None])
        step_total = tl.sum(p, 1)
    return acc, new_top, tl.fma(total, decay, step_total)
