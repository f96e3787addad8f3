"""Times one denoising step of Wan2.1 1.3B in diffusers: 480p, 81 frames, random weights."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

import wavepair
from wavepair.api.sdpa import Intercept
from wavepair.cli import ours, workloads
from wavepair.cli.advice import Choice
from wavepair.cli.machine import Machine
from wavepair.core.precision import PRECISIONS
from wavepair.dispatch import accuracy, dispatcher
from wavepair.paths import aiter

MODEL = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
LATENTS = 1, 16, 21, 60, 104  # 32,760 tokens
STOCK = "diffusers' default"
_ROUNDS = 3


@torch.no_grad()
def measure(here: Machine) -> list[dict[str, Any]]:
    """The stock backends first. `distance` is of the step's output from that under `STOCK`."""
    model = transformer(here.device)
    latents, text = (
        torch.randn(x, device=here.device).bfloat16() for x in (LATENTS, (1, 512, 4096))
    )
    step = partial(model, latents, torch.tensor([512.0], device=here.device), text)
    contexts: dict[str, Any] = {STOCK: nullcontext}
    if here.chip.is_amd_gpu and aiter.why_absent() is None:
        contexts["aiter v3 in sglang diffusion"] = partial(Intercept, _as_sglang_calls_aiter)
    contexts |= {str(each): partial(late_step, model, each) for each in _choices(here)}

    seconds: dict[str, list[float]] = {name: [] for name in contexts}
    outputs, calls = {}, {}
    for _ in range(_ROUNDS + 1):  # in turns. The first compiles, and heats the GPU
        for name, context in contexts.items():
            before = Counter(wavepair.stats())
            with context():
                here.synchronize()
                start = perf_counter()
                outputs[name] = step().sample
                here.synchronize()
                seconds[name].append(perf_counter() - start)
            calls[name] = dict(Counter(wavepair.stats()) - before)
    return [
        {
            "name": name,
            "microseconds": statistics.median(seconds[name][1:]) * 1e6,
            "distance": accuracy.relative_error(outputs[name], outputs[STOCK].double()),
            "calls": calls[name],
        }
        for name in contexts
    ]


def transformer(device: torch.device) -> Any:
    """In the types that `from_pretrained(torch_dtype=torch.bfloat16)` gives."""
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with device:
        model: Any = WanTransformer3DModel(**MODEL)
    for name, parameter in model.named_parameters():
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model.eval()


@contextmanager
def late_step(model: Any, choice: Choice) -> Iterator[None]:
    """By then only the first layer and cross-attention are dense, and the guard has had its look.

    Left on, it would judge every layer again after each `enable`, inside the timed step.
    """
    from wavepair.plugins.diffusers import enable

    with (
        ours.setting("WAVEPAIR_KEEP_DENSE", "layer=0,cross"),
        ours.setting("WAVEPAIR_GUARD", "off"),
    ):
        enable(model, choice.precision, density=choice.density)
        yield
    model.reset_attention_backend()


def _choices(here: Machine) -> list[Choice]:
    """Those that routing would honour."""
    call = workloads.parse("wan-1.3b", here.chip).call
    wanted = [*map(Choice, PRECISIONS), Choice("native", 0.25), Choice("int8", 0.25)]
    found = (dispatcher.explain(each.of(call), None) for each in wanted)
    return [x for x, y in zip(wanted, found, strict=True) if x == (y.precision, y.density)]


def _as_sglang_calls_aiter(query: Tensor, key: Tensor, value: Tensor, **unused: Any) -> Tensor:
    """Wan passes no mask, and the usual scale."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    with ours.setting("WAVEPAIR_PATH", "aiter"):
        return wavepair.flash_attn_func(q, k, v, rounding="rtz").transpose(1, 2)
