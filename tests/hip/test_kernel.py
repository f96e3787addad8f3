"""What is particular to the gfx942 kernel: splits, lazy rescaling, and reading views in place."""

from collections import Counter

import pytest
import torch

import wavepair
from cdnasim import Check, MissingWaitState
from cdnasim.instruction import Unit
from tests.hip.calls import ATTENTION
from tests.hip.masks import check_masks
from tests.support.launches import never_run, planned
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.hip import simulated


def run(launches, **options):
    executed = Counter()
    for launch in launches:
        executed += simulated.simulate(launch, **options).executed
    return executed


@pytest.mark.parametrize("causal", [False, True])
def test_the_last_round_is_split_and_merged(compute_units, causal):
    compute_units(8 if causal else 4)
    q, k, v = normal_inputs(390 if causal else 50, 2100, heads=1 if causal else 5)
    launches, (out, lse) = planned(q, k, v, causal=causal, return_lse=True)
    assert [launch.kernel for launch in launches] == ["attention_rtne", "combine_rtne"]
    assert launches[0].workgroups == 8
    launches[0].writes[-1].fill_(torch.nan)  # the workspace
    run(launches)
    exact, exact_lse = attention(q, k, v, causal=causal)
    assert relative_error(out, exact) < 2.4e-3
    assert (lse - exact_lse).abs().max() < 1e-5


def test_only_the_longest_causal_tiles_are_split(compute_units):
    compute_units(6)
    q, k, v = normal_inputs(2000, 2000)
    launches, (out, _) = planned(q, k, v, causal=True)
    split_tiles = launches[1].workgroups // (384 // 16)
    assert 0 < split_tiles < 6
    run(launches)
    assert relative_error(out, attention(q, k, v, causal=True)[0]) < 2.4e-3


@pytest.mark.parametrize(("growth_per_block", "rescales"), [(0, 1), (2, 3), (9, 8)])
def test_outputs_are_rescaled_only_when_scores_outgrow_the_reference(
    compute_units, growth_per_block, rescales
):
    compute_units(1)
    q, k, v = normal_inputs(384, 512)
    q[..., 0], q[..., 1:] = 1, q[..., 1:] / 256
    k[0, :, 0, 0] = torch.arange(512) // 64 * growth_per_block
    launches, (out, _) = planned(q, k, v, softmax_scale=1.0)
    executed = run(launches)
    exponentials = sum(n for i, n in executed.items() if i.opcode == "v_exp_f32") // 8
    assert exponentials == 8 * 48 + 3 * rescales  # 48 a block, and one a slab in each rescale
    assert relative_error(out, attention(q, k, v, scale=1.0)[0]) < 2.4e-3


def test_a_causal_mask_skips_the_products_above_the_diagonal(compute_units):
    compute_units(1)
    inputs = normal_inputs(768, 768)
    products = [
        sum(n for i, n in run(planned(*inputs, causal=causal)[0]).items() if i.unit is Unit.MATRIX)
        for causal in (False, True)
    ]
    assert products[0] == 2 * 768 * 768 * 128 // 16**3
    assert products[1] < 0.57 * products[0]


def test_strided_views_are_read_in_place():
    fused = torch.zeros(2, 100, 3, 4, 128, dtype=torch.bfloat16)
    for layout, views in (("bshd", fused.unbind(2)), ("bhsd", fused.transpose(1, 3).unbind(2))):
        (launch,), _ = planned(*views, layout=layout)
        assert [x.data_ptr() for x in launch.reads] == [x.data_ptr() for x in views]


def test_pages_beyond_the_short_products_are_copied_or_declined():
    q, k, v = (x[0] for x in normal_inputs(4, 4))
    options = {f"cu_seqlens_{x}": starts([4]) for x in "qk"}
    options |= {"max_seqlen_q": 4, "max_seqlen_k": 4, "block_table": torch.tensor([[0, 1]]).int()}
    far_rows = k.new_empty(2, 2, 1, 1 << 23)[..., :128].copy_(k.view(2, 2, 1, 128))
    far_pages = v.new_empty(2, 1 << 24, 1, 128)[:, :2].copy_(v.view(2, 2, 1, 128))
    launches, (out, _) = planned(q, far_rows, far_pages, **options)
    run(launches)
    assert relative_error(out, packed_attention(q, k, v, [4], [4])[0]) < 3e-3
    huge = k.new_empty(1, 1 << 24, 1, 128)
    assert "a page must" in wavepair.explain(q, huge, huge, **options).declined["hip"]


def test_the_only_extra_memory_is_a_bounded_workspace():
    q = torch.empty(1, 32760, 12, 128, dtype=torch.bfloat16, device="cpu")
    launches, (out, _) = planned(q, q, q)
    (workspace,) = {x for launch in launches for x in launch.reads + launch.writes} - {q, out}
    assert workspace.nbytes <= 2 * 304 * 384 * 132 * 4


def test_calls_share_no_workspace():
    inputs = normal_inputs(4, 4096)
    first, second = (planned(*inputs)[0] for _ in range(2))
    assert len(first) == 2
    assert first[0].writes[-1].data_ptr() != second[0].writes[-1].data_ptr()


def test_no_result_depends_on_unwritten_registers_or_lds():
    inputs, outputs = normal_inputs(100, 200), []
    for poison in (0, 0xFFFFFFFF, 0x7F7F7F7F):
        launches, (out, _) = planned(*inputs, causal=True)
        run(launches, poison=poison)
        outputs.append(out)
    assert all(torch.equal(out, outputs[0]) for out in outputs)


def test_a_simulated_call_runs_under_the_strict_checks(monkeypatch):
    def refuse(*arguments, checks):
        assert checks == Check.STRICT
        raise MissingWaitState("planted")

    monkeypatch.setattr("cdnasim.launch", refuse)
    with pytest.raises(MissingWaitState, match="planted"):
        wavepair.flash_attn_func(*normal_inputs(1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["rtne", "rtna", "rtz"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_every_instruction_runs_under_the_checks(compute_units, monkeypatch, rounding, page_size):
    """The checks see only what executes, so between them these calls must execute everything."""
    executed, kernels = Counter(), set()
    cases = [
        (1, [3, 400, 70], [200, 400, 0]),
        (7, [50], [3000]),
        (304, [3, 3], [64, 1000]),
        (3, [9], [1500]),
    ]
    for number, (units, q_lengths, k_lengths) in enumerate(cases):
        compute_units(units)
        q, k, v = (x[0] for x in normal_inputs(sum(q_lengths), sum(k_lengths)))
        q[0] *= 1e4
        exact, _ = packed_attention(q, k, v, q_lengths, k_lengths, causal=True)
        k, v, table = paged(k, v, k_lengths, page_size) if page_size else (k, v, None)
        launches, (out, _) = planned(
            *(q, k, v),
            cu_seqlens_q=starts(q_lengths),
            cu_seqlens_k=starts(k_lengths),
            max_seqlen_q=max(q_lengths),
            max_seqlen_k=max(k_lengths),
            block_table=table,
            causal=True,
            rounding=rounding,
            return_lse=number < 2,
        )
        executed += run(launches)
        kernels |= {simulated.load(x.code_object).kernel(x.kernel) for x in launches}
        assert relative_error(out, exact) < 5e-3

    compute_units(7)  # the combine kernel has code that only batched calls run
    inputs, sinks = normal_inputs(9, 1500), torch.tensor([7.0])
    launches, (out, _) = planned(*inputs, rounding=rounding, sinks=sinks)
    executed += run(launches)
    assert relative_error(out, attention(*inputs, sinks=sinks)[0]) < 5e-3

    compute_units(1)
    simulate, name = simulated.simulate, f"{'paged_' * bool(page_size)}attention_{rounding}"
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setattr(simulated, "simulate", lambda x: executed.update(simulate(x).executed))
    check_masks(next(x for x in ATTENTION if x.name == name), 5e-3)

    assert len(kernels) == 2
    assert not never_run(kernels, executed)
