"""Each argument is declared once, and none can be lost between the caller and a path."""

import inspect
import math

import pytest
import torch

import wavepair
from tests.support.ragged import starts
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import paths
from wavepair.api import interface, ops
from wavepair.api.options import Options
from wavepair.api.request import Request
from wavepair.core.call import INPUTS, Feature, Operands
from wavepair.core.devices import Chip
from wavepair.dispatch import dispatcher, routing

FUNCTIONS = wavepair.flash_attn_func, wavepair.flash_attn_varlen_func
Q, K, V = normal_inputs(6, 10, batch=2, heads=4, kv_heads=2, dtype=torch.float32)
DENSE = {"q": Q, "k": K, "v": V}
PACKED = {name: x.flatten(0, 1) for name, x in DENSE.items()}
PACKED |= {"cu_seqlens_q": starts([6, 6]), "cu_seqlens_k": starts([10, 10])}
PACKED |= {"max_seqlen_q": 6, "max_seqlen_k": 10}
EXTRAS = [name for name, spec in INPUTS.items() if spec.is_extra]


def call_with(name):
    """A valid call, and a tensor of ones for it that is made from the declaration of `name`."""
    spec = INPUTS[name]
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 6, "seqlen_k": 10}
    tensor = torch.ones([sizes[axis] for axis in spec.shapes[0]], dtype=spec.dtype)
    return FUNCTIONS[bool(spec.varlen)], PACKED if spec.varlen else DENSE, tensor


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_parameter_reaches_the_request_under_its_own_name(function, monkeypatch):
    monkeypatch.setattr(interface, "_attend", lambda request, return_attn_probs: request)
    given = {name: object() for name in inspect.signature(function).parameters}
    named = function(**given).named()
    del given["return_attn_probs"]
    assert {name: named[name] for name in given} == given


def test_every_declared_argument_is_public_and_in_the_operators_schema():
    declared = {*Operands._fields, *Options._fields}
    public = {name for function in FUNCTIONS for name in inspect.signature(function).parameters}
    assert public - {"return_attn_probs"} == declared
    assert {each.name for each in ops.attention_into._schema.arguments} == declared
    assert set(INPUTS) == set(Operands._fields[4:])


CHANGES = [
    *({"dropout_p": 0.5}, {"softmax_scale": 2.0}, {"causal": True}, {"softcap": 9.0}),
    *({"window_size": (3, -1)}, {"window_size": (-1, 3)}, {"deterministic": True}),
    *({"layout": "bhsd"}, {"precision": "fp8"}, {"rounding": "rtz"}, {"return_lse": True}),
    *({"max_seqlen_q": 7}, {"max_seqlen_k": 11}, {"density": 0.5}),
]


def test_every_option_changes_the_cached_call():
    assert {name for change in CHANGES for name in change} == set(Options._fields)
    square = dict.fromkeys("qkv", Q[:, :4])
    for change in CHANGES:
        dispatcher.forget()
        base = square if "layout" in change else PACKED
        wavepair.explain(**base)
        wavepair.explain(**base | change)
        assert len({route.asked for route in dispatcher.routes.values()}) == 2, change


@pytest.mark.parametrize("through_operator", [False, True])
@pytest.mark.parametrize("name", EXTRAS)
def test_a_tensor_reaches_the_path_after_a_call_without_it(name, through_operator, monkeypatch):
    function, base, tensor = call_with(name)
    seen, run = [], paths.load("torch").run
    monkeypatch.setattr(paths.load("torch"), "run", lambda *both: seen.append(both) or run(*both))
    monkeypatch.setattr(interface, "needs_operator", lambda request: through_operator)
    function(**base)
    function(**base, **{name: tensor})
    (plain, _), (call, operands) = seen
    assert call.features - plain.features == {INPUTS[name].feature}
    assert getattr(operands, name) is tensor


@pytest.mark.parametrize("name", EXTRAS)
def test_a_tensor_is_held_to_its_declaration(name, served_by):
    function, base, tensor = call_with(name)
    function(**base, **{name: tensor})
    for wrong, message in (
        (tensor.tolist(), "must be a tensor"),
        (tensor.half(), "has dtype"),
        (tensor[..., 1:], "has shape"),
        (tensor.to("meta"), "is on meta"),
    ):
        with served_by(), pytest.raises((TypeError, ValueError), match=f"{name} {message}"):
            function(**base, **{name: wrong})
    if INPUTS[name].varlen is not None:
        with pytest.raises(TypeError, match=f"{name} is for"):
            wavepair.explain(**(DENSE if base is PACKED else PACKED), **{name: tensor})


@pytest.mark.parametrize("name", routing.order())
def test_no_path_is_asked_about_a_feature_that_it_does_not_list(name, monkeypatch):
    path = paths.load(name)
    monkeypatch.setattr(path, "features", path.features - {Feature.SINKS})
    monkeypatch.setattr(path, "plan", None)
    call = Request(**DENSE, sinks=torch.ones(4)).describe()._replace(chip=Chip("gfx942", 304))
    assert paths.plan(name, call) == "no support for sinks"


@pytest.mark.parametrize("keys", [10, 3, 0], ids="{} keys".format)
def test_a_sink_is_one_more_key_with_that_logit_and_no_value(keys):
    sinks = torch.tensor([-math.inf, 0.0, 3.0, 200.0])
    inputs, options = (Q, K[:, :keys], V[:, :keys]), {"causal": True, "return_lse": True}
    plain, plain_lse = wavepair.flash_attn_func(*inputs, **options)
    out, lse = wavepair.flash_attn_func(*inputs, sinks=sinks, **options)
    expected_lse = plain_lse.logaddexp(sinks[:, None])
    share = (plain_lse - expected_lse).exp().nan_to_num().mT[..., None]
    torch.testing.assert_close((out, lse), (plain * share, expected_lse))


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_hidden_keys_may_hold_anything(layout):
    seen = torch.tensor([[0, 1, 1, 0, 0, 1, 0, 1, 1, 0], [0] * 10]).bool()
    k, v = (x.masked_fill(~seen[..., None, None], math.nan) for x in (K, V))

    def view(x):
        return x.transpose(1, 2) if layout == "bhsd" else x

    out, lse = wavepair.flash_attn_func(
        *map(view, (Q, k, v)), key_mask=seen.T.contiguous().T, layout=layout, return_lse=True
    )
    exact, exact_lse = attention(Q[:1], K[:1, seen[0]], V[:1, seen[0]])
    assert relative_error(view(out)[:1], exact) < 1e-5 and relative_error(lse[:1], exact_lse) < 1e-5
    assert not out[1].any() and lse[1].isneginf().all()


def test_a_key_mask_does_not_move_the_causal_diagonal():
    values = torch.arange(1.0, 6.0).view(1, 5, 1, 1)
    seen = torch.tensor([[True, False, True, True, False]])
    out = wavepair.flash_attn_func(0 * values[:, :2], values, values, causal=True, key_mask=seen)
    assert out.flatten().tolist() == pytest.approx([8 / 3, 8 / 3])


@pytest.mark.parametrize("paged", [False, True])
def test_seqused_k_gives_the_lengths_and_the_diagonal(paged):
    used = [7, 3]
    k, v = K.clone(), V.clone()
    for sequence, keys in enumerate(used):
        k[sequence, keys:] = v[sequence, keys:] = math.nan
    changed = {"k": k.flatten(0, 1), "v": v.flatten(0, 1), "seqused_k": torch.tensor(used).int()}
    if paged:
        changed |= {"k": k, "v": v, "block_table": torch.tensor([[0], [1]]).int()}
    out = wavepair.flash_attn_varlen_func(**PACKED | changed, causal=True).view_as(Q)
    for at, keys in enumerate(used):
        exact, _ = attention(Q[at, None], K[at, None, :keys], V[at, None, :keys], causal=True)
        assert relative_error(out[at, None], exact) < 1e-5


@pytest.mark.parametrize("used", [[7, 11], [-1, 3]], ids=str)
def test_the_torch_path_refuses_a_seqused_k_outside_the_keys(used):
    with pytest.raises(ValueError, match="seqused_k must"):
        wavepair.flash_attn_varlen_func(**PACKED, seqused_k=torch.tensor(used).int())
