"""vLLM's real multimodal encoder layer, on the backends that ROCm chooses for it."""

from types import SimpleNamespace

import pytest
import torch
from aiter.ops import mha
from vllm.model_executor.layers.attention import mm_encoder_attention
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops import vit_attn_wrappers as vit

from tests.plugins.batches import starts
from tests.plugins.inside_vllm import engine
from tests.support.reference import normal_inputs, relative_error
from wavepair.plugins.vllm import encoders

BF16_ROUNDING = 4e-3


def encoder(monkeypatch, backend, dim):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    chosen = AttentionBackendEnum[backend]
    monkeypatch.setattr(mm_encoder_attention, "get_vit_attn_backend", lambda **_: chosen)
    monkeypatch.setattr(mm_encoder_attention, "get_multimodal_config", lambda: None)
    monkeypatch.setattr(mm_encoder_attention, "get_flash_attn_version", lambda **_: None)
    wrappers = torch.ops.vllm  # registered for the GPU alone
    monkeypatch.setattr(wrappers, "flash_attn_maxseqlen_wrapper", vit.flash_attn_maxseqlen_wrapper)
    config = engine.configuration(backend="wavepair_fp8")
    config.model_config.multimodal_config = SimpleNamespace(mm_encoder_attn_backend=None)
    with engine.loading(config):
        layer = mm_encoder_attention.MMEncoderAttention(2, dim, 0.2, prefix="visual.blocks.1.attn")
    engine.layer(config)  # the language model comes second
    return layer


@pytest.mark.parametrize("backend", ["ROCM_AITER_FA", "TORCH_SDPA"])
@pytest.mark.parametrize(
    ("dim", "batch", "lengths"),
    [(80, 1, [64, 6, 30]), (72, 2, None)],
    ids=["Qwen2.5-VL", "SigLIP"],
)
def test_an_encoder_runs_in_16_bits_on_our_kernel(
    monkeypatch, served_by, precisions, sites, backend, dim, batch, lengths
):
    layer, tensors = encoder(monkeypatch, backend, dim), normal_inputs(100, 100, batch, 2, dim=dim)
    if lengths:
        arguments = (
            *tensors,
            starts(lengths),
            torch.tensor(max(lengths) * (backend != "TORCH_SDPA")),
        )
    else:
        arguments = [x.flatten(2) for x in tensors]
    with served_by(hip=1):
        ours = layer.forward_cuda(*arguments)
    assert precisions() == "-" and sites[0].layer == "visual.blocks.1.attn"
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    mha.calls.clear()
    with served_by(framework=1):
        stock = layer.forward_cuda(*arguments)
    assert len(mha.calls) == (backend == "ROCM_AITER_FA")
    assert ours.shape == stock.shape and relative_error(ours, stock) < BF16_ROUNDING


def test_a_backend_named_for_the_encoder_stays_stock(monkeypatch):
    extended = []
    monkeypatch.setattr(encoders, "_extend_class", lambda: extended.append(True))
    for backend in (AttentionBackendEnum.TORCH_SDPA, None):
        encoders.take_over(SimpleNamespace(mm_encoder_attn_backend=backend))
        assert len(extended) == (backend is None)
