"""Which calls the kernel takes, how its jobs are dealt, and what the compiler made of it."""

import ctypes
from collections import Counter

import pytest
import torch

import wavepair
from cdnasim.instruction import Unit
from modelled import estimate, ours
from modelled.problem import Problem
from tests.fp8.inputs import FP8, P_ERROR, TOTAL_ERROR, UNIT_DESCALES, fp8_inputs
from tests.support import layouts
from tests.support.launches import planned
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.hip import catalog, simulated
from wavepair.paths.hip.arguments import Params


def test_fp8_is_never_chosen_unasked():
    q, k, v = normal_inputs(9, 9)
    cache = {"k": k.to(FP8), "v": v.to(FP8), "k_descale": torch.ones(1), "v_descale": torch.ones(1)}
    for inputs in ({"k": k, "v": v}, cache):
        assert "precision='fp8'" in wavepair.explain(q, **inputs).declined["hip"]
        assert wavepair.explain(q, **inputs, precision="fp8").path == "hip"
    assert wavepair.explain(q.to(FP8), **cache, q_descale=torch.ones(1)).path == "hip"


@pytest.mark.parametrize("option", [{"window_size": (3, 0)}, {"softcap": 5.0}], ids=str)
def test_what_it_lacks_is_refused_by_name(monkeypatch, option):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    declined = wavepair.explain(*normal_inputs(9, 9), precision="fp8", **option).declined
    assert next(iter(option)) in declined["hip"]


@pytest.mark.slow
def test_it_passes_its_self_check(attend, monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "on")
    inputs = normal_inputs(9, 9)
    assert relative_error(attend(*inputs), attention(*inputs)[0]) < TOTAL_ERROR
    assert "SELF-CHECK" not in caplog.text


def test_only_16_bit_keys_need_a_pass():
    def kernels(*inputs, **options):
        return [launch.kernel for launch in planned(*inputs, precision="fp8", **options)[0]]

    assert kernels(*fp8_inputs(9, 9), **UNIT_DESCALES) == ["attention_128_lean"]
    assert kernels(*normal_inputs(9, 9)) == ["quantize_128_bf16", "attention_128_lean"]


@pytest.mark.parametrize("units", [256, 32])
@pytest.mark.parametrize(("heads", "tokens"), [(32, 16384), (128, 2048), (40, 9000)])
def test_causal_tiles_are_dealt_once_each_and_evenly(units, heads, tokens):
    lengths = ((tokens, tokens),)
    problem = Problem("gfx950", lengths, heads, heads, True, dtype=FP8, compute_units=units)
    step = estimate.attention_step(ours, problem)
    assert sorted(n for queue in step.queues for n in queue) == list(range(len(step.jobs)))
    assert sum(job.queries for job in step.jobs) == heads * tokens
    work = [sum(step.jobs[n].blocks + 3 for n in queue) for queue in step.queues]
    assert max(work) < 1.05 * sum(work) / len(work)


@pytest.mark.slow
@pytest.mark.parametrize(("units", "heads"), [(32, 70), (1, 17)])
def test_the_kernel_takes_every_job(attend, compute_units, units, heads):
    """Three rounds on one XCD, and more rounds than one workgroup can plan."""
    compute_units(units)
    inputs = fp8_inputs(2, 9, heads=heads)
    out = attend(*inputs, out=torch.full(inputs[0].shape, torch.nan).bfloat16(), **UNIT_DESCALES)
    assert relative_error(out, attention(*inputs)[0]) < P_ERROR


def test_repeated_runs_are_bit_identical(attend, compute_units):
    compute_units(8)
    inputs = normal_inputs(20, 2000)
    assert len(planned(*inputs, precision="fp8")[0]) == 3, "it should be split and merged"
    assert torch.equal(attend(*inputs), attend(*inputs))


def test_the_python_arguments_have_the_layout_of_the_header():
    assert layouts.compiled_size(Params, "common/params.h") == ctypes.sizeof(Params)


def test_no_wide_matrix_result_overlaps_an_operand():
    """The compiler allows that for the scaled instruction, on paths that no test may take."""
    (entry,) = (kernel for kernel in catalog.kernels() if kernel.fp8)
    seen = Counter()
    for kernel in simulated.load(entry.path).kernels.values():
        for instruction in kernel.instructions():
            assert not instruction.opcode.startswith("v_pk_"), "it would stall the matrix pipe"
            if instruction.unit is Unit.MATRIX and instruction.operands[0].count > 4:
                result, a, b, addend, *scales = (x.mask for x in instruction.operands)
                assert not any(result & x for x in (a, b, *scales)), instruction
                assert addend == result or not addend & result, instruction
                seen[instruction.opcode] += 1
    assert seen["v_mfma_scale_f32_32x32x64_f8f6f4"] >= 8 * 16
