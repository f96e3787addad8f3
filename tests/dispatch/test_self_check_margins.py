"""The self-check's limits lie well above a right kernel's errors, and far below a wrong one's."""

import math
from types import SimpleNamespace

import pytest
import torch

import aiter_binaries
from wavepair import paths
from wavepair.cli import workloads
from wavepair.core.call import Feature, Operands, Result
from wavepair.core.devices import Chip
from wavepair.core.plan import FunctionPlan
from wavepair.dispatch import accuracy, self_check

CPU = torch.device("cpu")


def call_of(arch, options):
    return workloads.parse(f"1x24x512,{options}", Chip(arch, 256, simulated=True)).call


def path_of(run):
    return SimpleNamespace(
        plan=lambda call: FunctionPlan("", lambda operands: run(call, operands)),
        kernel_name=lambda call: "",
        trials=lambda sample: [sample],
    )


def shares_of_limits(path, call):
    """Over all trials. NaN counts as beyond any limit."""
    return [
        math.inf if math.isnan(error) else error / limit
        for trial in self_check.trials(path, call)
        for error, limit in zip(
            self_check.errors(path, trial, CPU), self_check.limits(trial), strict=True
        )
    ]


def heads_in_the_wrong_order(call, x):
    """Query head h reads KV head h % kv_heads, where it should read h // group."""
    k, v = (torch.cat([each] * call.group, dim=-2) for each in (x.k, x.v))
    return accuracy.exact(call._replace(kv_heads=call.heads), x._replace(k=k, v=v))


def scale_ignored(call, x):
    return accuracy.exact(call._replace(scale=call.head_dim**-0.5), x)


def v_with_the_strides_of_k(call, x):
    """Without the NaN that it finds between V's rows, which would be too easy."""
    return accuracy.exact(call, x._replace(v=x.v.as_strided(x.v.shape, x.k.stride()).nan_to_num()))


def with_neighbours_scale(x):
    """Each block of 128 tokens is quantized under its own scale, and read under the next's."""
    blocks = x.double().split(128, dim=1)
    scales = [each.abs().amax((1, 3), keepdim=True).log2().ceil().exp2() for each in blocks]
    neighbours = [*scales[1:], scales[0]]
    return torch.cat([b / s * n for b, s, n in zip(blocks, scales, neighbours, strict=True)], 1)


def neighbours_k_scale(call, x):
    return accuracy.exact(call, x._replace(k=with_neighbours_scale(x.k)))


def neighbours_v_scale(call, x):
    return accuracy.exact(call, x._replace(v=with_neighbours_scale(x.v)))


def next_groups_k_scale(call, x):
    """Each 32 channels of a key are read under the MX scale of the next 32."""
    groups = x.k.double().unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).log2().floor().exp2()
    return accuracy.exact(call, x._replace(k=(groups / scales * scales.roll(1, -2)).flatten(-2)))


def output_a_tenth_too_large(call, x):
    return Result(1.1 * accuracy.exact(call, x).out, None)


@pytest.mark.parametrize("mean_key", ["keep", "remove"])
@pytest.mark.parametrize("options", ["kv_heads=4", "kv_heads=4,int8", "kv_heads=1,mxfp4,causal"])
@pytest.mark.parametrize(
    "fault",
    [
        heads_in_the_wrong_order,
        scale_ignored,
        v_with_the_strides_of_k,
        neighbours_k_scale,
        neighbours_v_scale,
        next_groups_k_scale,
        output_a_tenth_too_large,
    ],
)
def test_a_planted_fault_is_three_times_past_a_limit(monkeypatch, fault, options, mean_key):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    call = call_of("gfx950", options)
    assert max(shares_of_limits(path_of(fault), call)) >= 3
    assert "the error of its" in self_check.find_fault(path_of(fault), call, CPU)


def with_features(call, *extras, **fields):
    return call._replace(extras=frozenset(extras), **fields)


def without(**fields):
    """A kernel that loses these fields of the call, or these of its tensors."""
    lost = {name: fields.pop(name) for name in Operands._fields if name in fields}
    return lambda call, x: accuracy.exact(call._replace(**fields), x._replace(**lost))


def sinks_of_the_other_head(call, x):
    return accuracy.exact(call, x._replace(sinks=x.sinks.flip(0)))


def hidden_values_times_zero(call, x):
    """Right, but for the NaN that a weight of zero does not cancel."""
    return Result(accuracy.exact(call, x).out + 0 * x.v.double().sum(1, keepdim=True), None)


def skipped_blocks_dropped(call, x):
    kept = math.ceil(call.density * call.seqlen_k)
    return accuracy.exact(call, x._replace(k=x.k[:, :kept], v=x.v[:, :kept]))


def last_channels_dropped(call, x):
    """Of a head that runs on the kernel for a wider one."""
    return accuracy.exact(call, x._replace(k=x.k * (torch.arange(72) < 64)))


@pytest.mark.parametrize(
    ("options", "extras", "fields", "fault"),
    [
        ("causal", [], {"window": (1023, -1)}, without(window=(-1, -1))),
        ("causal", [], {"window": (1023, -1)}, without(window=(151, -1))),
        ("int8", [], {"window": (64, 64)}, without(window=(150, -1))),
        ("head_dim=256", [], {"softcap": 50.0}, without(softcap=0.0)),
        ("head_dim=64", [Feature.SINKS], {}, without(sinks=None)),
        ("head_dim=64", [Feature.SINKS], {}, sinks_of_the_other_head),
        ("int8", [Feature.SINKS], {}, without(sinks=None)),
        ("fp8", [Feature.KEY_MASK], {}, without(key_mask=None)),
        ("head_dim=64", [Feature.KEY_MASK], {}, hidden_values_times_zero),
        ("varlen", [Feature.SEQUSED_K], {}, without(seqused_k=None)),
        ("head_dim=72", [], {}, last_channels_dropped),
        ("head_dim=128", [], {"density": 0.5}, skipped_blocks_dropped),
    ],
)
def test_a_lost_option_is_three_times_past_a_limit(options, extras, fields, fault):
    call = with_features(call_of("gfx950", options), *extras, **fields)
    assert max(shares_of_limits(path_of(fault), call)) >= 3
    assert self_check.find_fault(path_of(accuracy.exact), call, CPU) is None


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    ("options", "extras", "fields"),
    [
        ("head_dim=64,kv_heads=3,causal,page_size=16", [Feature.SINKS], {"window": (127, -1)}),
        ("head_dim=256,dtype=float16,varlen", [Feature.SEQUSED_K], {"softcap": 50.0}),
        ("head_dim=72", [Feature.KEY_MASK], {"window": (64, 64)}),
        ("int8", [Feature.KEY_MASK, Feature.SINKS], {}),
        ("head_dim=128", [], {"density": 0.5}),
        ("fp8", [], {"density": 0.5}),
    ],
)
def test_our_other_variants_stay_under_half_of_each_limit(arch, options, extras, fields):
    call = with_features(call_of(arch, f"{options},lse"), *extras, **fields)
    assert max(shares_of_limits(paths.load("hip"), call)) <= 0.5


def test_an_8_bit_kernel_that_is_a_third_off_fails():
    def noisy(call, operands):
        out = accuracy.exact(call, operands).out
        return Result(out + out.roll(1, dims=-1) / 3, None)

    fault = self_check.find_fault(path_of(noisy), call_of("gfx950", "fp8"), CPU)
    assert "the error of its output is 0.33" in fault


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arch", "options", "mean_key"),
    [
        ("hip", "gfx942", "rounding=rtz,kv_heads=1,causal,page_size=16", "keep"),
        ("hip", "gfx942", "int8,kv_heads=4,causal,page_size=1", ""),
        ("hip", "gfx942", "fp8,fp8_cache,page_size=16", ""),
        ("hip", "gfx950", "fp8,kv_heads=4,causal", "keep"),
        ("hip", "gfx950", "fp8,head_dim=192,head_dim_v=128,varlen", "remove"),
        ("hip", "gfx950", "mxfp6,fp8_cache,page_size=16", ""),
        # MXFP4 has no bit to spare if smoothing misjudges a channel, so here is every sample.
        *(
            ("hip", "gfx950", f"mxfp4,causal,kv_heads={24 // group}{packing}", "")
            for group in (1, 2, 3, 4, 8)
            for packing in ("", ",varlen")
        ),
        ("triton", "gfx950", "fp8,kv_heads=2,causal", ""),
    ],
)
def test_our_kernels_stay_under_half_of_each_limit(monkeypatch, name, arch, options, mean_key):
    if name == "triton" and torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile Triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", mean_key)
    assert max(shares_of_limits(paths.load(name), call_of(arch, f"{options},lse"))) <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_aiters_binaries_stay_under_half_of_each_limit(arch):
    def run(call, operands):
        options = {"scale": call.scale, "causal": True, "rounding": "rtz"}
        launch = aiter_binaries.v3_launch(arch, *operands[:3], **options)
        launch.run()
        return Result(launch.out, launch.lse)

    assert max(shares_of_limits(path_of(run), call_of(arch, "kv_heads=4,causal,lse"))) <= 0.5
