"""Child processes that fault, hang, raise and print."""

import os
import time

import pytest

from wavepair.cli.worker import ChildError, Worker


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
