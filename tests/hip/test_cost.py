"""The cost estimate: against the cycle model, in routing, and in the work that it takes."""

import heapq
import random
import sys

import pytest

import costs
from cdnasim import timing
from modelled import aiter_v3, estimate, ours
from modelled.cases import CASES
from tests.hip.calls import MI300X, MI355X, call
from tests.support.amd import aiter_stand_in
from wavepair.core import config
from wavepair.core.devices import Chip
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Baseline
from wavepair.paths import hip
from wavepair.paths.hip import aiter_cost, cost, runtime


@pytest.mark.slow
@pytest.mark.parametrize("arch", CASES)
def test_no_swept_call_through_a_plugin_is_slower_than_the_stock_call(arch, monkeypatch):
    """A call that is handed back is the stock call. The others run in our rtne.

    Of the 24-head calls, only those that routing keeps by a narrow lead are simulated.
    `benchmarks/cycles.py --group sweep` has them all.
    """
    monkeypatch.setattr(runtime, "why_not", lambda: None)
    table, cases = timing.parameters(arch), CASES[arch]
    swept = [case for case in cases if case.group == "sweep" and not case.problem.fp8]
    tokens = {case.problem.longest[0] for case in swept if case.problem.heads == 24}
    assert tokens == set(range(1024, 16385, 256))

    ratios, forgone = {}, {}
    with aiter_stand_in():
        for case in swept:
            stock, asked = case.rival_problem, ours.call_of(case.problem)
            asked = asked._replace(chip=Chip(arch, case.problem.units))
            path = dispatcher.explain(asked, None, Baseline(stock.rounding)).path
            if not (theirs := aiter_cost.cycles(asked._replace(rounding=stock.rounding))):
                continue  # the stock call is CK's, which has no model
            is_narrow = path == "hip" and theirs < 1.08 * hip.plan(asked).cycles
            if case.problem.heads == 24 and not is_narrow:
                continue
            mine = estimate.whole_call(ours, case.problem, table)
            ratio = mine / estimate.whole_call(aiter_v3, stock, table)
            {"hip": ratios, "framework": forgone}[path][case.name] = round(ratio, 3)
    assert len(ratios) > 20
    assert {name: ratio for name, ratio in ratios.items() if ratio > 1.02} == {}
    assert {name: ratio for name, ratio in forgone.items() if ratio < 0.88} == {}


@pytest.mark.slow
def test_the_recorded_costs_are_what_the_command_fits():
    """For one of ours, since AITER's depend on which of its releases is at hand."""
    key = "gfx942 attention 16-bit/16-bit 128/128 384x64 exact"
    assert costs.variants()[key]() == pytest.approx(config.table("costs")[key], rel=0.01, abs=1)


def test_no_recorded_costs_have_lost_their_variant():
    """A change to a kernel's config gives it a new key: run `benchmarks/costs.py --record`."""
    assert set(config.table("costs")) <= set(costs.variants())


def test_makespan_deals_jobs_as_one_by_one():
    choose = random.Random(0)
    for _ in range(300):
        units = choose.randint(1, 12)
        runs = [(choose.randint(0, 60), choose.choice([1, 3, 7.5, 90])) for _ in range(5)]
        free = [0] * units
        for cycles in (cycles for count, cycles in runs for _ in range(count)):
            heapq.heapreplace(free, free[0] + cycles)
        assert cost.makespan(runs, units) == max(free), (runs, units)


def lines_run_to_route(asked):
    """A measure of time that no other process disturbs."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        assert hip.plan(asked).cycles > 0
        aiter_cost.cycles(asked)
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize(("chip", "precision"), [(MI300X, "native"), (MI355X, "fp8")])
@pytest.mark.parametrize("kv_heads", [8, 1])
def test_a_huge_call_is_routed_with_about_the_work_of_a_small_one(chip, precision, kv_heads):
    def work(batch, seqlen, total=0, causal=True):
        fields = {"kv_heads": kv_heads, "causal": causal, "packed_queries": total}
        asked = call(chip, batch, 32, seqlen, None, precision, varlen=total > 0, **fields)
        return lines_run_to_route(asked)

    work(1, 9)  # reads the tables
    small = max(work(1, 2048), work(8, 2000, 8192))
    huge = work(1, 1 << 20), work(1, 1 << 20, causal=False), work(4096, 700)
    packed = work(4096, 4000, 4096 * 300), work(4096, 1 << 20, 3 << 19)
    assert max(*huge, *packed) < 2 * small
