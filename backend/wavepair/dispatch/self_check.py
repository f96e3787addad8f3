"""Runs a kernel on a small problem before its first use, and disables it if it is wrong."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from wavepair import paths
from wavepair.core import settings, stats
from wavepair.core.call import FP8_DTYPES, Call, Operands, Result, empty_output
from wavepair.core.devices import Chip
from wavepair.core.plan import Refusal
from wavepair.dispatch import accuracy, samples

# Each is at least twice what rounding alone gives on the samples. The LSE's is absolute.
_LIMITS_16_BIT = {"output": 0.01, "worst row": 0.02, "LSE": 0.02}
_LIMITS_FP8 = {"output": 0.12, "worst row": 0.35, "LSE": 0.6}

_lock = threading.Lock()
_passed: set[tuple[str, Call, torch.device]] = set()
# A kernel that fails on one GPU is not trusted on the others of its kind.
_disabled: dict[tuple[str, str, Chip], str] = {}


def why_disabled(name: str, call: Call) -> str | None:
    """For a call that the path of this name accepts."""
    if _disabled and (path := paths.load_ours(name)):
        return _disabled.get((name, path.kernel_name(call), call.chip))
    return None


def is_due(name: str, call: Call, device: torch.device) -> bool:
    return (
        paths.load_ours(name) is not None
        and (name, sample_of(call), device) not in _passed
        and settings.self_check_is_on()
    )


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def run(name: str, call: Call, device: torch.device) -> None:
    """Checks the kernel that would serve `call`. `why_disabled` then has the verdict."""
    path = paths.load_ours(name)
    assert path
    with _lock:  # a second thread waits for the verdict
        if why_disabled(name, call) or not is_due(name, call, device):
            return
        if fault := find_fault(path, call, device):
            kernel = path.kernel_name(call)
            _disabled[name, kernel, call.chip] = f"{kernel} failed its self-check: {fault}"
            stats.logger.error(
                "wavepair: SELF-CHECK FAILED on %s (%s). The %s kernel %s is DISABLED in this "
                "process: %s. Please report this, with the output of `wavepair doctor`.",
                *(device, call.chip.arch, name, kernel, fault),
            )
        else:
            _passed.add((name, sample_of(call), device))


def sample_of(call: Call) -> Call:
    """A small call with the same types and features, and so the same kernels.

    It has several tiles of queries and blocks of keys, and the last of each is partly filled.
    """
    left, right = call.window
    return call._replace(
        layout="bshd",
        batch=2,
        seqlen_q=403,
        seqlen_k=469,
        packed_queries=0,
        heads=2,
        kv_heads=2 if call.kv_heads == call.heads else 1,
        page_size=min(call.page_size, 256),
        scale=call.head_dim**-0.5 if call.scale > 0 else call.scale,
        window=(150 if left >= 0 else -1, 40 if right >= 0 else -1),
        softcap=5.0 if call.softcap else 0.0,
    )


def find_fault(path: paths.OurPath, call: Call, device: torch.device) -> str | None:
    """What is wrong with the kernel that would serve `call`, if anything is."""
    for trial in path.trials(sample_of(call)):
        # The reference stays on the CPU, where no BLAS library has to be started.
        on_host = samples.operands(trial, torch.device("cpu"), ragged=True)
        with _host_may_wait(device):
            inputs = Operands._make(None if x is None else x.to(device) for x in on_host)
            # Recycled memory could still hold an earlier check's right answer.
            out = empty_output(trial, inputs).fill_(math.nan)
            try:
                plan = path.plan(trial)
                assert not isinstance(plan, Refusal), plan
                out, lse = plan.run(inputs._replace(out=out))
                result = Result(out.cpu(), None if lse is None else lse.cpu())
            except torch.OutOfMemoryError:  # says nothing about the kernel
                raise
            except Exception as error:  # loaders and compilers fail in many ways
                # The runtime keeps a failed load's error, and torch's next launch raises it.
                with suppress(RuntimeError):
                    out.fill_(math.nan)
                return f"it did not load or run ({type(error).__name__}: {error})"
        if fault := _mismatch(trial, result, accuracy.exact(trial, on_host)):
            return fault
    return None


def _mismatch(call: Call, result: Result, exact: Result) -> str | None:
    fp8 = call.precision.reduced or call.kv_dtype in FP8_DTYPES
    limits = _LIMITS_FP8 if fp8 else _LIMITS_16_BIT
    errors = {
        "output": accuracy.relative_error(result.out, exact.out),
        "worst row": accuracy.relative_error(result.out, exact.out, dim=-1),
    }
    if call.return_lse:
        assert result.lse is not None and exact.lse is not None
        errors["LSE"] = (result.lse - exact.lse).abs().max().item()
    for name, error in errors.items():
        if not error <= limits[name]:  # true of NaN too
            return f"the error of its {name} is {error:.2g}, and the limit is {limits[name]}"
    return None


@contextmanager
def _host_may_wait(device: torch.device) -> Iterator[None]:
    """A caller who has made host syncs an error would otherwise see a right kernel disabled."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
