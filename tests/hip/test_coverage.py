"""The simulator's checks see only what executes, so here every vector instruction does."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch

import wavepair
from tests.conformance.target import QUANTIZED
from tests.hip.calls import ATTENTION, asking_for, dtype_of, each
from tests.hip.masks import check_masks
from tests.support.launches import never_run
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import normal_inputs, relative_error
from wavepair.paths.hip import simulated

ONE_STEP_AND_MANY = [300, 3, 70], [900, 40, 0]
FEW_KEYS = [3, 3], [9, 130]
LONG_ROW = [3], [3500]
ODD_JOBS = [3, 3, 3], [9, 9, 9]  # for two workgroups, so one has no job in the last round

# The format of Q, if the kernel takes it; the CUs; the lengths; whether Q and K are smoothed.
CALLS = [
    ("bf16", 1, ONE_STEP_AND_MANY, True),
    ("fp8", 1, FEW_KEYS, False),
    ("fp8", 1, ODD_JOBS, False),
    ("bf16", 7, LONG_ROW, False),
    ("fp16", 1, FEW_KEYS, True),
    ("fp16", 1, ODD_JOBS, False),
]


def hostile(kernel, q_lengths, k_lengths):
    """Values that FP8 holds. Only the first sequence's first head can be checked."""
    sizes = sum(q_lengths), sum(k_lengths)
    inputs = normal_inputs(*sizes, heads=2, kv_heads=1, dim=kernel.head_dim)
    q, k, v = (x[0].to(dtype_of(kernel, "fp8")).float() for x in inputs)
    k[k_lengths[0] // 2] = 4 * q[0, 0]  # the row's maximum moves late
    v[k_lengths[0] * 3 // 4 :] *= 32  # and so does V's descale
    k[k_lengths[0] :][-1:, 0, 0] = q[-1, 1] = math.nan
    return q, k, v[..., : kernel.head_dim_v]


# test_kernel.py has those of gfx942 in bf16 at head dim 128, and test_sparse.py the listed ones. At
# other head dims, an fp16 kernel is its bf16 twin with other opcodes, and test_variants.py runs it.
def is_covered_here(kernel):
    if kernel.head_dim == 128 and (kernel.code_object.arch, kernel.qk) == ("gfx942", "bf16"):
        return False
    return "sparse" not in kernel.features and (kernel.qk != "fp16" or kernel.head_dim == 128)


@pytest.mark.slow
@each(list(filter(is_covered_here, ATTENTION)))
def test_every_instruction_runs(kernel, compute_units, monkeypatch):
    executed, simulate = Counter(), simulated.simulate

    def counting(launch):
        result = simulate(launch)
        if launch.role == "attention":
            assert launch.kernel == kernel.name
            executed.update(result.executed)

    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setenv("WAVEPAIR_FP8_P", kernel.p_form)
    for format, units, (q_lengths, k_lengths), smooths in CALLS:
        compute_units(units, kernel.code_object.arch)
        monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", "on" if smooths else "off")
        monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "remove" if smooths else "keep")
        asked = asking_for(kernel, format if format in kernel.dtypes else kernel.dtypes[0])
        q, k, v = hostile(kernel, q_lengths, k_lengths)
        exact, _ = packed_attention(q, k, v, q_lengths, k_lengths, causal=True)
        options = {"causal": True, "return_lse": smooths, "precision": asked["precision"]}
        huge_second_head = torch.tensor([1, 1e4])
        if asked["dtype"].itemsize == 1:
            options["q_descale"] = huge_second_head
        else:
            q = q * huge_second_head[:, None]
        if asked["kv_dtype"].itemsize == 1:
            k, options["k_descale"], options["v_descale"] = -k, -torch.ones(1), torch.ones(1)
        if kernel.paged:
            k, v, options["block_table"] = paged(k, v, k_lengths, 16)
        inputs = q.to(asked["dtype"]), k.to(asked["kv_dtype"]), v.to(asked["kv_dtype"])
        lengths = starts(q_lengths), starts(k_lengths), max(q_lengths), max(k_lengths)
        with mock.patch.object(simulated, "simulate", counting):
            result = wavepair.flash_attn_varlen_func(*inputs, *lengths, **options)
        limit = 1.5 * QUANTIZED[kernel.qk].out if kernel.pv == "fp8" else 3e-3
        out, first = result[0] if smooths else result, q_lengths[0]
        assert relative_error(out[:first, 0], exact[:first, 0]) < limit

    compute_units(1, kernel.code_object.arch)
    with mock.patch.object(simulated, "simulate", counting):
        check_masks(kernel, limit)

    missed = never_run([simulated.load(kernel.code_object.path).kernel(kernel.name)], executed)
    # Besides register copies for paths that no plan takes, a kernel has one of these: the load of a
    # descale of Q, if it takes no FP8 queries; or two reads in a dead copy of gfx942's first phase.
    assert len([line for line in missed if "v_mov_b" not in line]) <= 3, missed
    if (kernel.code_object.arch, kernel.qk) == ("gfx950", "fp8"):  # these have only a few copies
        assert len(missed) <= 4 and all("v_mov_b32_e32 v" in line for line in missed), missed
