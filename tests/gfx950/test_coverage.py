"""The simulator's checks see only what executes, so here every vector instruction does."""

from collections import Counter
from unittest import mock

import pytest
import torch

from tests.gfx950.inputs import FP8, TOTAL_ERROR
from tests.support.launches import never_run
from tests.support.ragged import packed_attention, paged
from tests.support.reference import normal_inputs, relative_error
from wavepair.paths.hip import simulated

ONE_STEP_AND_MANY = [300, 3, 70], [900, 40, 0]
FEW_KEYS = [3, 3], [9, 130]
LONG_ROW = [3], [3500]
ODD_JOBS = [3, 3, 3], [9, 9, 9]  # for two workgroups, so one has no job in the last round

# The type of Q, the CUs, the lengths, and whether K is rotated and loses its mean.
CALLS = [
    (FP8, 1, ONE_STEP_AND_MANY, False),
    (torch.bfloat16, 1, ONE_STEP_AND_MANY, True),
    (FP8, 1, ODD_JOBS, False),
    (torch.bfloat16, 7, LONG_ROW, False),
    (torch.float16, 1, FEW_KEYS, True),
    (torch.float16, 3, LONG_ROW, False),
]


@pytest.mark.slow
@pytest.mark.parametrize("dim", [128, 192])
@pytest.mark.parametrize("p", ["lean", "exact"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_every_instruction_runs(attend_varlen, compute_units, monkeypatch, dim, p, page_size):
    executed, kernels, simulate = Counter(), set(), simulated.simulate

    def counting(launch):
        result = simulate(launch)
        if "attention" in launch.kernel:
            executed.update(result.executed)
            kernels.add(simulated.load(launch.code_object).kernel(launch.kernel))

    monkeypatch.setenv("WAVEPAIR_FP8_P", p)
    for dtype, units, (q_lengths, k_lengths), prepared in CALLS:
        compute_units(units)
        monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "on" if prepared else "off")
        monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "remove" if prepared else "keep")
        inputs = normal_inputs(sum(q_lengths), sum(k_lengths), heads=2, kv_heads=1, dim=dim)
        q, k, v = (x[0].to(FP8).float() for x in inputs)
        v, fp8_cache = v[..., :128], dtype == FP8 or page_size
        k[k_lengths[0] // 2] = 4 * q[0, 0]  # the reference moves late
        options = {"causal": True, "return_lse": prepared}
        if fp8_cache:
            options |= {"k_descale": -torch.ones(1), "v_descale": torch.ones(1)}
        if dtype == FP8:  # the second head's scores are huge
            options["q_descale"] = torch.tensor([1, 1e4])
        scaled = q * options.get("q_descale", torch.ones(1))[:, None], -k if fp8_cache else k
        exact, _ = packed_attention(*scaled, v, q_lengths, k_lengths, causal=True)
        if page_size:
            k, v, options["block_table"] = paged(k, v, k_lengths, page_size)
        k, v = (x.to(FP8 if fp8_cache else dtype) for x in (k, v))
        with mock.patch.object(simulated, "simulate", counting):
            result = attend_varlen(q.to(dtype), k, v, q_lengths, k_lengths, **options)
        assert relative_error(result[0] if prepared else result, exact) < TOTAL_ERROR

    (kernel,) = kernels
    missed = never_run([kernel], executed)
    # Register copies: one that only batched calls run, and three for a job of one step, which
    # no plan has.
    assert len(missed) <= 4 and all("v_mov_b32_e32 v" in line for line in missed)
