"""Every tile is computed once, however few or many CUs share the work."""

import pytest

from tests.conformance.target import OCTAVES, same_bits
from tests.conformance.variants import EIGHT_BIT, KV_SPLITS, LSE, PAGED
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention

core, needs = pytest.mark.core, pytest.mark.needs


@pytest.fixture
def split(target, compute_units, monkeypatch):
    """`split(CUs)` plans for so many. In the simulator, the test must then combine KV splits."""
    if target.device == "cuda":
        yield compute_units
        return
    import cdnasim

    names, launch = [], cdnasim.launch

    def watched(kernel, *arguments, **options):
        names.append(kernel.name)
        return launch(kernel, *arguments, **options)

    monkeypatch.setattr(cdnasim, "launch", watched)
    yield compute_units
    assert any("combine" in name for name in names), f"nothing was split: {names}"


@pytest.mark.parametrize(
    ("units", "heads", "len_q", "len_k", "causal"),
    [
        pytest.param(1, 2, 400, 450, True, id="one CU, tiles of several lengths", marks=core),
        pytest.param(1, 17, 2, 9, False, id="one CU, more jobs than a workgroup plans"),
        pytest.param(2, 3, 3, 130, False, id="an idle CU in the last round"),
        pytest.param(5, 13, 2, 9, False, id="three rounds", marks=pytest.mark.slow),
        pytest.param(228, 11, 2, 9, True, id="six XCDs"),
    ],
)
def test_jobs_in_turn(target, compute_units, units, heads, len_q, len_k, causal):
    compute_units(units)
    inputs = target.inputs(len_q, len_k, heads=heads)
    result = target.attend(*inputs, causal=causal, out=target.new_out(inputs[0]))
    target.check(result, attention(*inputs, causal=causal))


@needs(LSE)
@pytest.mark.parametrize(("group", "len_q"), [(3, 100), (10, 50)])
def test_grouped_heads_share_a_tile(target, compute_units, group, len_q):
    compute_units(3)
    inputs = target.inputs(len_q, 130, heads=2 * group, kv_heads=2)
    result = target.attend(*inputs, causal=True, return_lse=True)
    target.check(result, attention(*inputs, causal=True))


@needs(KV_SPLITS)
@pytest.mark.parametrize(
    ("units", "heads", "kv_heads", "len_q", "blocks", "causal"),
    [
        pytest.param(3, 4, 4, 9, 28, False, id="the last round", marks=pytest.mark.slow),
        pytest.param(64, 4, 1, 100, 20, True, id="every tile", marks=core),
    ],
)
def test_kv_splits(target, split, units, heads, kv_heads, len_q, blocks, causal):
    """In the last round, a persistent workgroup goes on from a whole tile to a split."""
    split(units)
    len_k = blocks * (128 if target.variant.has(EIGHT_BIT) else 64) - 20
    inputs = target.inputs(len_q, len_k, heads=heads, kv_heads=kv_heads)
    result = target.attend(*inputs, causal=causal, return_lse=True)
    target.check(result, attention(*inputs, causal=causal))


@needs(KV_SPLITS)
@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
def test_kv_splits_of_ragged_sequences(target, split, page_size):
    """The short sequence has splits with no keys."""
    split(32)
    q_lengths, k_lengths = [9, 3], [2100, 40]
    q, k, v = target.packed_inputs(q_lengths, k_lengths)
    exact = packed_attention(q, k, v, q_lengths, k_lengths, causal=True)
    k, v, table = paged(k, v, k_lengths, page_size) if page_size else (k, v, None)
    target.check(target.attend_varlen(q, k, v, q_lengths, k_lengths, block_table=table), exact)


@needs(KV_SPLITS)
def test_kv_splits_combine_whatever_their_logits(target, exact_logits, split, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_FP8_MEAN_KEY", "keep")  # so that FP8 holds these keys exactly
    split(32)
    large = 128 if target.dtypes[1].itemsize == 1 else 2**15
    peak = 16 if target.variant.precision == "mxfp4" else 20  # E2M1 cannot hold 20
    logits = [[-large] * 1000 + [0] * 1048, [0] * 1500 + [large] * 548, [peak] + [0] * 2047]
    inputs = target.with_logits(logits, [0] + [1] * 1199 + [3] * 848)
    out, lse = target.attend(*inputs, softmax_scale=OCTAVES, return_lse=True)
    exact, exact_lse = attention(*inputs, scale=OCTAVES)
    assert out.flatten().tolist() == target.approx(exact.flatten().tolist())
    assert (lse - exact_lse).abs().max() < max(target.tolerance.lse, large * target.logit_rounding)


def test_repeated_runs_are_bit_identical(target, compute_units):
    compute_units(16)
    inputs = target.inputs(20, 1500)
    first = target.attend(*inputs)
    target.check(first, attention(*inputs))
    assert same_bits(target.attend(*inputs), first)
