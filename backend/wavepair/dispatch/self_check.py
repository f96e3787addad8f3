"""Runs a kernel on a small problem before its first use, and disables it if it is wrong."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from wavepair import paths
from wavepair.core import settings, stats
from wavepair.core.call import FP8_DTYPES, Call
from wavepair.core.devices import Chip
from wavepair.core.plan import Refusal
from wavepair.dispatch import accuracy, samples


class Errors(NamedTuple):
    output: float  # relative L2
    worst_row: float  # likewise
    gain: float  # how far the worst head's output is scaled as a whole; rounding averages out of it
    lse: float  # absolute


_NAMES = "output", "worst row", "gain", "LSE"
# Each is at least twice what rounding alone gives on the samples. Below 16 bits that is mostly the
# rounding of P, which has 8 in every precision.
_LIMITS_16_BIT = Errors(0.012, 0.02, 0.012, 0.02)
_LIMITS_8_BIT = Errors(0.07, 0.2, 0.02, 0.2)

_lock = threading.Lock()
_passed: set[tuple[str, str, Call, torch.device]] = set()  # by path, kernel, sample and device
# A kernel that fails on one GPU is not trusted on the others of its kind.
_disabled: dict[tuple[str, str, Chip], str] = {}


def _new_lock() -> None:
    """A child of a fork would wait for ever on a lock that one of its parent's threads held."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)


def why_disabled(name: str, call: Call) -> str | None:
    """For a call that the path of this name accepts."""
    if _disabled and (path := paths.load_checked(name)):
        return _disabled.get((name, path.kernel_name(call), call.chip))
    return None


def is_due(name: str, call: Call, device: torch.device) -> bool:
    if not (settings.self_check_is_on() and (path := paths.load_checked(name))):
        return False
    return (name, path.kernel_name(call), sample_of(call), device) not in _passed


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def run(name: str, call: Call, device: torch.device) -> None:
    """Checks the kernel that would serve `call`. `why_disabled` then has the verdict."""
    path = paths.load_checked(name)
    assert path
    with _lock:  # a second thread waits for the verdict
        if why_disabled(name, call) or not is_due(name, call, device):
            return
        kernel = path.kernel_name(call)
        if fault := find_fault(path, call, device):
            _disabled[name, kernel, call.chip] = f"{kernel} failed its self-check: {fault}"
            stats.logger.error(
                "wavepair: SELF-CHECK FAILED on %s (%s). The %s kernel %s is DISABLED in this "
                "process: %s. Please report this, with the output of `wavepair doctor`.",
                *(device, call.chip.arch, name, kernel, fault),
            )
        else:
            _passed.add((name, kernel, sample_of(call), device))


def sample_of(call: Call) -> Call:
    """A small call with the same types and features, and so the same kernels.

    It has several tiles of queries and blocks of keys, and the last of each is partly filled.
    """
    left, right = call.window
    # The Hopper kernel is built for the power of two that divides the group, and the page size.
    group = 3 if call.group > 1 and call.group % 2 else math.gcd(call.group, 8)
    page_size = call.page_size if call.page_size <= 256 else 128 + math.gcd(call.page_size, 128)
    # Some kernels fold scale * log2(e) into Q before they round it, so that is a power of two.
    scale = math.log(2) * 2 ** math.floor(math.log2(5 * call.head_dim**-0.5))
    return call._replace(
        layout="bshd",
        batch=2,
        seqlen_q=403 // group | 1,
        seqlen_k=469,
        packed_queries=0,
        heads=2 * group,
        kv_heads=2,
        page_size=page_size,
        scale=scale if call.scale > 0 else call.scale,
        window=(150 if left >= 0 else -1, 40 if right >= 0 else -1),
        softcap=5.0 if call.softcap else 0.0,
        density=1 - 2**-20 if call.sparse else 1.0,  # every block is listed, so dense is the answer
    )


def find_fault(path: paths.CheckedPath, call: Call, device: torch.device) -> str | None:
    """What is wrong with the kernel that would serve `call`, if anything is."""
    for trial in trials(path, call):
        try:
            with _on_one_thread():
                found = errors(path, trial, device)
        except torch.OutOfMemoryError:  # says nothing about the kernel
            raise
        except Exception as error:  # loaders and compilers fail in many ways
            # The runtime keeps a failed load's error, and torch's next launch raises it.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            return f"it did not load or run ({type(error).__name__}: {error})"
        for name, amount, limit in zip(_NAMES, found, limits(trial), strict=True):
            if not amount <= limit:  # true of NaN too
                return f"the error of its {name} is {amount:.2g}, and the limit is {limit}"
    return None


def trials(path: paths.CheckedPath, call: Call) -> list[Call]:
    sample = sample_of(call)
    if path.kernel_name(sample) != path.kernel_name(call):  # AITER changes kernels at 128 queries
        sample = sample._replace(seqlen_q=101 if call.seqlen_q <= 128 else 139)
    found = path.trials(sample)
    # Equal logits share one rounding of P, which in 8 bits would pass for a wrong gain.
    if call.sparse and limits(call) is _LIMITS_16_BIT:
        estimated = sample._replace(batch=1, seqlen_k=1237, density=samples.ESTIMATED)
        found += path.trials(estimated)[:1]
    return found


def limits(call: Call) -> Errors:
    return _LIMITS_8_BIT if call.precision.reduced or call.dtype in FP8_DTYPES else _LIMITS_16_BIT


def errors(path: paths.CheckedPath, trial: Call, device: torch.device) -> Errors:
    """Runs one trial. The reference stays on the CPU, where no BLAS library has to be started."""
    on_host, plan = samples.hostile(trial), path.plan(trial)
    assert not isinstance(plan, Refusal), plan
    with _host_may_wait(device):
        out, lse = plan.run(samples.scattered(trial, on_host, device))
        out, lse = out.cpu(), None if lse is None else lse.cpu()
    exact, exact_lse = accuracy.exact(trial, on_host)
    lse_error = 0.0
    if trial.return_lse:
        assert lse is not None and exact_lse is not None
        lse_error = (lse - exact_lse).where(lse != exact_lse, 0).abs().max().item()  # of -inf
    whole, worst_row = (accuracy.relative_error(out, exact, dim) for dim in (None, -1))
    return Errors(whole, worst_row, accuracy.gain_error(out, exact), lse_error)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Starting torch's pool of CPU threads can take ten times as long as the whole check."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
