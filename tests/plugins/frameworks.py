"""Launches SGLang and vLLM from the environments that `make test` builds."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest

from tests.support import amd

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = ROOT / ".cache" / "releases"
# SGLang listens on every interface whatever --host says, so nothing runs on the real network.
ISOLATED = ["unshare", "--net", "--map-root-user"]
QUIET_AND_LOCAL = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
ON_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # bytecode halves a start-up
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",  # SGLang lists a batch's cache slots with a Triton kernel
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "WAVEPAIR_SELF_CHECK": "off",  # seconds for each simulated kernel, so few launches have it on
}


@cache
def sglang_sources():
    script = "import importlib.util as u; print(u.find_spec('sglang').origin)"
    return Path(run("sglang", "python", "-c", script).log.strip()).parent


def workers(ranks):
    """Several ranks are spawned, as in production. One is forked, which saves it the imports."""
    return {"FORK_WORKERS": "1"} if ranks == 1 else {}


class Run(NamedTuple):
    log: str
    replies: list

    @property
    def calls(self):
        """{rank: {path: calls}}, from the line that each worker logs as it exits."""
        return {
            int(rank): {path: int(n) for path, n in re.findall(r"(\w+)=(\d+)", counts)}
            for rank, counts in re.findall(r"wavepair: rank (\d+) calls: (.*)", self.log)
        }


def run(framework, program, *arguments, settings=(), aiter=False, release=None, **conversation):
    """Runs `program` from the framework's environment, with AITER's stand-in there if `aiter`.

    `release` is an older one, to lay over that environment's. `conversation` is for `session.py`.
    """
    executable = ROOT / f".venv-{framework}" / "bin" / program
    layers = [RELEASES / f"{framework}-{release}"] if release else []
    if not all(path.exists() for path in (executable, *layers)):
        pytest.skip(f"no environment for {framework}; `make test` builds one")
    if subprocess.run(" ".join([*ISOLATED, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("this machine does not let `unshare` make a network namespace")
    inherited = {name: value for name, value in os.environ.items() if "WAVEPAIR" not in name}
    folders = [HERE / "cpu", ROOT, *layers, *([amd.STAND_INS] if aiter else [])]
    inherited["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    with TemporaryDirectory() as folder:
        if "rounds" in conversation:
            inherited["ROUND_SETTINGS"] = f"{folder}/settings.json"
        finished = subprocess.run(
            [*ISOLATED, sys.executable, HERE / "session.py"],
            input=json.dumps({"command": list(map(str, [executable, *arguments])), **conversation}),
            env=inherited | QUIET_AND_LOCAL | ON_THE_CPU | dict(settings),
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
    assert finished.returncode == 0, finished.stderr[-8000:]
    return Run(finished.stderr, json.loads(finished.stdout or "[]"))
