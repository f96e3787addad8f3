"""Where the shipped table sends calls on an MI300X that has AITER."""

import pytest
import torch

import wavepair
from cdnasim import timing
from modelled import cases, rows
from modelled.problem import Problem
from tests.support.amd import aiter_stand_in, on_chip
from tests.support.ragged import starts
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.paths.hip import aiter_cost, runtime


@pytest.fixture(autouse=True)
def mi300x(monkeypatch):
    monkeypatch.setattr(runtime, "why_not", lambda: None)
    with on_chip("gfx942"):
        yield


def explain(batch, heads, len_q, len_k, **options):
    q, k = (torch.empty(batch, n, heads, 128, dtype=torch.bfloat16) for n in (len_q, len_k))
    return wavepair.explain(q, k, k, **options)


@pytest.mark.parametrize(
    ("shape", "options", "path"),
    [
        ((1, 12, 32760, 32760), {}, "hip"),
        ((1, 12, 32760, 512), {}, "hip"),
        ((1, 24, 4608, 4608), {}, "hip"),
        ((1, 32, 8192, 8192), {"causal": True}, "hip"),
        ((1, 32, 256, 8192), {"causal": True}, "hip"),
        ((8, 32, 256, 8192), {"causal": True}, "aiter"),
        ((1, 16, 8192, 8192), {"causal": True, "rounding": "rtna"}, "aiter"),
        ((1, 32, 2048, 2048), {}, "aiter"),
        ((32, 32, 64, 64), {}, "hip"),
        ((1, 32, 8192, 8192), {"window_size": (4096, 0)}, "hip"),
    ],
    ids=str,
)
def test_our_kernel_serves_where_the_model_has_it_ahead(shape, options, path):
    with aiter_stand_in():
        assert explain(*shape, **options).path == path


@pytest.mark.parametrize(
    ("lengths", "paged", "path"),
    [
        ([256] * 8, False, "aiter"),
        ([256] * 8, True, "hip"),
        ([4096], True, "hip"),
        ([1024, 9, 9, 9], False, "hip"),
    ],
    ids=str,
)
def test_packed_calls_yield_only_where_the_model_covers_them(lengths, paged, path):
    q = torch.empty(sum(lengths), 32, 128, dtype=torch.bfloat16)
    k = q.unflatten(0, (-1, 16)) if paged else q
    options = {f"cu_seqlens_{x}": starts(lengths) for x in "qk"}
    options |= {f"max_seqlen_{x}": max(lengths) for x in "qk"}
    if paged:
        options["block_table"] = torch.zeros(len(lengths), max(lengths) // 16, dtype=torch.int32)
    with aiter_stand_in():
        assert wavepair.explain(q, k, k, causal=True, **options).path == path


@pytest.mark.parametrize(("kv_heads", "path"), [(32, "aiter"), (8, "hip")])
def test_grouped_heads_fill_our_tile(kv_heads, path):
    q, k = (
        torch.empty(8, n, h, 128, dtype=torch.bfloat16) for n, h in ((192, 32), (8192, kv_heads))
    )
    with aiter_stand_in():
        assert wavepair.explain(q, k, k, causal=True, rounding="rtz").path == path


@pytest.mark.parametrize(
    ("lengths", "most"), [([], 0), ([0], 0), ([0, 5], 0), ([3, 900], 5), ([1], 999)]
)
def test_the_estimate_takes_empty_batches_and_wrong_bounds(lengths, most):
    x = torch.empty(sum(lengths), 4, 128, dtype=torch.bfloat16)
    packing = {"cu_seqlens_q": starts(lengths), "cu_seqlens_k": starts(lengths)}
    with aiter_stand_in():
        choice = wavepair.explain(x, x, x, max_seqlen_q=most, max_seqlen_k=most, **packing)
    assert choice.path is not None


@pytest.mark.parametrize(("lengths", "heads"), [([], 4), ([4], 0)])
def test_the_estimate_takes_rows_without_a_sequence_or_a_head(lengths, heads):
    q, k = (torch.empty(4, n, 128, dtype=torch.bfloat16) for n in (heads, 1))
    packing = {"cu_seqlens_q": starts(lengths), "cu_seqlens_k": starts(lengths)}
    with aiter_stand_in():
        assert wavepair.explain(q, k, k, max_seqlen_q=4, max_seqlen_k=4, **packing).path == "hip"


def test_without_aiter_nothing_yields():
    assert explain(8, 32, 256, 8192, causal=True).path == "hip"


@pytest.mark.parametrize(("lengths", "path"), [([1024] * 4, "aiter"), ([1024, 9, 9, 9], "hip")])
def test_a_packed_batch_is_routed_by_its_real_size(lengths, path):
    x = torch.empty(sum(lengths), 32, 128, dtype=torch.bfloat16)
    packing = {"cu_seqlens_q": starts(lengths), "cu_seqlens_k": starts(lengths)}
    with aiter_stand_in():
        choice = wavepair.explain(
            x, x, x, max_seqlen_q=1024, max_seqlen_k=1024, causal=True, **packing
        )
    assert choice.path == path


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("dims", "tokens", "options", "path"),
    [
        ((64, 64), 4096, {}, "hip"),
        ((80, 80), 512, {}, "hip"),
        ((256, 256), 4096, {"causal": True, "softcap": 50.0}, "hip"),
        ((128, 128), 2048, {"sinks": torch.zeros(16)}, "hip"),
        ((192, 128), 16384, {"causal": True}, "hip"),
        ((192, 128), 2048, {}, "aiter"),
    ],
    ids=str,
)
def test_other_heads_yield_only_to_a_faster_assembly_kernel(arch, dims, tokens, options, path):
    q, v = (torch.empty((), dtype=torch.bfloat16).expand(1, tokens, 16, dim) for dim in dims)
    with on_chip(arch), aiter_stand_in():
        assert wavepair.explain(q, q, v, **options).path == path


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "units"), [("gfx942", 304), ("gfx950", 256)])
def test_the_estimate_of_aiters_latent_kernel_is_near_its_simulation(arch, units):
    problem = Problem(arch, ((2048, 2048),), 16, 16, head_dims=(192, 128))
    row = rows.measure(cases._against("rtna", "mla", "calls", problem), timing.parameters(arch))
    if row["ratio"] is None:
        pytest.skip("AITER's 192/128 binary needs AITER_DIR")
    q, v = (torch.empty((), dtype=torch.bfloat16).expand(1, 2048, 16, dim) for dim in (192, 128))
    call = Request(q, q, v).describe()._replace(chip=Chip(arch, units))
    estimate = aiter_cost.cycles(call) * aiter_cost._LATENT[arch].speedup
    assert estimate == pytest.approx(row["rival_cycles"], rel=0.05)
