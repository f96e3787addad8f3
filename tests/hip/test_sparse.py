"""Sparse calls in the simulator with every check on, against the method in PyTorch."""

import math
from contextlib import suppress

import pytest
import torch

import wavepair
from sparse_launches import Workspace
from tests.conformance.target import QUANTIZED
from tests.hip.calls import MI300X, MI355X, call, each
from tests.support import sparse, sparse_kernels
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.core import sparse_method
from wavepair.core.devices import Chip
from wavepair.paths import hip
from wavepair.paths.hip import manifest

LISTED = [x for x in manifest.kernels(role="attention") if "sparse" in x.features]
CHIPS = pytest.mark.parametrize("chip", [MI300X, MI355X], ids=lambda chip: chip.arch)


def by_head(*tensors, sequence=0):
    return (x[sequence].transpose(0, 1).float() for x in tensors)


def check_selection(outcome, q, k, v, density, sequence=0):
    """Every step after ordering is the method's, given the kernels' order."""
    q, k, v = by_head(q, k, v, sequence=sequence)
    q_order, k_order, exact = outcome.selections[sequence]
    for order in q_order, k_order:
        assert (order.sort().values == torch.arange(order.shape[1])).all()
    ordered = map(
        sparse_method.ordered, (q * q.shape[2] ** -0.5, k, v), (q_order, k_order, k_order)
    )
    expected = sparse_method.expected_errors(*ordered, outcome.tiling)
    errors = outcome.errors[sequence]  # which count the spread of scores in base 2
    torch.testing.assert_close(errors * math.log(2), expected, rtol=0.1, atol=1e-30)
    assert torch.equal(exact, sparse_method.choose(errors, density))


def check_result(outcome, q, k, v, limit, lse_limit, sequence=0):
    operands = *by_head(q, k, v, sequence=sequence), q.shape[3] ** -0.5
    out, lse = sparse_method.attend(*operands, outcome.selections[sequence], outcome.tiling)
    assert relative_error(outcome.out[sequence].transpose(0, 1), out) < limit
    assert (outcome.lse[sequence] - lse).abs().max() < lse_limit


@pytest.mark.slow
@each(LISTED)
def test_each_kernel_computes_the_method(kernel):
    """With grouped heads, a partial tile and block, and rows that are not contiguous."""
    dtype = torch.float16 if kernel.qk in ("fp16", "fp8") else torch.bfloat16
    inputs = sparse.clustered(kernel.tile_rows + 9, 9 * kernel.block_keys + 5, 2, 1, dtype)
    q, k, v = (x[..., : kernel.head_dim] for x in inputs)
    precision = kernel.qk if kernel.pv == "fp8" else "native"
    chip = Chip(kernel.code_object.arch, 4, simulated=True)
    outcome = sparse_kernels.run(chip, q, k, v, density=0.4, precision=precision)
    assert kernel.name in outcome.executed
    assert not outcome.selections[0].exact.all()
    check_selection(outcome, q, k, v, 0.4)
    limits = (3e-3, 1e-2) if precision == "native" else (QUANTIZED[kernel.qk].out, 0.3)
    check_result(outcome, q, k, v, *limits)


@pytest.mark.slow
@CHIPS
def test_needles_constant_values_and_nan_each_keep_to_their_sequence(chip):
    """A constant V makes every error 0, so its whole budget is decided among ties."""
    q, k, v = (x.repeat(3, 1, 1, 1) for x in sparse.needles(400, 4200))
    v[1], k[2, 77, 0, 3], q[2, 5] = 1.5, math.nan, math.inf
    outcome = sparse_kernels.run(chip, q, k, v, density=0.25)
    assert {"halve_large", "halve_small"} <= outcome.executed.keys()
    assert relative_error(outcome.out[:1], attention(q[:1], k[:1], v[:1])[0]) < 0.1
    assert (outcome.out[1].float() - 1.5).abs().max() <= 2**-7  # one step of bf16
    assert outcome.out[2].isnan().all()
    for sequence, selection in enumerate(outcome.selections):
        assert torch.equal(selection.exact, sparse_method.choose(outcome.errors[sequence], 0.25))
        assert selection.exact.sum() == math.ceil(selection.exact.numel() / 4)
    check_result(outcome, q, k, v, 3e-3, 1e-2)


@pytest.mark.slow
def test_the_order_is_as_good_as_the_methods_and_the_bits_repeat(
    compute_units, monkeypatch, served_by
):
    """The second run is a public call, with other garbage in memory and other shares of the CUs."""
    q, k, v = sparse.by_position((8, 12, 12))
    outcome = sparse_kernels.run(MI355X, q, k, v, density=0.25)
    heads, dense = [*by_head(q, k, v), 128**-0.5], attention(q, k, v)[0]
    selection = sparse_method.select(*heads, 0.25, outcome.tiling)
    in_torch = sparse_method.attend(*heads, selection, outcome.tiling)[0].transpose(0, 1)[None]
    assert relative_error(outcome.out, dense) < 1.2 * relative_error(in_torch, dense)

    compute_units(3, "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "off")
    with served_by(hip=1, sparse=1):
        assert torch.equal(wavepair.flash_attn_func(q, k, v, density=0.25), outcome.out)


@pytest.mark.slow
def test_evenly_spaced_outliers_lose_no_key():
    """Just a block of them reach the bound under which the search counts no norm."""
    q, k, v = normal_inputs(32, 1024, dim=64)
    k[:, ::8] *= 4
    (selection,) = sparse_kernels.run(MI355X, q, k, v, density=0.1).selections
    assert torch.equal(selection.k_order[0].sort().values, torch.arange(1024))
    assert torch.equal(selection.k_order[0, :128].sort().values, torch.arange(0, 1024, 8))


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "keys"), [(MI300X, 1), (MI355X, 64)], ids=["partial", "whole"])
def test_one_block_is_dense(chip, keys):
    q, k, v = normal_inputs(3, keys)
    outcome = sparse_kernels.run(chip, q, k, v, density=0.01)
    assert relative_error(outcome.out, attention(q, k, v)[0]) < 3e-3


@pytest.mark.slow
@CHIPS
def test_a_large_calls_choice_is_the_methods_and_its_longest_lists_start_first(chip):
    """Ties span shares and waves. The floor is large enough for radix selection."""
    for tiles, blocks, density in (300, 70, 0.25), (1, 4400, 0.99):
        random = torch.Generator().manual_seed(0)
        errors = torch.randint(1, 40, (2, 2, tiles, blocks), generator=random).float()
        errors *= 2 ** torch.randint(3, (2, 2, tiles, 1), generator=random)
        exact, jobs, executed = sparse_kernels.choose(chip, errors, density)
        assert torch.equal(exact, torch.stack([sparse_method.choose(x, density) for x in errors]))
        assert ("ds_add_u32" in {x.opcode for x in executed["floors"]}) == (blocks > 4096)
        sequence, head, tile, means, _, entries = jobs.T[:6]
        assert torch.equal(entries, means + exact.sum(3)[sequence, head, tile])
        assert len({*zip(*jobs.T[:3].tolist(), strict=True)}) == len(jobs) == 4 * tiles
        assert (entries[1:] < 1.5 * entries.cummin(0).values[:-1]).all()


@CHIPS
@pytest.mark.parametrize("precision", ["native", "int8"])
@pytest.mark.parametrize(("kv_heads", "tokens"), [(40, 75600), (8, 32760), (40, 1 << 20)])
def test_the_workspace_is_one_copy_and_the_lists(chip, precision, kv_heads, tokens):
    """Means, variances and the orders come to 4% of the copy."""
    asked = call(chip, 1, 40, tokens, precision=precision, kv_heads=kv_heads, density=0.25)
    plan = hip.plan(asked)
    copy = tokens * (40 + 2 * kv_heads) * 256
    lists = plan.geometry.tiles * plan.geometry.list_words * (4.2 if precision == "native" else 8.2)
    assert copy < plan.workspace_bytes < 1.04 * copy + lists
    assert plan.cycles < hip.plan(asked._replace(density=1.0)).cycles / 1.5


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"varlen": True}, "packed batch"),
        ({"kv_dtype": torch.float8_e4m3fn}, "FP8 inputs"),
        ({"seqlen_q": 1 << 21, "seqlen_k": 1 << 21}, "lists are too large"),
    ],
)
def test_refusals_name_their_cause(fields, reason):
    assert reason in hip.plan(call(MI355X, 1, 40, 9000, density=0.25)._replace(**fields))


def test_no_pass_is_out_of_reach():
    reached = set()
    for kernel in LISTED:
        chip = Chip(kernel.code_object.arch, 4, simulated=True)
        for dtype, dim in ((x, n) for x in (torch.bfloat16, torch.float16) for n in (64, 128)):
            x = torch.empty(1, 9000, 1, dim, dtype=dtype)
            precision = kernel.qk if kernel.pv == "fp8" else "native"
            with suppress(LookupError):
                launches = Workspace(chip, x, x, x, density=0.25, precision=precision).launches
                reached |= {(chip.arch, launch.kernel) for launch in launches}
    built = {(x.code_object.arch, x.name) for x in manifest.kernels(role="sparse")}
    assert built - reached == set()
