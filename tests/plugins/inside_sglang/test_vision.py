"""SGLang's two real vision backends for ROCm, with our kernels swapped in."""

import pytest
import torch
from aiter.ops import mha
from sglang.srt.layers.attention import vision
from sglang.srt.runtime_context import get_context

from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import normal_inputs, relative_error
from wavepair.plugins.sglang_llm import vision as plugin

BF16_ROUNDING = 4e-3
SCALE = 0.2


@pytest.fixture(autouse=True)
def on_rocm(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setattr(vision, "_is_hip", True)
    plugin.take_over()
    with get_context().override_server_args():
        yield


def attend(backend, tensors, lengths):
    batch, tokens = tensors[0].shape[:2]
    q, k, v = (x.flatten(0, 1) for x in tensors)
    bounds = {"cu_seqlens": lengths and starts(lengths), "bsz": batch, "seq_len": tokens}
    out = vision.QKV_BACKEND_IMPL[backend]().forward(q, k, v, softmax_scale=SCALE, **bounds)
    return out.view_as(tensors[0])


@pytest.mark.parametrize("backend", ["aiter_attn", "triton_attn"])
@pytest.mark.parametrize(
    ("dim", "batch", "lengths"), [(80, 1, [64, 6, 30]), (72, 2, None)], ids=["Qwen2.5-VL", "SigLIP"]
)
def test_an_encoder_runs_on_our_kernel(served_by, backend, dim, batch, lengths):
    tensors = normal_inputs(100, 100, batch, 2, dim=dim)
    with served_by(hip=1):
        out = attend(backend, tensors, lengths)
    images = zip(*(x.split(lengths or 100, 1) for x in tensors), strict=True)
    exact = torch.cat([reference.attention(*image, SCALE)[0] for image in images], 1)
    assert relative_error(out, exact) < BF16_ROUNDING


@pytest.mark.skipif(not hasattr(vision, "_padded_batch_layout"), reason="new in SGLang 1.0")
def test_a_padded_batch_of_images_keeps_its_zeros(served_by):
    tensors, seen = (
        normal_inputs(40, 40, 2, 2, dim=72),
        torch.arange(40) < torch.tensor([[9], [40]]),
    )
    with served_by(hip=1):
        out = attend("triton_attn", tensors, [9, 40])
    exact = reference.attention(*tensors, SCALE, key_mask=seen)[0] * seen[..., None, None]
    assert relative_error(out, exact) < BF16_ROUNDING


def test_the_off_switch_is_the_stock_call(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    mha.calls.clear()
    with served_by(framework=1):
        attend("aiter_attn", normal_inputs(9, 9, dim=80), None)
    assert mha.calls[0][1]["softmax_scale"] == SCALE


def test_a_call_names_its_layer(sites):
    one_rank = {"use_data_parallel": True, "prefix": "visual.blocks.1.attn"}
    layer = vision.VisionAttention(256, 2, 256, True, qkv_backend="aiter_attn", **one_rank)
    layer.proj.forward = lambda x: (x, None)  # it needs a process group
    with torch.no_grad():
        layer.bfloat16()(torch.zeros(1, 9, 256, dtype=torch.bfloat16))
    assert [site.layer for site in sites] == [one_rank["prefix"]]
