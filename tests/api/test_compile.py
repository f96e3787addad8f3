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


def test_a_length_may_come_from_the_data(served_by):
    def attend(x, cu_seqlens):
        longest = cu_seqlens.diff().max().item()
        return wavepair.flash_attn_varlen_func(x, x, x, cu_seqlens, cu_seqlens, longest, longest)

    fast = compiled(attend)
    for lengths, stance in (([7, 13], "default"), ([30, 3], "fail_on_recompile")):
        inputs = normal_inputs(sum(lengths), 1)[0][0].clone(), starts(lengths)
        capture = torch._dynamo.config.patch(capture_scalar_outputs=True)
        with served_by(hip=2), capture, torch.compiler.set_stance(stance):
            assert torch.equal(fast(*inputs), attend(*inputs))


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return wavepair.flash_attn_func(q, k, v, causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_no_bound_on_its_lengths(strict, served_by):
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = {1: queries}, {1: keys}, {1: keys}
    example = tuple(normal_inputs(5, 9, heads=2))
    exported = torch.export.export(Attend(), example, dynamic_shapes=shapes, strict=strict).module()
    inputs = normal_inputs(33, 70, heads=2)
    with served_by(hip=2):
        assert torch.equal(exported(*inputs), Attend()(*inputs))


def test_a_compiled_call_checks_its_sizes_before_it_launches(served_by):
    q, k, v = normal_inputs(5, 9)
    with served_by(), pytest.raises(ValueError, match="v has shape"):
        compiled(Attend())(q, k, v[:, 1:])


def test_the_later_tensors_compile(served_by):
    def attend(q, k, v, sinks, key_mask):
        return wavepair.flash_attn_func(q, k, v, sinks=sinks, key_mask=key_mask)

    inputs = *normal_inputs(5, 9, heads=2), torch.ones(2), torch.arange(9)[None] % 2 == 0
    with served_by(hip=2):
        assert torch.equal(compiled(attend)(*inputs), attend(*inputs))


def test_a_window_may_follow_an_unbounded_length(served_by):
    class Windowed(torch.nn.Module):
        def forward(self, x):
            return wavepair.flash_attn_func(x, x, x, window_size=(x.shape[1] // 2, 0))

    shapes = ({1: torch.export.Dim("tokens")},)
    exported = torch.export.export(Windowed(), (normal_inputs(8, 1)[0],), dynamic_shapes=shapes)
    x = normal_inputs(30, 1)[0]
    with served_by(hip=2):
        assert torch.equal(exported.module()(x), Windowed()(x))
