"""Head dims and FP8 formats that only the Triton path has. The rest is in tests/conformance."""

import pytest
import torch

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error

QUANTIZED = 0.065  # of normal inputs: Q, K, V and P each add about 2.7%
FP8 = {"precision": "fp8"}


def test_the_rotation_can_be_turned_off(on_triton, device, monkeypatch):
    """The inputs are exact in FP8 until rotated, and the LSE feels little of P's rounding."""
    q, k, v = (x.mul(2).round().clamp(-7, 7).div(2) for x in normal_inputs(64, 200, device=device))
    exact = attention(q, k, v)[1]
    errors = {}
    monkeypatch.setenv("WAVEPAIR_FP8_P", "exact")
    for rotate in ("on", "off"):
        monkeypatch.setenv("WAVEPAIR_FP8_ROTATE", rotate)
        errors[rotate] = (on_triton(q, k, v, return_lse=True, **FP8)[1] - exact).abs().mean()
    assert errors["off"] < 0.7 * errors["on"]


def biased(device):
    q, k, v = normal_inputs(20, 300, device=device)
    k[..., 9] += 200
    return q, k, v


def test_the_mean_key_can_be_kept(on_triton, device, monkeypatch):
    q, k, v = biased(device)
    errors = {}
    for choice in ("remove", "keep"):
        monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", choice)
        errors[choice] = relative_error(on_triton(q, k, v, **FP8), attention(q, k, v)[0])
    assert errors["remove"] < QUANTIZED < errors["keep"]


def test_the_mean_key_is_that_of_the_few_keys_that_are_seen(on_triton, device):
    q, k, v = biased(device)
    key_mask = (torch.arange(300, device=device) % 37 == 5)[None]
    exact = attention(q, k, v, key_mask=key_mask)[0]
    k[~key_mask] = -500
    assert relative_error(on_triton(q, k, v, key_mask=key_mask, **FP8), exact) < QUANTIZED


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_what_depends_on_whole_logits_gets_the_mean_key_back(on_triton, device, option):
    q, k, v = normal_inputs(20, 300, device=device)
    q[..., 9], k[..., 9] = 1, k[..., 9] + 40
    options = {option: 4.0 if option == "softcap" else torch.full([1], 9.0, device=device)}
    exact = attention(q, k, v, **options)[0]
    assert relative_error(on_triton(q, k, v, **options, **FP8), exact) < QUANTIZED


@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype"),
    [
        (64, 64, torch.float16),
        (96, 32, torch.bfloat16),
        (192, 128, torch.bfloat16),
        (256, 256, torch.bfloat16),
    ],
)
def test_head_dims(on_triton, device, dim, dim_v, dtype):
    q, k, v = normal_inputs(70, 200, dim=dim, dtype=dtype, device=device)
    v = v[..., :dim_v]
    exact = attention(q, k, v)[0]
    assert relative_error(on_triton(q, k, v), exact) < (3e-3 if dtype == torch.bfloat16 else 4e-4)
    assert relative_error(on_triton(q, k, v, **FP8), exact) < QUANTIZED
    if dim == 96:
        assert relative_error(on_triton(q, k, v, precision="int8"), exact) < 0.045


@pytest.mark.parametrize(
    ("arch", "dtype", "value"),
    [("gfx942", torch.float8_e4m3fnuz, 0.5), ("gfx950", torch.float8_e4m3fn, 1.0)],
)
def test_each_chip_reads_its_own_format_and_refuses_the_other(
    interpreted, monkeypatch, arch, dtype, value
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    bits = torch.full((1, 20, 1, 128), 0x38, dtype=torch.uint8)
    descales = {f"{name}_descale": torch.tensor(1.0) for name in "qkv"}
    assert (interpreted(*[bits.view(dtype)] * 3, **descales) == value).all()

    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {dtype}
    with pytest.raises(wavepair.UnsupportedCallError, match=f"FP8 on {arch} is {dtype}"):
        interpreted(*[bits.view(other)] * 3, **descales)

    inputs = normal_inputs(150, 200, heads=5)  # more tiles than dies, and no multiple
    assert relative_error(interpreted(*inputs, **FP8), attention(*inputs)[0]) < QUANTIZED
