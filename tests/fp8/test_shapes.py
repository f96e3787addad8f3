"""Lengths, head dims, descales, strides, pages, and memory that belongs to someone else."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

from tests.fp8.inputs import FP8, P_ERROR, TOTAL_ERROR, UNIT_DESCALES, fp8_inputs
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.hip import program, simulated

KV_DESCALES = {name: UNIT_DESCALES[name] for name in ("k_descale", "v_descale")}
SOURCES = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
CANARY = 7.0


def options_for(dtype):
    return UNIT_DESCALES if dtype == FP8 else {}


def limit_for(dtype):
    return P_ERROR if dtype == FP8 else TOTAL_ERROR


def worst_row(out, exact):
    return ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).nan_to_num(0, math.inf).max()


def bordered(x, filler):
    """A view equal to x, with the filler before and after its rows and its channels."""
    whole = pad(x.float(), (16, 16, 0, 0, 3, 3), value=filler).to(x.dtype)
    return whole[..., 3:-3, :, 16:-16], whole


@SOURCES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("len_q", "len_k"), [(1, 257), (9, 1), (63, 129), (65, 63), (127, 9), (129, 65), (257, 127)]
)
def test_tails(attend, dtype, len_q, len_k, causal):
    inputs = normal_inputs(len_q, len_k, dtype=dtype)
    out, around_out = bordered(inputs[0].bfloat16(), CANARY)
    attend(
        *(bordered(x, math.nan)[0] for x in inputs), causal=causal, out=out, **options_for(dtype)
    )
    assert relative_error(out, attention(*inputs, causal=causal)[0]) < limit_for(dtype)
    out.fill_(CANARY)
    assert (around_out == CANARY).all()


@pytest.mark.parametrize("dim", [128, 192])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
@pytest.mark.parametrize(("units", "causal"), [(1, True), (3, False), (64, True)])
def test_jobs_in_turn_and_split(attend, compute_units, dim, dtype, units, causal):
    """With 3 CUs a workgroup goes on from a whole tile to a part of one."""
    compute_units(units)
    q, k, v = normal_inputs(300, 2100 if units > 1 else 600, heads=2, kv_heads=1, dim=dim)
    q, k, v = (x.to(dtype) for x in (q, k, v[..., :128]))
    out, lse = attend(q, k, v, causal=causal, return_lse=True, **options_for(dtype))
    exact, exact_lse = attention(q, k, v, causal=causal)
    assert out.dtype == (torch.float16 if dtype == torch.float16 else torch.bfloat16)
    assert out.isfinite().all() and worst_row(out, exact) < 2.5 * limit_for(dtype)
    assert relative_error(out, exact) < limit_for(dtype)
    assert (lse - exact_lse).abs().max() < limit_for(dtype)


@pytest.mark.parametrize("dim", [128, 192])
@pytest.mark.parametrize("page_size", [None, 16])
def test_exact_p_in_every_kernel(attend_varlen, monkeypatch, dim, page_size):
    monkeypatch.setenv("WAVEPAIR_FP8_P", "exact")
    q, k, v = (x[0].bfloat16() for x in fp8_inputs(300, 520, dim))
    exact, _ = packed_attention(q, k, v, [300], [520], causal=True)
    k, v, table = paged(k, v, [520], page_size) if page_size else (k, v, None)
    arguments = q.to(FP8), k.to(FP8), v.to(FP8), [300], [520]
    out = attend_varlen(*arguments, causal=True, block_table=table, **UNIT_DESCALES)
    assert relative_error(out, exact) < 0.028


def test_descales_for_each_sequence_and_head(attend):
    q, k, v = fp8_inputs(20, 150, batch=2, heads=4, kv_heads=2)
    generator = torch.Generator().manual_seed(0)
    descales = [torch.rand(x.shape[2], 2, generator=generator).T + 0.3 for x in (q, k, v)]
    out, lse = attend(q, k, v, return_lse=True, **dict(zip(UNIT_DESCALES, descales, strict=True)))
    scaled = (x.double() * d[:, None, :, None] for x, d in zip((q, k, v), descales, strict=True))
    exact, exact_lse = attention(*scaled)
    assert relative_error(out, exact) < P_ERROR
    assert (lse - exact_lse).abs().max() < P_ERROR


def test_a_cached_prefix_keeps_its_descales(attend_varlen):
    q, k, v = (x[0].bfloat16() for x in fp8_inputs(300, 300))
    k_pool, v_pool, table = paged(k, v, [300], 16)
    cache = k_pool.to(FP8), v_pool.to(FP8)
    options = {"k_descale": torch.tensor([0.25]), "v_descale": torch.tensor([0.5]), "causal": True}
    whole = attend_varlen(q, *cache, [300], [300], block_table=table, **options)
    chunk = attend_varlen(q[256:], *cache, [44], [300], block_table=table, **options)
    exact, _ = packed_attention(q, k / 4, v / 2, [300], [300], causal=True)
    assert relative_error(chunk, exact[256:]) < P_ERROR
    assert relative_error(chunk, whole[256:]) < P_ERROR / 10


@pytest.mark.parametrize(
    ("page_size", "dim"), [(None, 128), (1, 128), (5, 192), (16, 128), (200, 128)]
)
@SOURCES
def test_empty_sequences_and_unused_slots(attend_varlen, dtype, page_size, dim):
    q_lengths, k_lengths = [4, 3, 0, 5, 270], [6, 0, 2, 140, 400]
    q, k, v = (x[0].bfloat16() for x in fp8_inputs(282, 548, dim, heads=2, kv_heads=1))
    exact, exact_lse = packed_attention(q, k, v, q_lengths, k_lengths, causal=True)
    if page_size:
        k, v, table = paged(k, v, k_lengths, page_size)
        table[1] = -1
    else:
        k, v, table = *(pad(x, (0, 0, 0, 0, 0, 200), value=math.nan) for x in (k, v)), None
    options = {"block_table": table, "out": torch.full_like(q[..., :128], math.nan)}
    options |= {"causal": True, "return_lse": True, **(KV_DESCALES if dtype == FP8 else {})}
    out, lse = attend_varlen(q, k.to(dtype), v.to(dtype), q_lengths, k_lengths, **options)
    assert (out[4:7] == 0).all()
    assert relative_error(out, exact) < TOTAL_ERROR
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.1)


def test_a_large_batch_is_gathered_in_parts(attend_varlen, monkeypatch):
    lengths = [150, 20, 300]
    q, k, v = (x[0] for x in normal_inputs(470, 470))
    k, v, table = paged(k, v, lengths, 16)
    at_once = attend_varlen(q, k, v, lengths, lengths, block_table=table, return_lse=True)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 2 * 300 * 256)
    in_parts = attend_varlen(q, k, v, lengths, lengths, block_table=table, return_lse=True)
    assert all(map(torch.equal, in_parts, at_once))


@pytest.mark.parametrize("causal", [False, True])
def test_a_gathered_sequence_beyond_max_seqlen_k_is_nan(attend_varlen, causal):
    q_lengths, k_lengths = [20, 290], [130, 300]
    q, k, v = (x[0] for x in normal_inputs(310, 430))
    exact, _ = packed_attention(q, k, v, q_lengths, k_lengths, causal=causal)
    k, v, table = paged(k, v, k_lengths, 16)
    options = {"block_table": table, "max_seqlen_k": 130, "causal": causal}
    out = attend_varlen(q, k, v, q_lengths, k_lengths, **options)
    assert relative_error(out[:20], exact[:20]) < TOTAL_ERROR
    assert out[20:].isnan().all()


@pytest.mark.parametrize("group", [3, 4, 10])
def test_grouped_heads_keep_their_own_descales(attend, group):
    q, k, v = fp8_inputs(70, 150, heads=2 * group, kv_heads=2)
    descale = torch.linspace(-1, 2, 2 * group)
    options = UNIT_DESCALES | {"q_descale": descale, "causal": True, "return_lse": True}
    out, lse = attend(q, k, v, **options)
    exact, exact_lse = attention(q.double() * descale[:, None], k, v, causal=True)
    assert worst_row(out, exact) < 2.5 * P_ERROR
    assert (lse - exact_lse).abs().max() < 0.1


def test_gathered_groups_share_one_split_workspace(attend_varlen, compute_units, monkeypatch):
    compute_units(16)
    q_lengths, k_lengths = [2] * 3, [3000] * 3
    q, k, v = (x[0] for x in normal_inputs(6, 9000))
    exact, _ = packed_attention(q, k, v, q_lengths, k_lengths)
    k, v, table = paged(k, v, k_lengths, 16)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 3000 * 256)
    with mock.patch.object(simulated, "launch", wraps=simulated.launch) as launch:
        out = attend_varlen(q, k, v, q_lengths, k_lengths, block_table=table)
    merges = [call.args[0] for call in launch.call_args_list if call.args[0].role == "combine"]
    assert len(merges) == 3
    assert len({merge.reads[-1].data_ptr() for merge in merges}) == 1
    assert relative_error(out, exact) < 0.08


@pytest.mark.parametrize("mean_key", ["keep", "remove"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_neighbours_and_padding_change_no_bit(attend_varlen, monkeypatch, page_size, mean_key):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    lengths = [30, 140, 20]
    q, k, v = (x[0] for x in normal_inputs(190, 190))
    alone = attend_varlen(q[30:170], k[30:170], v[30:170], [140], [140])
    for x in (q, k, v):
        x[:30], x[170:] = math.nan, 1e30
    k, v, table = paged(k, v, lengths, page_size) if page_size else (k, v, None)
    assert torch.equal(attend_varlen(q, k, v, lengths, lengths, block_table=table)[30:170], alone)


@SOURCES
def test_layouts_and_strides_change_no_bit(attend, dtype):
    inputs = normal_inputs(40, 140, batch=2, heads=2, dtype=dtype)
    expected = attend(*inputs, **options_for(dtype))
    q, k = (x.transpose(1, 2) for x in inputs[:2])
    views = q.contiguous(), k, bordered(inputs[2], 1)[0].transpose(1, 2)
    before = [x.float() for x in views]
    assert torch.equal(
        attend(*views, layout="bhsd", **options_for(dtype)), expected.transpose(1, 2)
    )
    assert all(torch.equal(x.float(), y) for x, y in zip(views, before, strict=True))


@SOURCES
@pytest.mark.parametrize("huge", ["q and out", "k and v"])
def test_row_offsets_beyond_32_bits(attend, compute_units, dtype, huge):
    """Memory that is never touched costs nothing."""

    def spread(x):
        return x.new_empty(1, 4100, 1, (1 << 20) // x.element_size())[..., :128].copy_(x)

    compute_units(17)
    q, k, v = normal_inputs(*((4100, 16) if "q" in huge else (16, 4100)), dtype=dtype)
    expected = attend(q, k, v, **options_for(dtype))
    if "q" in huge:
        out = attend(spread(q), k, v, out=spread(expected * 0), **options_for(dtype))
    else:
        out = attend(q, spread(k), spread(v), **options_for(dtype))
    assert torch.equal(out, expected)


@SOURCES
def test_page_offsets_beyond_32_bits(attend_varlen, dtype):
    pages = 4_400_000 // dtype.itemsize
    q, k, v = (x[0] for x in normal_inputs(4, 64, heads=8, dtype=dtype))
    pools = [x.new_empty(pages, 1, 8, 128) for x in (k, v)]
    results = []
    for table in (torch.arange(pages - 64, pages), torch.arange(64)):
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[0] : table[-1] + 1, 0] = x
        options = {"block_table": table.int()[None], **options_for(dtype)}
        results.append(attend_varlen(q, *pools, [4], [64], **options))
    assert torch.equal(*results)
    assert relative_error(results[0], packed_attention(q, k, v, [4], [64])[0]) < limit_for(dtype)


@pytest.mark.parametrize("cache", ["packed", "paged", "paged fp8"])
@pytest.mark.parametrize("which", ["cu_seqlens_q", "cu_seqlens_k"])
def test_corrupt_lengths_stay_inside_the_tensors(attend_varlen, cache, which):
    """The simulator stops at any access outside them."""
    q, k, v = (x[0] for x in normal_inputs(60, 60))
    options = {"causal": True, "return_lse": True}
    if cache != "packed":
        k, v, options["block_table"] = paged(k, v, [20, 40], 16)
        options["block_table"][:, 0] = torch.tensor([2**31 - 1, -5])
    if "fp8" in cache:
        k, v, options = k.to(FP8), v.to(FP8), options | KV_DESCALES
    for corrupt in ([0, 500, 2**31 - 1], [0, 900, 20], [-70, -3, 60], [2**30, 0, 2**30]):
        out, around_out = bordered(q, CANARY)
        options[which] = torch.tensor(corrupt).int()
        attend_varlen(q, k, v, [20, 40], [20, 40], out=out, **options)
        out.fill_(CANARY)
        assert (around_out == CANARY).all()
