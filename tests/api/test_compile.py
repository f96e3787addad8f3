"""`torch.compile` and `opcheck`, with the HIP kernel behind the operator."""

import pytest
import torch

import wavepair
from tests.support.ragged import starts
from tests.support.reference import normal_inputs
from wavepair.api import ops
from wavepair.api.request import Request

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def simulated(fresh_process, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("return_lse", [False, True])
def test_one_graph_serves_every_length_with_eager_values_and_strides(served_by, return_lse):
    def attend(q, k, v):
        return wavepair.flash_attn_func(q.transpose(1, 2), k, v, causal=True, return_lse=return_lse)

    fast = compiled(attend)
    for length, stance in ((20, "default"), (33, "fail_on_recompile")):
        q, k, v = normal_inputs(length, 2 * length, heads=2)
        q = q.transpose(1, 2).contiguous()
        with served_by(hip=2), torch.compiler.set_stance(stance):
            results = fast(q, k, v), attend(q, k, v)
        torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)


def test_varlen_into_out_compiles(served_by):
    def attend(q, k, v, lengths, out):
        wavepair.flash_attn_varlen_func(q, k, v, lengths, lengths, len(q), len(k), out=out)
        return out * 2

    inputs = [x[0] for x in normal_inputs(20, 20)] + [starts([7, 13])]
    outs = [torch.zeros_like(inputs[0]) for _ in range(2)]
    with served_by(hip=2):
        assert torch.equal(compiled(attend)(*inputs, outs[0]), attend(*inputs, outs[1]))
    assert torch.equal(*outs)


@pytest.mark.parametrize("into", [False, True])
def test_a_model_compiles_with_grad_on_and_only_its_backward_pass_fails(served_by, into):
    def attend(q, k):
        return wavepair.flash_attn_func(q, k, k, out=torch.empty_like(q) if into else None)

    q, k, _ = normal_inputs(20, 30)
    k.requires_grad_()
    with served_by(hip=2):
        out = compiled(attend)(q, k)
        assert torch.equal(out, wavepair.flash_attn_func(q, k, k))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("options", [{}, {"layout": "bhsd", "return_lse": True}], ids=str)
def test_opcheck(options):
    q, k, v = normal_inputs(3, 3, heads=3)
    request = tuple(ops.arguments(Request(q, k, v, **options)))
    reports = [
        torch.library.opcheck(ops.attention, request),
        torch.library.opcheck(ops.attention_into, (torch.zeros_like(q), *request)),
    ]
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}
