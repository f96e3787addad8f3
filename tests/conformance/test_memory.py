"""Tails, strides, large offsets, and memory that belongs to someone else."""

import math

import pytest
import torch

from tests.conformance.target import same_bits
from tests.conformance.variants import EMPTY_ROWS, GUARDED, PAGED
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import attention

core, needs = pytest.mark.core, pytest.mark.needs
CANARY = 7.0


def surrounded(x, filler):
    """A view equal to x in the middle of a larger tensor, and that tensor."""
    margins = [1] * (x.dim() - 3) + [8, 1, 16]
    whole = x.new_full([n + 2 * m for n, m in zip(x.shape, margins, strict=True)], filler)
    return whole[tuple(slice(m, -m) for m in margins)].copy_(x), whole


def only_canaries_around(view, whole):
    view.fill_(CANARY)
    return bool((whole == CANARY).all())


def strided(x, strides, offset=0):
    """The values of x with these strides. On a CPU, memory that is never touched costs nothing."""
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    return x.new_empty(size).as_strided(x.shape, strides, offset).copy_(x)


@pytest.mark.parametrize(
    ("len_q", "len_k", "causal"),
    [
        *((*lengths, False) for lengths in [(1, 257), (9, 1), (65, 63), (127, 9), (129, 65)]),
        *((*lengths, True) for lengths in [(1, 257), (63, 129), (257, 257)]),
        *(pytest.param(*x, True, marks=needs(EMPTY_ROWS)) for x in [(9, 1), (65, 63), (257, 127)]),
        pytest.param(257, 127, False, marks=core),
        pytest.param(385, 449, True, marks=core),
    ],
)
def test_tails(target, len_q, len_k, causal):
    inputs = target.inputs(len_q, len_k)
    views = [surrounded(x, math.nan)[0] for x in target.stored(*inputs)]
    out, around_out = surrounded(target.new_out(inputs[0]), CANARY)
    result = target.attend(*views, causal=causal, out=out)
    target.check(result, attention(*inputs, causal=causal))
    assert only_canaries_around(out, around_out)


def test_each_tensor_may_have_its_own_strides(target):
    inputs = target.inputs(70, 140, batch=2, heads=2)
    q, k, v = target.stored(*inputs)
    views = (
        q.transpose(1, 2).contiguous().transpose(1, 2),
        k.transpose(0, 1).contiguous().transpose(0, 1),
        surrounded(v, math.nan)[0],
    )
    out = target.new_out(torch.cat([inputs[0]] * 2, dim=2))[:, :, ::2]
    assert same_bits(target.attend(*views, out=out), target.attend(q, k, v))
    assert same_bits([x.float().cpu() for x in views], inputs)


@pytest.mark.parametrize("kind", ["misaligned", "odd stride", "channel stride 2"])
def test_awkward_views(target, kind):
    def awkward(x):
        if kind == "misaligned":
            return strided(x, x.stride(), offset=1)
        if kind == "odd stride":
            return strided(x, [n + n // x.shape[-1] for n in x.stride()])
        return strided(x, [2 * n for n in x.stride()])

    inputs = target.inputs(20, 70, heads=2)
    out = awkward(target.new_out(inputs[0]))
    target.check(target.attend(*map(awkward, target.stored(*inputs)), out=out), attention(*inputs))


def test_expanded_inputs(target):
    def expanded(q, k, v):
        return q, k[:1].expand(2, 70, -1, -1), v.expand(-1, 70, -1, -1)

    inputs = target.inputs(20, 1, batch=2)
    target.check(target.attend(*expanded(*target.stored(*inputs))), attention(*expanded(*inputs)))


@pytest.mark.parametrize("out", ["returned", "given", "given with channel stride 2"])
def test_bhsd_layout(target, out):
    """With as many heads as queries, an output left untransposed still has the right shape."""
    inputs = target.inputs(4, 90, batch=2, heads=4, kv_heads=2)
    swapped = [x.transpose(1, 2).contiguous() for x in inputs]
    options = {} if out == "returned" else {"out": target.new_out(swapped[0])}
    if "stride" in out:  # no kernel writes there, so the result is copied back
        options["out"] = strided(options["out"], [2 * n for n in options["out"].stride()])
    result, lse = target.attend(*swapped, layout="bhsd", return_lse=True, **options)
    assert options or result.is_contiguous()
    target.check((result.transpose(1, 2), lse), attention(*inputs))


@pytest.mark.parametrize("huge", ["q", "k", "v", "out"])
def test_row_offsets_beyond_32_bits(target, huge):
    """Rows are 16 MiB apart, so the last tile starts past 2^32 bytes and 2^31 elements."""
    inputs = target.inputs(*((400, 16) if huge in ("q", "out") else (16, 400)))
    tensors = dict(zip("qkv", target.stored(*inputs), strict=True), out=target.new_out(inputs[0]))
    row = (1 << 24) // tensors[huge].itemsize
    tensors[huge] = strided(tensors[huge], [400 * row, row, row, 1])
    target.check(target.attend(**tensors), attention(*inputs))


@needs(PAGED)
def test_page_offsets_beyond_32_bits(target):
    inputs = target.packed_inputs([4], [64], heads=2)
    q, k, v = target.stored(*inputs)
    pages = (1 << 32) // v[0].nbytes + 1000
    pools, results = [x.new_empty(pages, 1, *x.shape[1:]) for x in (k, v)], []
    for first in (pages - 64, 0):
        for pool, x in zip(pools, (k, v), strict=True):
            pool[first : first + 64, 0] = x
        table = torch.arange(first, first + 64).int()[None]
        results.append(target.attend_varlen(q, *pools, [4], [64], block_table=table))
    target.check(results[0], packed_attention(*inputs, [4], [64], causal=True))
    assert same_bits(*results)


@pytest.mark.parametrize(
    ("page_size", "causal"),
    [
        (None, False),
        pytest.param(None, True, marks=core),
        pytest.param(5, True, marks=[core, needs(PAGED)]),
        *(pytest.param(*x, marks=needs(PAGED)) for x in [(1, True), (16, False), (200, True)]),
    ],
)
def test_empty_sequences_and_unused_slots(target, page_size, causal):
    """The calls that are not causal also go without the LSE."""
    q_lengths, k_lengths = [4, 3, 0, 5, 70], [6, 0, 2, 3, 270]
    q, k, v = target.packed_inputs(q_lengths, k_lengths, heads=2, kv_heads=1)
    exact = packed_attention(q, k, v, q_lengths, k_lengths, causal=causal)
    if page_size:
        k, v, table = paged(k, v, k_lengths, page_size)
        table[1] = -1  # an unused entry may hold anything
    else:
        k, v, table = *(torch.cat([x, x * math.nan]) for x in (k, v)), None
    options = {"block_table": table, "out": target.new_out(q)}
    options |= {} if causal else {"causal": False, "return_lse": False}
    target.check(target.attend_varlen(q, k, v, q_lengths, k_lengths, **options), exact)


@needs(PAGED)
def test_a_block_table_may_be_a_slice_of_a_wider_one(target):
    """Servers keep one table for their longest context, and pass its first columns."""
    q_lengths, k_lengths = [5, 9], [40, 48]
    q, k, v = target.packed_inputs(q_lengths, k_lengths)
    *pools, table = paged(k, v, k_lengths, 16)
    table = torch.cat([table, table], dim=1).to(target.device)[:, :3]
    result = target.attend_varlen(q, *pools, q_lengths, k_lengths, block_table=table)
    target.check(result, packed_attention(q, k, v, q_lengths, k_lengths, causal=True))


@needs(GUARDED)
@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
@pytest.mark.parametrize("which", ["cu_seqlens_q", "cu_seqlens_k"])
def test_corrupt_lengths_write_nothing_outside_out(target, which, page_size):
    """In the simulator, a read outside the tensors is a fault too."""
    lengths = [20, 40]
    q, k, v = target.packed_inputs(lengths, lengths)
    k, v, table = paged(k, v, lengths, page_size) if page_size else (k, v, None)
    if page_size:
        table[0, 1], table[1, 0] = 2**31 - 1, -5
    for corrupt in ([0, 500, 2**31 - 1], [0, 900, 20], [-70, -3, 60], [2**30, 0, 2**30]):
        out, around_out = surrounded(target.new_out(q), CANARY)
        options = {"cu_seqlens_q": starts(lengths), which: torch.tensor(corrupt).int()}
        options |= {"block_table": table, "out": out}
        if target.variant.path == "torch":  # it reads the lengths on the host, so it can refuse
            with pytest.raises(ValueError, match=f"{which}|block_table"):
                target.attend_varlen(q, k, v, lengths, lengths, **options)
        else:
            target.attend_varlen(q, k, v, lengths, lengths, **options)
        assert only_canaries_around(out, around_out)
