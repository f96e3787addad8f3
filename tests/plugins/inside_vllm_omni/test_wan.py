"""vllm-omni has no platform for a CPU, so no server starts. Its real Wan and layers run here."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm_omni.platforms
from vllm.config import VllmConfig, set_current_vllm_config
from vllm_omni.diffusion import forward_context
from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata
from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl
from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import OmniDiffusionConfig
from vllm_omni.diffusion.distributed import parallel_state
from vllm_omni.diffusion.models.wan2_2.wan2_2_transformer import WanTransformer3DModel
from vllm_omni.plugins import load_omni_general_plugins
from vllm_on_cpu.device import rocm

from examples import small_wan
from tests.support.reference import normal_inputs, relative_error
from wavepair.api import recorder
from wavepair.core import recording
from wavepair.dispatch import choice


@pytest.fixture(scope="module", autouse=True)
def worker(tmp_path_factory):
    """Backends are chosen by ROCm's own rule, as on an MI300X with no AITER."""
    rocm()
    from vllm_omni.platforms.rocm.platform import RocmOmniPlatform

    platform = type(vllm_omni.platforms.current_omni_platform)
    choose = RocmOmniPlatform.get_diffusion_attn_backend_cls
    with (
        mock.patch.object(platform, "get_diffusion_attn_backend_cls", choose),
        mock.patch.object(platform, "get_device_count", lambda *_: 1),
        mock.patch.object(platform, "set_device", lambda *_: None),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 4)),
        mock.patch.object(SDPAImpl, "forward", SDPAImpl.forward_hip),
        set_current_vllm_config(VllmConfig()),
    ):
        load_omni_general_plugins()
        store = f"file://{tmp_path_factory.mktemp('store')}/file"
        parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
        parallel_state.initialize_model_parallel(backend="gloo")
        yield


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    with torch.no_grad():
        yield


def configured(backend):
    return OmniDiffusionConfig(diffusion_attention_config={"default": {"backend": backend}})


def denoise(backend, steps=1):
    config = configured(backend)
    with set_current_diffusion_config(config):
        model = WanTransformer3DModel(
            num_attention_heads=1, text_dim=small_wan.TEXT_DIM, ffn_dim=64, num_layers=2
        )
    torch.manual_seed(0)
    for name, x in model.named_parameters():  # vLLM leaves weights for the loader to fill
        x.copy_(
            torch.full_like(x, 1.5)
            if "norm_" in name
            else torch.randn_like(x) / x[0].numel() ** 0.5
        )
        x.mul_(0.1 if name.endswith("bias") else 1)
    for module in model.bfloat16().modules():
        module.cpu_linear = torch.nn.functional.linear  # which the loader would also choose
    inputs = {name: x.bfloat16() for name, x in small_wan.inputs(2, 16).items()}
    pipeline = forward_context.DenoiseProgressMixin()
    pipeline.scheduler = SimpleNamespace(timesteps=range(steps))
    with forward_context.set_forward_context(omni_diffusion_config=config):
        for step in range(steps):
            pipeline.record_denoise_step(step)
            out = model(**inputs).sample
    return out


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_a_small_wan_matches_the_stock_backend(monkeypatch, served_by, arch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    with served_by(hip=4):
        ours, stock = denoise("wavepair"), denoise("TORCH_SDPA")
    with mock.patch.object(SDPAImpl, "forward", lambda self, q, k, v, metadata: 0 * q):
        without_attention = denoise("TORCH_SDPA")
    assert relative_error(ours, stock) < 0.01 < 0.1 < relative_error(without_attention, stock)


def test_layers_and_steps_are_known(monkeypatch, precisions, tmp_path):
    monkeypatch.setattr(choice, "_why_slower", lambda reduced, exact: None)
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=0,cross,first_steps=1")
    monkeypatch.setenv("WAVEPAIR_RECORD", str(tmp_path))
    denoise("WAVEPAIR_INT8", steps=2)
    recorder.save()
    places = [sample.place for sample in recording.read(tmp_path).samples.values()]
    assert precisions() == "------8-" and len(places) == 8
    assert {(x.layer[-14:], x.cross) for x in places} == {
        (f"blocks.{n}.attn{x}", x == 2) for n in (0, 1) for x in (1, 2)
    }


@pytest.mark.parametrize(
    ("metadata", "path"),
    [
        (AttentionMetadata(attn_mask=torch.arange(20)[None] % 3 > 0), "hip"),
        (AttentionMetadata(attn_mask=torch.ones(1, 1, 20, 20).tril().bool()), "framework"),
        (AttentionMetadata(extra={"valid_kv_length": 7}), "framework"),
    ],
)
def test_what_is_not_plain_attention_stays_with_the_stock_backend(metadata, path, served_by):
    def run(backend):
        with set_current_diffusion_config(configured(backend)):
            return Attention(1, 128, False, 0.2)(*normal_inputs(20, 20), metadata)

    with served_by(**{path: 1}):
        assert relative_error(run("wavepair"), run("TORCH_SDPA")) < 5e-3
