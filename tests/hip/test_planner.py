"""A plan's launches: which there are, what they are given, and what repeated runs share."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import wavepair
from tests.hip.calls import MI355X, call
from tests.support.launches import planned
from tests.support.ragged import starts
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import paths
from wavepair.api.request import Request
from wavepair.paths.hip import params, program, simulated

FP8 = torch.float8_e4m3fn
UNIT_DESCALES = {f"{name}_descale": torch.ones(1) for name in "qkv"}


def plan_for(*inputs, **options):
    """The plan, and a function that makes its operands from other tensors."""
    described = Request(*inputs, **options).describe()

    def operands(*inputs, **changes):
        return Request(*inputs, **options | changes).operands(described, None)

    return paths.plan("hip", described), operands


def paged_prefill(sequences, max_seqlen_k, kv_heads=8):
    """The inputs and options of four new tokens for each sequence, on a 16-bit cache."""
    q, pool = (torch.zeros(*x, kv_heads, 128).bfloat16() for x in ((4 * sequences,), (2, 16)))
    options = {"cu_seqlens_q": starts([4] * sequences), "cu_seqlens_k": starts([9] * sequences)}
    options["block_table"] = torch.zeros(sequences, max_seqlen_k // 16, dtype=torch.int32)
    return (q, pool, pool), options | {"max_seqlen_q": 4, "max_seqlen_k": max_seqlen_k}


def test_fp8_is_never_chosen_unasked(compute_units, monkeypatch):
    compute_units(1, "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    q, k, v = normal_inputs(9, 9)
    cache = {"k": k.to(FP8), "v": v.to(FP8), "k_descale": torch.ones(1), "v_descale": torch.ones(1)}

    def multiplies_in(q, **options):
        return plan_for(q, **cache, **options)[0].kernels.attention.qk

    assert multiplies_in(q) == "bf16"
    assert multiplies_in(q, precision="fp8") == "fp8"
    assert multiplies_in(q.to(FP8), q_descale=torch.ones(1)) == "fp8"


def test_fp8_keys_need_no_pass(compute_units, monkeypatch):
    def roles(*inputs, **options):
        return [launch.role for launch in planned(*inputs, precision="fp8", **options)[0]]

    compute_units(64, "gfx950")
    assert roles(*(x.to(FP8) for x in normal_inputs(9, 9)), **UNIT_DESCALES) == ["attention"]
    assert roles(*normal_inputs(9, 9000)) == ["smooth", "quantize", "attention", "combine"]
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "keep")
    monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "off")
    assert roles(*normal_inputs(9, 9)) == ["quantize", "attention"]


def test_a_loose_bound_on_paged_keys_makes_few_launches(compute_units):
    """Gathered two sequences at a time, this call would take 384."""
    compute_units(256, "gfx950")
    inputs, options = paged_prefill(256, 131072)
    choice = wavepair.explain(*inputs, precision="fp8", **options)
    assert choice.precision == "native"
    with mock.patch.object(simulated, "launch") as launch:
        wavepair.flash_attn_varlen_func(*inputs, precision="fp8", **options)
    assert launch.call_count <= 2 and (launch.call_count > 0) == (choice.path == "hip")


def test_forced_it_takes_as_many_gathers_as_it_needs(monkeypatch):
    asked = call(MI355X, 256, 8, 4, 131072, "fp8", varlen=True, page_size=16)
    assert "many launches" in paths.plan("hip", asked)
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    assert paths.plan("hip", asked).workspace_bytes < 1.15 * program.MAX_GATHERED_BYTES


@pytest.mark.parametrize("mean_key", ["keep", "remove"])
def test_workspace_bytes_covers_what_a_run_allocates(compute_units, monkeypatch, mean_key):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 1 << 22)
    packed = {"cu_seqlens_q": starts([5, 4]), "cu_seqlens_k": starts([129, 9000])}
    packed |= {"max_seqlen_q": 5, "max_seqlen_k": 9000}
    for arch, precision, (inputs, options), slack in (
        ("gfx942", "native", (normal_inputs(9, 9000), {}), 1),
        ("gfx950", "fp8", (normal_inputs(9, 9000, batch=3, heads=2), {}), 1.001),
        ("gfx950", "fp8", ([x[0] for x in normal_inputs(9, 9129)], packed), 2),
        ("gfx950", "fp8", paged_prefill(7, 4096, kv_heads=2), 2),
    ):
        compute_units(8, arch)
        plan, operands = plan_for(*inputs, precision=precision, **options)
        launches, result = plan.launches(operands(*inputs))
        written = {x for launch in launches for x in launch.writes} - {result.out}
        assert 0 < sum(x.nbytes for x in written) <= plan.workspace_bytes
        assert plan.workspace_bytes <= slack * sum(x.nbytes for x in written)


def test_a_repeated_run_follows_its_tensors():
    """Their addresses, their strides, and an address that needs a copy."""
    q, k, v = normal_inputs(20, 30, heads=2)
    plan, operands = plan_for(q, k, v)
    strided = v.transpose(1, 2).contiguous().transpose(1, 2)
    odd = torch.cat([v.new_zeros(1), v.flatten()])[1:].view_as(v)
    for values in (v, -v, strided, odd, v):
        out = plan.run(operands(q, k, values)).out
        assert relative_error(out, attention(q, k, values)[0]) < 4e-3


def test_a_repeated_run_follows_the_sizes_that_a_call_leaves_out():
    (q, pool, _), options = paged_prefill(2, 64)
    plan, operands = plan_for(q, pool, pool, **options)

    def sizes(pool, table):
        (launch, *_), _ = plan.launches(operands(q, pool, pool, block_table=table))
        fields = params.unpack(plan.kernels.attention.code_object, launch.arguments)
        return fields["paging.pages"], fields["k.rows"]

    table = options["block_table"]
    assert sizes(pool, table) == (2, 64)
    assert sizes(pool[:1], table) == (1, 64)
    assert sizes(pool, table[:, :3]) == (2, 48)


def test_a_plan_keeps_no_tensor_alive():
    inputs = normal_inputs(9, 9)
    plan, operands = plan_for(*(x.clone() for x in inputs))
    plan.launches(operands(*inputs))
    q = weakref.ref(inputs[0])
    del inputs
    gc.collect()
    assert q() is None


@pytest.mark.slow
@pytest.mark.parametrize(("units", "heads"), [(32, 70), (1, 17)])
def test_a_persistent_kernel_takes_every_job(compute_units, units, heads):
    """Three rounds on one XCD, and more rounds than one workgroup can plan."""
    compute_units(units, "gfx950")
    inputs = [x.to(FP8) for x in normal_inputs(2, 9, heads=heads)]
    plan, operands = plan_for(*inputs, **UNIT_DESCALES)
    out = torch.full(inputs[0].shape, torch.nan).bfloat16()
    plan.run(operands(*inputs)._replace(out=out))
    assert relative_error(out, attention(*inputs)[0]) < 0.04


def test_division_by_reciprocal_is_exact_below_2_to_the_31():
    for value in [*range(1, 400), 65535, 65537, 2**30, 2**31 - 1]:
        divisor = params.fast_divmod(value)
        top = (2**31 - 1) // value * value
        for n in (0, value - 1, value, top - 1, top, 2**31 - 1):
            high_word = 2 * n * divisor["multiplier"] >> 32
            assert divisor["multiplier"] < 2**32 and high_word >> divisor["shift"] == n // value
