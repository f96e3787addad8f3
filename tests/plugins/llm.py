"""One short conversation with an LLM server, and the distance between two servers' answers."""

import math
import os
from functools import cache
from typing import NamedTuple

from examples import activations
from tests.plugins import frameworks
from tests.plugins.session import PORT
from tests.support import models

ADDRESS = "--host", "127.0.0.1", "--port", PORT
CHUNK_TOKENS = 192
TOP = 20
WHOLE_MODEL = os.environ.get("WHOLE_MODEL") == "1"  # 22 times the attention to simulate
LAYERS = 30 if WHOLE_MODEL else 2


class Served(NamedTuple):
    run: frameworks.Run
    # For each prompt, {token: log-probability} of the likeliest tokens at each scored position.
    logprobs: list[list[dict[int, float]]]
    cached_tokens: list[int]


@cache
def rounds(folder):
    """Prompts sent together, as (token ids, whether to score every position)."""
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(activations.PASSAGE.read_text()).input_ids
    return [
        [(ids[:300], True)],  # longer than a chunk
        [(ids[:337], False), (ids[400:409], False), (ids[500:565], False), (ids[700:957], False)],
    ]


def vllm(backend, ranks=1, aiter=False, **settings):
    folder = models.wide_smollm2(WHOLE_MODEL)

    def body(ids, scored):
        options = {"max_tokens": 4, "temperature": 0, "return_tokens_as_token_ids": True}
        return {
            "prompt": ids,
            "logprobs": TOP,
            "prompt_logprobs": TOP if scored else None,
        } | options

    run = frameworks.run(
        "vllm",
        *["vllm", "serve", folder, "--attention-backend", backend, *ADDRESS],
        *f"--max-num-batched-tokens {CHUNK_TOKENS} --max-num-seqs 8 --max-model-len 512".split(),
        *["--block-size", 16, "--kv-cache-memory-bytes", 1 << 27, "--enforce-eager"],
        *["--shutdown-timeout", 30],
        *["--enable-prompt-tokens-details", "--tensor-parallel-size", ranks],
        settings=settings,
        aiter=aiter,
        route="/v1/completions",
        rounds=[[body(*prompt) for prompt in prompts] for prompts in rounds(folder)],
    )
    logprobs, cached = [], []
    for reply in (reply for replies in run.replies for reply in replies):
        [choice] = reply["choices"]
        prompt = (choice.get("prompt_logprobs") or [])[1:]
        first = choice["logprobs"]["top_logprobs"][0]
        logprobs.append(
            [{int(token): entry["logprob"] for token, entry in top.items()} for top in prompt]
            + [{int(token.removeprefix("token_id:")): value for token, value in first.items()}]
        )
        cached.append((reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0))
    return Served(run, logprobs, cached)


def sglang(backend, ranks=1, aiter=False, **settings):
    folder = models.wide_smollm2(WHOLE_MODEL)

    def body(ids, scored):
        options = {"sampling_params": {"max_new_tokens": 4, "temperature": 0}}
        options |= {"return_logprob": True, "top_logprobs_num": TOP}
        return {"input_ids": ids, "logprob_start_len": 0 if scored else -1} | options

    run = frameworks.run(
        "sglang",
        *["sglang", "serve", "--model-path", folder, "--attention-backend", backend, *ADDRESS],
        *["--device", "cpu", "--chunked-prefill-size", CHUNK_TOKENS],
        *["--max-total-tokens", 4096, "--skip-server-warmup", "--tp-size", ranks],
        settings=settings | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(ranks)))},
        aiter=aiter,
        route="/generate",
        rounds=[[body(*prompt) for prompt in prompts] for prompts in rounds(folder)],
    )
    logprobs, cached = [], []
    for reply in (reply["meta_info"] for replies in run.replies for reply in replies):
        positions = [*(reply.get("input_top_logprobs") or []), reply["output_top_logprobs"][0]]
        logprobs.append([{token: value for value, token, _ in top} for top in positions if top])
        cached.append(reply["cached_tokens"])
    return Served(run, logprobs, cached)


def divergences(stock, ours):
    """Each prompt's mean KL(stock || ours), in nats.

    Tokens that are not among the likeliest of both count as one.
    """
    return [
        sum(_divergence(*pair) for pair in zip(a, b, strict=True)) / len(a)
        for a, b in zip(stock.logprobs, ours.logprobs, strict=True)
    ]


def _divergence(a, b):
    tokens = a.keys() & b.keys()
    if len(tokens) < TOP // 4:
        return math.inf
    p, q = ([math.exp(top[token]) for token in tokens] for top in (a, b))
    p, q = ([*x, max(1 - sum(x), 1e-9)] for x in (p, q))
    return sum(x * math.log(x / y) for x, y in zip(p, q, strict=True))
