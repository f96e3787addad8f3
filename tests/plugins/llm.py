"""One short conversation with an LLM server, and the distance between two servers' answers."""

import json
import math
import os
import re
from functools import cache
from typing import NamedTuple

from examples import activations
from tests.plugins import frameworks
from tests.plugins.session import PORT
from tests.support import models

ADDRESS = "--host", "127.0.0.1", "--port", PORT
CHUNK_TOKENS = 192
NEW_TOKENS = 10
DRAFT_TOKENS = 3
TOP = 20
WHOLE_MODEL = os.environ.get("WHOLE_MODEL") == "1"  # 22 times the attention to simulate
LAYERS = 30 if WHOLE_MODEL else 2


class Served(NamedTuple):
    run: frameworks.Run
    # For each prompt, {token: log-probability} of the likeliest tokens at each scored position.
    logprobs: list[list[dict[int, float]]]
    cached_tokens: list[int]
    # For each prompt, every token generated, with the likeliest tokens at its position.
    generated: list[list[tuple[int, dict[int, float]]]]
    accepted_drafts: int

    def split(self, count):
        """A launch that held the conversation `count` times, as so many launches."""
        size = len(self.logprobs) // count
        parts = [slice(first, first + size) for first in range(0, count * size, size)]
        return [Served(self.run, *(x[part] for x in self[1:4]), 0) for part in parts]


@cache
def rounds(folder, speculate):
    """Prompts sent together, as (token ids, whether to score every position)."""
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(folder)(activations.PASSAGE.read_text()).input_ids
    scored = [(ids[:300], True)]  # longer than a chunk
    together = [(ids[a:b], False) for a, b in ((0, 337), (400, 409), (500, 565), (700, 957))]
    return [together] if speculate else [scored, together]


def conversation(body, folder, speculate, repeats):
    """Once under each of `repeats`, which are settings. No repeat finds another's prefixes."""
    return [
        (settings, [body(*prompt, f"repeat {index}") for prompt in prompts])
        for index, settings in enumerate(repeats)
        for prompts in rounds(folder, speculate)
    ]


def vllm(
    backend, ranks=1, aiter=False, speculate=False, cache="auto", folder=None, repeats=({},),
    **settings,
):  # fmt: skip
    """Speculates by n-grams."""
    folder = folder or models.smollm2(WHOLE_MODEL, wide=True)
    settings |= frameworks.workers(ranks)
    ngrams = {"method": "ngram", "num_speculative_tokens": DRAFT_TOKENS}
    ngrams |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    drafting = ["--speculative-config", json.dumps(ngrams)]

    def body(ids, scored, salt):
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "return_tokens_as_token_ids": True}
        return {
            "prompt": ids,
            "cache_salt": salt,
            "logprobs": TOP,
            "prompt_logprobs": TOP if scored else None,
        } | options

    run = frameworks.run(
        "vllm",
        *["vllm", "serve", folder, "--attention-backend", backend, *ADDRESS],
        *f"--max-num-batched-tokens {CHUNK_TOKENS} --max-num-seqs 8 --max-model-len 512".split(),
        *["--block-size", 16, "--kv-cache-memory-bytes", 1 << 27, "--enforce-eager"],
        *["--shutdown-timeout", 30, "--kv-cache-dtype", cache],
        *["--enable-prompt-tokens-details", "--tensor-parallel-size", ranks],
        *(drafting if speculate else []),
        settings=settings | ({"USE_GPU_MODEL_RUNNER": "1"} if speculate else {}),
        aiter=aiter,
        route="/v1/completions",
        report="/metrics",
        rounds=conversation(body, folder, speculate, repeats),
    )

    def number(token):
        return int(token.removeprefix("token_id:"))

    logprobs, cached, generated = [], [], []
    for reply in (reply for replies in run.replies for reply in replies):
        [choice] = reply["choices"]
        prompt = (choice.get("prompt_logprobs") or [])[1:]
        tops = [
            {number(token): value for token, value in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]
        generated.append(list(zip(map(number, choice["logprobs"]["tokens"]), tops, strict=True)))
        logprobs.append(
            [{int(token): entry["logprob"] for token, entry in top.items()} for top in prompt]
            + tops[:1]
        )
        cached.append((reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0))
    accepted = re.findall(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\d+)", run.log, re.M)
    return Served(run, logprobs, cached, generated, sum(map(int, accepted)))


def sglang(
    backend, ranks=1, aiter=False, speculate=False, cache="auto", folder=None, repeats=({},),
    **settings,
):  # fmt: skip
    """Speculates with the model as its own draft."""
    folder = folder or models.smollm2(WHOLE_MODEL, wide=True)
    settings |= frameworks.workers(ranks) | {"SGLANG_DISABLED_MODEL_ARCHS": other_sglang_models()}
    drafting = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", folder]
    drafting += ["--speculative-num-steps", DRAFT_TOKENS, "--speculative-eagle-topk", 1]
    drafting += ["--speculative-num-draft-tokens", DRAFT_TOKENS + 1]

    def body(ids, scored, salt):
        options = {"sampling_params": {"max_new_tokens": NEW_TOKENS, "temperature": 0}}
        options |= {"return_logprob": True, "top_logprobs_num": TOP, "extra_key": salt}
        return {"input_ids": ids, "logprob_start_len": 0 if scored else -1} | options

    run = frameworks.run(
        "sglang",
        *["sglang", "serve", "--model-path", folder, "--attention-backend", backend, *ADDRESS],
        *["--device", "cpu", "--chunked-prefill-size", CHUNK_TOKENS, "--kv-cache-dtype", cache],
        *["--max-total-tokens", 4096, "--skip-server-warmup", "--tp-size", ranks],
        *(drafting if speculate else []),
        settings=settings | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(ranks)))},
        aiter=aiter,
        route="/generate",
        rounds=conversation(body, folder, speculate, repeats),
    )
    logprobs, cached, generated, accepted = [], [], [], 0
    for reply in (reply["meta_info"] for replies in run.replies for reply in replies):
        positions = [*(reply.get("input_top_logprobs") or []), reply["output_top_logprobs"][0]]
        logprobs.append([{token: value for value, token, _ in top} for top in positions if top])
        cached.append(reply["cached_tokens"])
        tokens = [token for _, token, _ in reply["output_token_logprobs"]]
        tops = [{token: value for value, token, _ in top} for top in reply["output_top_logprobs"]]
        generated.append(list(zip(tokens, tops, strict=True)))
        if speculate:  # the prefill gives one token, and each verification one beside its drafts
            accepted += len(tokens) - 1 - reply["spec_verify_ct"]
    return Served(run, logprobs, cached, generated, accepted)


def other_sglang_models(kept=("llama", "gpt_oss", "gemma3_causal", "deepseek_v2")):
    """SGLang would import all of its 300."""
    files = frameworks.sglang_sources().glob("srt/models/*.py")
    return ",".join({file.stem for file in files} - set(kept))


def divergences(stock, ours):
    """Each prompt's mean KL(stock || ours), in nats.

    Tokens that are not among the likeliest of both count as one.
    """
    return [
        sum(divergence(*pair) for pair in zip(a, b, strict=True)) / len(a)
        for a, b in zip(stock.logprobs, ours.logprobs, strict=True)
    ]


def divergence_from_the_next_position(served):
    """As if a mask were off by one."""
    [scored, *_] = served.logprobs
    return divergences(*(served._replace(logprobs=[x]) for x in (scored[:-1], scored[1:])))[0]


def divergences_while_agreed(stock, ours):
    """The KL at each generated position whose context is the same in both.

    A near tie may send two correct servers down different texts.
    """
    result = []
    for a, b in zip(stock.generated[-len(ours.generated) :], ours.generated, strict=True):
        for (token_a, top_a), (token_b, top_b) in zip(a, b, strict=True):
            result.append(divergence(top_a, top_b))
            if token_a != token_b:
                break
    return result


def divergence(a, b):
    tokens = a.keys() & b.keys()
    if len(tokens) < TOP // 4:
        return math.inf
    p, q = ([math.exp(top[token]) for token in tokens] for top in (a, b))
    p, q = ([*x, max(1 - sum(x), 1e-9)] for x in (p, q))
    return sum(x * math.log(x / y) for x, y in zip(p, q, strict=True))
