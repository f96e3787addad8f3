"""Child processes that fault, hang, raise and print."""

import os
import signal
import subprocess
import sys
import time

import pytest

from wavepair.cli.worker import ChildError, DeadlineError, Worker


def test_a_fault_is_reported_with_its_last_words_and_the_next_call_works(capfd):
    with Worker(60) as worker:
        first = worker.call(os.getpid)
        assert worker.call(os.getpid) == first != os.getpid()
        worker.call(os.write, 1, b"Memory access fault by GPU node-2\n")
        with pytest.raises(ChildError, match=r"died \(Aborted\) \| Memory access fault"):
            worker.call(os.abort)
        assert worker.call(os.getpid) != first
    assert capfd.readouterr().out == ""


def test_a_hang_is_reported_and_ended():
    with Worker(60) as worker:
        child = worker.call(os.getpid)
        worker._time_limit = 0.2
        with pytest.raises(ChildError, match=r"no answer within 0\.2 s"):
            worker.call(time.sleep, 600)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_an_exception_is_reported_by_name():
    with Worker(60) as worker, pytest.raises(ChildError, match="ValueError: invalid literal"):
        worker.call(int, "x")


BUILD = """
import os, time
open({lock!r}, "x").close()
try:
    time.sleep(600)
finally:
    os.remove({lock!r})
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def test_a_build_that_runs_out_of_time_removes_its_lock(tmp_path):
    """As AITER's does, if it is interrupted and not killed."""
    with Worker(60) as worker:
        worker.call(os.getpid)
        worker._time_limit = 1
        with pytest.raises(ChildError, match="no answer"):
            worker.call(exec, BUILD.format(lock=str(tmp_path / "lock")))
    assert not list(tmp_path.iterdir())


def test_a_child_that_ignores_the_interrupt_is_killed(monkeypatch):
    monkeypatch.setattr("wavepair.cli.worker._GRACE_SECONDS", 0.1)
    with Worker(60) as worker:
        child = worker.call(os.getpid)
        worker.call(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.slow
def test_a_command_that_is_killed_leaves_no_lock_and_no_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")  # a socket's path must be short
    build = BUILD.format(lock=str(folder / "lock"))
    program = f"from wavepair.cli.worker import Worker; w = Worker(600); w.call(exec, {build!r})"
    environment = os.environ | {"TMPDIR": str(folder)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as command:
        started = eventually((folder / "lock").exists)
        command.kill()
    assert started and eventually(lambda: not list(folder.iterdir()))


def test_a_deadline_ends_a_call_and_refuses_the_next():
    with Worker(60, time.monotonic() + 1) as worker:
        for seconds in (60, 0):
            with pytest.raises(DeadlineError):
                worker.call(time.sleep, seconds)
