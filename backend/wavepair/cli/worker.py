"""Runs functions in a child process, so that a GPU's fault or hang is reported, not suffered."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")

# Children start at once, forked from a server that has imported torch but never touched a GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["wavepair.cli.main"])
_LAST_LINES = 3
_EXIT_SECONDS = 10  # a process that is stuck in the driver may never end


class ChildError(RuntimeError):
    """The function raised, ran out of time, or took its process with it."""


class Worker:
    """One child for call after call. A failure ends it, and the next call starts another."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._child: Any = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._child is None:
            self._start()
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(self._time_limit):
                failure, result = self._pipe.recv()
            else:
                failure = f"no answer within {self._time_limit:g} s"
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
                os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it has started
            child.kill()

    def _stop(self) -> None:
        self.kill()
        child, self._child = self._child, None
        if child is not None:
            child.join(_EXIT_SECONDS)
            self._pipe.close()
            self._log.close()

    def _start(self) -> None:
        self._pipe, theirs = _context.Pipe()
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        child = _context.Process(target=_serve, args=(theirs, dict(os.environ), self._log.name))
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


def _serve(pipe: Connection, environment: dict[str, str], log: str) -> None:
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    # Drivers and libraries print on both streams, which would spoil `--json`.
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except Exception as error:
            pipe.send((one_line(error), None))


def _end_with_parent() -> None:
    """Nothing is left holding the GPU if the command itself is killed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
