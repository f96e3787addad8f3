import multiprocessing

import pytest

import wavepair
from tests.support.reference import normal_inputs
from wavepair.core import stats


def serve_one_call():
    wavepair.flash_attn_func(*normal_inputs(4, 4))
    assert wavepair.stats() == {"torch": 1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_a_call_is_counted_counts_its_own():
    wavepair.flash_attn_func(*normal_inputs(4, 4))
    child = multiprocessing.get_context("fork").Process(target=serve_one_call)
    with stats._lock:  # as another thread may hold it
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
