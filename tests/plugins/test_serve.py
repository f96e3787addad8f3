"""`vllm serve` and `sglang serve`, from the official wheels, on SmolLM2 and others.

SmolLM2 has its true head dim of 64 in 16 bits, and is widened to 128 elsewhere.
WHOLE_MODEL=1 serves all 30 layers. With -s, the tests print their divergences.
"""

import os
import re
from statistics import mean

import pytest

from tests.plugins import llm
from tests.support import models
from tests.support.recordings import check_replay

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve")]

STOCK = {llm.vllm: "auto", llm.sglang: "torch_native"}
BF16_NATS = 5e-3
FP8_NATS = 5e-2


@pytest.fixture(scope="module", params=STOCK, ids=lambda serve: serve.__name__)
def serve(request):
    return request.param


@pytest.fixture(scope="module")
def stock(serve):
    return serve(STOCK[serve], folder=models.smollm2(llm.WHOLE_MODEL), WAVEPAIR_SIMULATE="gfx942")


def check(stock, ours, ranks, limit):
    assert sorted(ours.run.calls) == list(range(ranks))
    for calls in ours.run.calls.values():
        # The prompts' uncached tokens fill at least four chunks.
        assert sum(calls.values()) >= 4 * llm.LAYERS and calls["hip"] % llm.LAYERS == 0
        assert calls["hip"] >= 2 * llm.LAYERS and set(calls) <= {"hip", "framework"}
    for reason in re.findall("leaving a call to the framework: (.*)", ours.run.log):
        assert reason.startswith("too few queries to pay for gathering")
    assert ours.cached_tokens[1] >= 288
    divergences = llm.divergences(stock, ours)
    print("KL from the stock backend, by prompt:", *(f"{nats:.1e}" for nats in divergences))
    assert max(divergences) < limit


def test_installing_changes_nothing(stock):
    assert "wavepair: " not in stock.run.log


def test_another_context_would_be_noticed(stock):
    assert llm.divergence_from_the_next_position(stock) > 10 * FP8_NATS


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_prefill_runs_on_our_16_bit_kernel_and_decode_on_the_default_backend(serve, stock, arch):
    folder = models.smollm2(llm.WHOLE_MODEL)
    settings = {"WAVEPAIR_SIMULATE": arch, "WAVEPAIR_SELF_CHECK": "on"}
    ours = serve("wavepair", aiter=True, folder=folder, **settings)
    assert re.search(f"rank 0 is wavepair .* {arch}, extending (aiter|ROCM_ATTN)", ours.run.log)
    check(stock, ours, 1, BF16_NATS)


@pytest.mark.parametrize("model", models.SMALL_LLMS)
def test_windows_sinks_and_latent_attention_run_on_both_chips(serve, model):
    """One launch holds the conversation switched off, and then strictly on each chip."""
    repeats = [{"WAVEPAIR_PATH": "aiter"}]
    repeats += [
        {"WAVEPAIR_PATH": "hip", "WAVEPAIR_SIMULATE": arch} for arch in ("gfx942", "gfx950")
    ]
    settings = {"WAVEPAIR_SIMULATE": "gfx942"}
    if model == "Gemma 3":  # SGLang's default refuses to decode it
        settings["SGLANG_USE_AITER_UNIFIED_ATTN"] = "1"
    folder = models.small_llm(model)
    served = serve("wavepair", aiter=True, folder=folder, repeats=repeats, **settings)
    stock, *chips = served.split(len(repeats))
    assert served.run.calls[0].keys() == {"hip", "framework"}
    assert served.run.calls[0]["hip"] >= len(chips) * 4 * 2  # four chunks of two layers
    assert llm.divergence_from_the_next_position(stock) > 10 * FP8_NATS
    for ours in chips:
        assert ours.cached_tokens[1] >= 288
        divergences = llm.divergences(stock, ours)
        print("KL from the stock kernels, by prompt:", *(f"{nats:.1e}" for nats in divergences))
        assert BF16_NATS / 100 < max(divergences) < BF16_NATS  # even rounding must show


def test_fp8_prefill_runs_on_the_gfx950_kernel_in_each_rank_without_aiter(serve, stock):
    ranks = 1 if llm.WHOLE_MODEL else 2  # the whole model's 3 KV heads do not divide
    # Calls this small would otherwise run in 16 bits.
    ours = serve("wavepair_fp8", ranks, WAVEPAIR_SIMULATE="gfx950", WAVEPAIR_PATH="hip")
    assert re.search("rank 0 is wavepair_fp8 .* extending (torch_native|ROCM_ATTN)", ours.run.log)
    check(stock, ours, ranks, FP8_NATS)


def test_prefill_runs_in_int8_on_both_chips(serve, stock, tmp_path):
    """Forced, so every call that is counted ran in that precision. One round is recorded too."""
    records = serve is llm.sglang
    repeats = [
        {"WAVEPAIR_SIMULATE": "gfx950"},
        {"WAVEPAIR_SIMULATE": "gfx942", "WAVEPAIR_RECORD": str(tmp_path) if records else "off"},
    ]
    served = serve("wavepair_int8", aiter=True, repeats=repeats, WAVEPAIR_PATH="hip", **repeats[0])
    if records:
        check_replay(tmp_path)
    assert re.search("rank 0 is wavepair_int8 .* gfx950", served.run.log)
    assert serve is llm.vllm or "MiB for our workspace" in served.run.log
    assert served.run.calls[0]["hip"] >= len(repeats) * 4 * llm.LAYERS
    for ours in served.split(len(repeats)):
        check(stock, ours, 1, FP8_NATS)


def test_prefill_reads_an_mi300xs_fp8_cache(serve, stock):
    settings = {"WAVEPAIR_SIMULATE": "gfx942", "WAVEPAIR_PATH": "hip"}
    check(stock, serve("wavepair", aiter=True, cache="fp8_e4m3", **settings), 1, FP8_NATS)


def test_speculation_generates_what_the_stock_backend_does_without_it(serve, stock):
    if serve is llm.vllm and os.environ.get("SPECULATE_IN_VLLM") != "1":
        pytest.skip("two minutes, half of them in Triton's interpreter; set SPECULATE_IN_VLLM=1")
    ours = serve("wavepair", aiter=True, speculate=True, WAVEPAIR_SIMULATE="gfx942")
    divergences = llm.divergences_while_agreed(stock, ours)
    print(f"calls: {ours.run.calls}; {ours.accepted_drafts} drafts accepted;", end=" ")
    print(f"mean KL {mean(divergences):.1e} over {len(divergences)} tokens")
    assert ours.run.calls[0]["hip"] >= llm.LAYERS
    assert ours.accepted_drafts >= len(ours.generated)
    assert len(divergences) >= len(ours.generated) * llm.NEW_TOKENS // 2
    assert mean(divergences) < BF16_NATS
