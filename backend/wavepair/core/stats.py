"""The record of what ran in this process."""

import logging
import os
import threading
from collections import Counter
from multiprocessing.util import Finalize

logger = logging.getLogger("wavepair")

_lock = threading.Lock()
_calls: Counter[str] = Counter()
_said: set[str] = set()
_workers: dict[int, str] = {}  # by process id, since a forked worker inherits this
# Servers often kill their workers outright, so the counts are also logged on the way.
_MILESTONES = {10**power for power in range(2, 13)}


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # a thread that held the old one does not exist in the child
    _calls.clear()  # each worker counts its own calls


os.register_at_fork(after_in_child=_after_fork)


def stats() -> dict[str, int]:
    """Calls served by each path in this process, such as `{"hip": 120, "aiter": 3}`.

    "sparse" is no path: it says how many of those calls had a density below 1.
    """
    with _lock:
        return dict(_calls)


def count(path: str) -> None:
    with _lock:
        _calls[path] += 1
        at_milestone = _calls[path] in _MILESTONES
    if at_milestone:
        _report("calls so far")


def warn_once(message: str) -> None:
    with _lock:
        if message in _said:
            return
        _said.add(message)
    logger.warning("wavepair: %s", message)


def announce(worker: str, duty: str) -> None:
    """Logs a server worker's start-up line now and its counts at exit, once in a process."""
    with _lock:
        if os.getpid() in _workers:
            return
        _workers[os.getpid()] = worker
    # Servers configure only their own loggers, which would leave these lines unseen.
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    logger.info("wavepair: %s %s", worker, duty)
    # Unlike `atexit`, this also runs in a forked worker.
    Finalize(None, _report, args=("calls",), exitpriority=0)


def _report(heading: str) -> None:
    if worker := _workers.get(os.getpid()):
        counts = " ".join(f"{path}={calls}" for path, calls in sorted(stats().items()))
        logger.info("wavepair: %s %s: %s", worker, heading, counts or "none")
