import pytest

import wavepair
from tests.support.reference import normal_inputs
from wavepair import paths
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.dispatch import routing


@pytest.fixture
def rules(monkeypatch):
    """Sets the table's rules. The HIP path accepts everything, and so does AITER's but causal."""
    for name in ("hip", "aiter"):
        monkeypatch.setattr(paths.load(name), "check_chip", lambda chip: None)
        monkeypatch.setattr(paths.load(name), "plan", paths.load("torch").plan)
    monkeypatch.setattr(paths.load("aiter"), "features", frozenset())

    def install(*rows):
        table = [routing.Yield(a, b, "a test", when) for a, b, when in rows]
        monkeypatch.setattr(routing, "rules", lambda: table)

    return install


@pytest.mark.parametrize(
    ("when", "path"),
    [
        ({}, "torch"),
        ({"arch": "cpu", "dtype": "bfloat16", "varlen": False, "sdpa": True}, "torch"),
        ({"arch": "cpu", "dtype": "float16"}, "hip"),
        ({"arch": ["gfx942", "cpu"]}, "torch"),
        ({"arch": ["gfx942"]}, "hip"),
        ({"seqlen_q": {"min": 8, "max": 8}}, "torch"),
        ({"seqlen_q": {"max": 7}}, "hip"),
        ({"seqlen_k": {"min": 17}}, "hip"),
        ({"head_dim": {"not": 128}}, "hip"),
    ],
)
def test_a_path_yields_when_every_condition_holds(rules, when, path):
    rules(("hip", "torch", when))
    assert wavepair.explain(*normal_inputs(8, 16)).path == path


def test_a_yield_is_explained_and_followed(rules, served_by):
    rules(("hip", "torch", {}))
    inputs = normal_inputs(8, 16)
    assert wavepair.explain(*inputs).declined == {"hip": "torch is faster here: a test"}
    with served_by(torch=1):
        wavepair.flash_attn_func(*inputs)


def test_a_path_keeps_what_the_faster_one_declines(rules):
    rules(("hip", "aiter", {}))
    assert wavepair.explain(*normal_inputs(8, 8)).path == "aiter"
    assert wavepair.explain(*normal_inputs(8, 8), causal=True).path == "hip"


def test_forcing_a_path_overrides_its_yields(rules, monkeypatch):
    rules(("hip", "torch", {}))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    assert wavepair.explain(*normal_inputs(8, 8)).path == "hip"


def test_yields_chain_but_never_circle(rules):
    rules(("hip", "aiter", {}), ("aiter", "torch", {}), ("torch", "hip", {}))
    assert wavepair.explain(*normal_inputs(8, 8)).path == "torch"


def test_the_shipped_rules_name_real_paths_and_conditions():
    call = Request(*normal_inputs(8, 8)).describe()._replace(chip=Chip("gfx942", 304))
    plan = paths.plan("hip", call._replace(chip=Chip("gfx942", 304, simulated=True)))
    for rule in routing.rules():
        others = routing.FRAMEWORK, routing.MORE_EXACT, routing.DENSE
        assert {rule.path, rule.to} <= {*routing.order(), *others}
        assert any(label in rule.reason for label in ("measured", "modelled", "quoted"))
        for name, wanted in rule.when.items():
            assert routing._meets(routing._fact(name, call, plan), wanted) in (True, False)
