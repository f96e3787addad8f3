"""Runs functions in a child process, so that a GPU's fault or hang is reported, not suffered."""

import math
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.util import get_temp_dir
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

# Children start at once, forked from a server that has imported torch but never touched a GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["wavepair.cli.main"])
_LAST_LINES = 3
_GRACE_SECONDS = 5  # between the interrupt and the kill
_EXIT_SECONDS = 10  # a process that is stuck in the driver may never end


class ChildError(RuntimeError):
    """The function raised, ran out of time, or took its process with it."""


class DeadlineError(ChildError):
    """The whole command ran out of time, which says nothing about the function."""


class Worker:
    """One child for call after call. A failure ends it, and the next call starts another."""

    def __init__(self, time_limit: float, deadline: float = math.inf) -> None:
        """`time_limit` is for each call. None goes on past `deadline`, a time by `monotonic`."""
        self._time_limit, self._deadline = time_limit, deadline
        self._child: Any = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if (time_limit := min(self._time_limit, self._deadline - monotonic())) <= 0:
            raise DeadlineError("time ran out")
        if self._child is None:
            self._start()
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(time_limit):
                failure, result = self._pipe.recv()
            elif time_limit < self._time_limit:
                self._stop()
                raise DeadlineError("time ran out")
            else:
                failure = f"no answer within {time_limit:g} s"
        except (EOFError, OSError):
            failure = self._last_words()
        if failure:
            self._stop()
            raise ChildError(failure)
        return result

    def kill(self) -> None:
        """Fails the call in progress. Any thread may do this."""
        if (child := self._child) is not None:
            with suppress(ProcessLookupError):
                _end_group(child.pid, child.sentinel)
            child.kill()  # if it has not yet made its group

    def _stop(self) -> None:
        self.kill()
        child, self._child = self._child, None
        if child is not None:
            child.join(_EXIT_SECONDS)
            self._pipe.close()
            self._log.close()

    def _start(self) -> None:
        self._pipe, theirs = _context.Pipe()
        # It has no name, so a command that is killed leaves nothing behind.
        self._log = tempfile.TemporaryFile("r", errors="replace")  # noqa: SIM115
        log = f"/proc/{os.getpid()}/fd/{self._log.fileno()}"
        arguments = theirs, dict(os.environ), log, get_temp_dir()
        child = _context.Process(target=_serve, args=arguments)
        child.start()
        theirs.close()
        self._child = child

    def _last_words(self) -> str:
        self._child.join(_EXIT_SECONDS)
        code = self._child.exitcode or 0
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        lines = [line.strip() for line in self._log if line.strip()][-_LAST_LINES:]
        return " | ".join([f"the process died ({ending})", *lines])


def one_line(error: BaseException | str) -> str:
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def _end_group(leader: int, *sentinels: int) -> None:
    """Ends a child and any compiler that it has started. The wait ends early on a sentinel.

    It is interrupted first: AITER removes its build lock only as an exception passes, and a lock
    that is left behind can hang the next process that needs that module.
    """
    os.killpg(leader, signal.SIGINT)
    try:
        wait(sentinels, _GRACE_SECONDS)
    finally:
        os.killpg(leader, signal.SIGKILL)


def _serve(pipe: Connection, environment: dict[str, str], log: str, sockets: str) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    watcher = threading.Thread(target=_end_with_parent, args=[sockets], daemon=True)
    watcher.start()
    os.environ.clear()
    os.environ.update(environment)
    os.environ.pop("WAVEPAIR_RECORD", None)  # a command's calls are nobody's traffic
    # Drivers and libraries print on both streams, which would spoil `--json`.
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    with suppress(EOFError, ConnectionError):  # the command has been killed
        while True:
            function, arguments = pipe.recv()
            try:
                pipe.send((None, function(*arguments)))
            except Exception as error:
                pipe.send((one_line(error), None))
    watcher.join()


def _end_with_parent(sockets: str) -> None:
    """If the command is killed, nothing is left holding the GPU, nor the fork server's folder."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    shutil.rmtree(sockets, ignore_errors=True)
    _end_group(os.getpid())
