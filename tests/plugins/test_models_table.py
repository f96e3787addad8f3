"""docs/models.md says what the real routing does. WRITE_DOCS=1 writes its tables anew."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from tests.support.amd import aiter_stand_in
from wavepair.api.offer import Baseline
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.dispatch import dispatcher
from wavepair.paths.hip import runtime
from wavepair.plugins import integration

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
COLUMNS = [
    *((Chip("gfx942", 304), "MI300X", name) for name in ("native", "int8", "fp8")),
    *((Chip("gfx950", 256), "MI355X", name) for name in ("native", "int8", "fp8", "mxfp6")),
]
PROMPT_TOKENS = 8192
DENSITY = 0.25


class Model(NamedTuple):
    name: str
    note: str
    calls: list  # of (request, baseline), one for each kind of layer
    is_video: bool = False


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty((), dtype=dtype).expand(shape)


def packed(heads, kv_heads, dim, dim_v, tokens, paged, dtype=torch.bfloat16, **options):
    starts, pages = tensor(2, dtype=torch.int32), [1] * paged
    options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    options |= {"max_seqlen_q": tokens, "max_seqlen_k": tokens}
    if paged:
        options["block_table"] = tensor(1, tokens, dtype=torch.int32)
    k, v = (tensor(tokens, *pages, kv_heads, each, dtype=dtype) for each in (dim, dim_v))
    return Request(tensor(tokens, heads, dim, dtype=dtype), k, v, **options)


def llm(name, heads, kv_heads, dim, window=0, everywhere=False, sinks=False, **options):
    """With a `window`, some layers have one, or all if `everywhere`."""
    notes = [f"{heads}/{kv_heads} x {dim}", window and f"window {window:,}", sinks and "sinks"]
    notes += ["softcap" in options and "soft cap", "dtype" in options and "fp16"]
    options |= {"causal": True, "sinks": tensor(heads, dtype=torch.float32) if sinks else None}
    calls = [
        packed(heads, kv_heads, dim, dim, PROMPT_TOKENS, True, window_size=(keys - 1, 0), **options)
        for keys in dict.fromkeys([window if everywhere else 0, window])
    ]
    return Model(name, ", ".join(filter(None, notes)), [(x, integration.OWN_KERNEL) for x in calls])


def latent(name, heads):
    call = packed(heads, heads, 192, 128, PROMPT_TOKENS, False, causal=True)
    return Model(name, f"{heads} x 192/128", [(call, integration.AITER_DEFAULT)])


def tower(name, dim, tokens):
    call = packed(16, 16, dim, dim, tokens, False)
    return Model(name, f"16 x {dim}, {tokens:,} patches", [(call, integration.AITER_DEFAULT)])


def diffusion(name, heads, dim, tokens, video=False, masked=False, dtype=torch.bfloat16, dim_qk=0):
    q, v = (tensor(1, tokens, heads, each, dtype=dtype) for each in (dim_qk or dim, dim))
    mask = tensor(1, tokens, dtype=torch.bool) if masked else None
    notes = [f"{heads} x {dim}, {tokens:,} tokens", masked and "padding", dim_qk and "bias"]
    notes.append(dtype == torch.float16 and "fp16")
    baseline = integration.OWN_KERNEL if masked or dim_qk else Baseline("rtz")
    calls = [(Request(q, q, v, key_mask=mask), baseline)]
    return Model(name, ", ".join(filter(None, notes)), calls, video)


DIFFUSION = [
    diffusion("Wan2.1 1.3B, 480p", 12, 128, 32760, video=True),
    diffusion("Wan2.1 and 2.2 14B, 720p", 40, 128, 75600, video=True),
    diffusion("HunyuanVideo", 24, 128, 119056, video=True, masked=True),
    diffusion("HunyuanVideo 1.5", 16, 128, 113585, video=True, masked=True),
    diffusion("Mochi 1", 24, 128, 44776, video=True),
    diffusion("CogVideoX 2B", 30, 64, 17776, video=True, dtype=torch.float16),
    diffusion("CogVideoX 5B", 48, 64, 17776, video=True),
    diffusion("LTX-Video 2B", 32, 64, 13376, video=True),
    diffusion("LTX-Video 13B", 32, 128, 13376, video=True),
    diffusion("FLUX.1", 24, 128, 4608),
    diffusion("Chroma", 24, 128, 4608, dim_qk=192),
    diffusion("Qwen-Image", 24, 128, 7401, masked=True),
    diffusion("Stable Diffusion 3.5 Large", 38, 64, 4429),
]
LANGUAGE = [
    llm("Llama 2 7B", 32, 32, 128, dtype=torch.float16),
    llm("Llama 3.1 8B", 32, 8, 128),
    llm("Llama 3.3 70B, Qwen3 32B", 64, 8, 128),
    llm("Llama 3.2 1B", 32, 8, 64),
    llm("Qwen3-Next", 16, 2, 256),
    llm("Mistral 7B", 32, 8, 128, window=4096, everywhere=True),
    llm("Phi-3 mini", 32, 32, 96, window=2047, everywhere=True),
    llm("gpt-oss", 64, 8, 64, window=128, sinks=True),
    llm("Gemma 2 9B", 16, 8, 256, window=4096, softcap=50.0),
    llm("Gemma 3 12B", 16, 8, 256, window=1024),
    llm("Gemma 3 27B", 32, 16, 128, window=1024),
    latent("DeepSeek V3 and R1, data-parallel attention", 128),
    latent("DeepSeek V3 and R1, one of 8 ranks", 16),
    latent("Kimi K2, one of 8 ranks", 8),
]
VISION = [tower("Qwen2.5-VL", 80, 5476), tower("SigLIP, in Gemma 3", 72, 4096)]


def what_runs(request, baseline, chip, precision):
    call = request.describe()._replace(chip=chip).with_precision(precision)
    found = dispatcher.explain(call, None, baseline)
    return "stock" if found.path != "hip" else found.precision.replace("native", "16")


def sparse_chips(model):
    """The sparse part of a joint model's call has no mask."""
    [(request, baseline)] = model.calls
    call = request.describe()._replace(density=DENSITY, extras=frozenset())
    routes = {
        name: dispatcher.explain(call._replace(chip=chip), None, baseline)
        for chip, name, _ in COLUMNS
    }
    chips = [name for name, found in routes.items() if found.path == "hip" and found.density < 1]
    return "both" if len(chips) == 2 else "".join(chips) or "neither"


def table(models, columns):
    has_video = any(model.is_video for model in models)
    names = [f"{chip} {name.replace('native', '16 bits')}" for _, chip, name in columns]
    rows = [["Model", "Heads", *names, *["Sparse"] * has_video]]
    rows.append(["---"] * len(rows[0]))
    for model in models:
        cells = [
            " / ".join(dict.fromkeys(what_runs(*each, chip, name) for each in model.calls))
            for chip, _, name in columns
        ]
        sparse = [sparse_chips(model) if model.is_video else ""] * has_video
        rows.append([model.name, model.note, *cells, *sparse])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_tables_are_what_routing_does():
    in_16_bits = [column for column in COLUMNS if column[-1] == "native"]
    with mock.patch.object(runtime, "why_not", lambda: None), aiter_stand_in():
        tables = [table(DIFFUSION, COLUMNS), table(LANGUAGE, COLUMNS), table(VISION, in_16_bits)]
    pattern = re.compile(r"^\| Model .*\n(?:\|.*\n)*", re.M)
    if os.environ.get("WRITE_DOCS") == "1":
        fresh = iter(tables)
        PAGE.write_text(pattern.sub(lambda old: next(fresh), PAGE.read_text()))
    assert pattern.findall(PAGE.read_text()) == tables
