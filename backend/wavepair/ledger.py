"""The record of what ran in this process."""

import logging
import threading
from collections import Counter

logger = logging.getLogger("wavepair")

_lock = threading.Lock()
_calls: Counter[str] = Counter()
_said: set[str] = set()


def stats() -> dict[str, int]:
    """Calls served by each path in this process, such as `{"hip": 120, "aiter": 3}`."""
    with _lock:
        return dict(_calls)


def count(path: str) -> None:
    with _lock:
        _calls[path] += 1


def say_once(message: str) -> None:
    with _lock:
        if message in _said:
            return
        _said.add(message)
    logger.warning("wavepair: %s", message)
