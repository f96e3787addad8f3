"""Ours must mean what PyTorch's does, whoever serves the call."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as stock

import wavepair
from tests.support.reference import relative_error
from wavepair import scaled_dot_product_attention as ours
from wavepair.api import offer

SEEN = torch.arange(20) % 3 > 0


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")


def inputs(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    shapes = (*shapes, shapes[-1])[:3]
    return [torch.randn(*shape, 128, generator=generator).to(dtype) for shape in shapes]


def check(out, tensors, **options):
    mask = options.get("attn_mask")
    if mask is not None and mask.is_floating_point():
        options["attn_mask"] = mask.double()
    exact = stock(*(x.double() for x in tensors), **options)
    assert out.shape == exact.shape and relative_error(out, exact) < 4e-3


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 2, 9), (1, 2, 20)], {"scale": 0.2}),
        ([(1, 2, 9), (1, 2, 20)], {"is_causal": True}),  # top-left
        ([(1, 4, 9), (1, 2, 20)], {"enable_gqa": True}),
        ([(2, 2, 9), (1, 1, 20)], {}),
        ([(1, 1, 9), (2, 2, 20), (1, 1, 20)], {}),
        ([(2, 9), (2, 20)], {}),
        ([(9,), (20,)], {}),
        ([(2, 1, 1, 9), (1, 20)], {}),
    ],
    ids=str,
)
def test_what_our_kernels_serve(shapes, options, served_by):
    tensors = inputs(*shapes)
    with served_by(hip=1):
        check(ours(*tensors, **options), tensors, **options)


@pytest.mark.parametrize("mask", [SEEN[None], torch.stack([SEEN, ~SEEN])[:, None, None]])
def test_key_padding_becomes_a_key_mask(mask, served_by):
    tensors = inputs((2, 2, 9), (2, 2, 20))
    with served_by(hip=1):
        check(ours(*tensors, mask, density=0.5), tensors, attn_mask=mask)


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (20, {"attn_mask": SEEN[:, None] | SEEN}),
        (20, {"attn_mask": SEEN[:, None] | True}),
        (20, {"attn_mask": torch.stack([SEEN, ~SEEN])[:, None]}),  # for each head
        (9, {"attn_mask": SEEN[None].bfloat16()}),
        (30, {"is_causal": True}),
    ],
)
def test_the_rest_goes_to_pytorch_and_is_counted(queries, options, served_by, monkeypatch):
    tensors = inputs((2, 2, queries), (2, 2, 20))
    with served_by(framework=1):
        assert torch.equal(ours(*tensors, **options), stock(*tensors, **options))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="no support for"):
        ours(*tensors, **options)


def test_decode_stays_with_pytorch_unless_a_path_is_forced(served_by, monkeypatch):
    tensors = inputs((1, 2, 1), (1, 2, 20))
    with served_by(framework=1, hip=1):
        ours(*tensors)
        monkeypatch.setenv("WAVEPAIR_PATH", "hip")
        check(ours(*tensors), tensors)


def test_training_still_works(served_by):
    q, k, v = inputs((1, 2, 9), (1, 2, 20))
    with served_by(framework=1):
        ours(q.requires_grad_(), k, v).sum().backward()
    assert q.grad.any()


@pytest.mark.parametrize("shapes", [[(1, 4, 9), (1, 2, 20)], [(2, 1, 9), (3, 1, 20)]], ids=str)
def test_bad_input_gets_pytorchs_error(shapes, served_by):
    with served_by(), pytest.raises(RuntimeError, match="must match"):
        ours(*inputs(*shapes))


def test_autocast_and_the_outputs_memory_are_as_pytorchs(served_by):
    tensors = [x.transpose(1, 2) for x in inputs((1, 9, 2), (1, 20, 2), dtype=torch.float32)]
    with torch.autocast("cpu"), served_by(hip=1):
        out, theirs = ours(*tensors), stock(*tensors)
    assert (out.dtype, out.stride()) == (theirs.dtype, theirs.stride())


def test_the_override_catches_any_import_and_ends_with_its_block(served_by, monkeypatch):
    tensors = inputs((1, 2, 9), (1, 2, 20))
    with served_by(hip=1):
        with wavepair.sdpa_override():
            out = stock(tensors[0], key=tensors[1], value=tensors[2], scale=0.2)
        check(out, tensors, scale=0.2)
    with served_by(framework=1), wavepair.sdpa_override():
        torch.nn.MultiheadAttention(8, 1)(*torch.ones(3, 4, 8))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with wavepair.sdpa_override("int8"):
        reduced = stock(*tensors, scale=0.2)
    assert 0.01 < relative_error(reduced, out) < 0.06
    with pytest.raises(ValueError, match="precision must be"):
        wavepair.sdpa_override("int4")


def test_what_an_inner_override_hands_back_is_not_taken_by_an_outer(served_by, monkeypatch):
    attend, tensors = offer.attend, inputs((1, 1, 20), (1, 1, 20))

    def only_reduced(*arguments, **options):
        return "slower" if options["precision"] == "native" else attend(*arguments, **options)

    monkeypatch.setattr(offer, "attend", only_reduced)
    with served_by(framework=1), wavepair.sdpa_override("int8"), wavepair.sdpa_override():
        out = stock(*tensors, scale=torch.tensor(0.1))
    assert torch.equal(out, stock(*tensors, scale=0.1))


@torch.no_grad()
def test_a_compiled_graph_chooses_and_counts_as_it_runs(served_by):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, v):
        return stock(q.transpose(1, 2), k, v, is_causal=True).transpose(1, 2).view(1, -1, 256)

    for queries, path in ((9, "hip"), (30, "framework"), (12, "hip")):
        q, k, v = inputs((1, queries, 2), (1, 2, 20))
        with served_by(**{path: 1}), wavepair.sdpa_override():
            out = layer(q, k, v)
        check(out.view_as(q).transpose(1, 2), (q.transpose(1, 2), k, v), is_causal=True)
