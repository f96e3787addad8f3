"""The descales that come with FP8 inputs, and the scales that quantizing finds."""

import pytest
import torch

import wavepair
from tests.conformance.variants import FP8_KV, FP8_Q, LSE, PAGED, QUANTIZES
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, relative_error

core, needs = pytest.mark.core, pytest.mark.needs


@core
@needs(FP8_KV)
@pytest.mark.parametrize("page_size", [None, pytest.param(16, marks=needs(PAGED))])
def test_a_descale_for_each_sequence_and_head(target, page_size):
    q_lengths, k_lengths = [40, 0, 5], [140, 2, 75]
    inputs = target.packed_inputs(q_lengths, k_lengths, heads=4, kv_heads=2)
    generator, meant, options = torch.Generator().manual_seed(0), [], {}
    for name, x, dtype in zip("qkv", inputs, target.dtypes, strict=True):
        descale = torch.ones(3, x.shape[1])
        if dtype.itemsize == 1:  # transposed, so that its strides count
            descale = 0.3 + torch.rand(x.shape[1], 3, generator=generator).T
            options[f"{name}_descale"] = descale
        lengths = torch.tensor(q_lengths if name == "q" else k_lengths)
        meant.append(x.double() * descale.repeat_interleave(lengths, dim=0)[..., None])
    q, k, v = inputs
    if page_size:
        k, v, options["block_table"] = paged(k, v, k_lengths, page_size)
    result = target.attend_varlen(q, k, v, q_lengths, k_lengths, **options)
    target.check(result, packed_attention(*meant, q_lengths, k_lengths, causal=True))


@core
@needs(FP8_Q)
@pytest.mark.parametrize(("group", "descales"), [(3, 6), (4, 2), (10, 20)])
def test_grouped_heads_keep_their_own_q_descale(target, group, descales):
    """With two descales, each is for all the query heads of one KV head."""
    q, k, v = target.inputs(130, 150, heads=2 * group, kv_heads=2)
    descale = torch.linspace(-0.5, 1.5, descales)
    meant = q.double() * descale.repeat_interleave(2 * group // descales)[:, None]
    result = target.attend(q, k, v, q_descale=descale, causal=True)
    target.check(result, attention(meant, k, v, causal=True))


@needs(FP8_KV, LSE)
@pytest.mark.parametrize("descale", [0.0, -0.5])
def test_a_descale_of_zero_or_less(target, descale):
    q, k, v = target.inputs(40, 200)
    options = {"k_descale": torch.tensor([descale]), "causal": True, "return_lse": True}
    target.check(target.attend(q, k, v, **options), attention(q, k * descale, v, causal=True))


@core
@needs(FP8_KV, PAGED)
def test_a_cached_prefix_keeps_its_descales(target):
    q, k, v = target.packed_inputs([300], [300])
    *pools, table = paged(k, v, [300], 16)
    options = {"k_descale": torch.tensor(0.25), "v_descale": torch.tensor(0.5)}
    whole = target.attend_varlen(q, k, v, [300], [300], **options)
    chunk = target.attend_varlen(q[256:], *pools, [44], [300], block_table=table, **options)
    target.check(whole, packed_attention(q, k / 4, v / 2, [300], [300], causal=True))
    assert relative_error(chunk.out, whole.out[256:]) < target.tolerance.out


@core
@needs(FP8_KV)
@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float8_e4m3fn, 1), (torch.float8_e4m3fnuz, 0.5)]
)
def test_fnuz_is_never_read_as_ocp(target, monkeypatch, dtype, value):
    """The byte 0x38 is 1 in one format and 0.5 in the other. A kernel has only its chip's."""
    own = target.variant.path == "torch" or dtype == target.dtypes[1]
    dtypes = [dtype if x.itemsize == 1 else x for x in target.dtypes]
    monkeypatch.setattr(type(target), "dtypes", dtypes)
    q, k, v = target.with_logits([0] * 130, [value] * 130, queries=130)
    assert (target.stored(q, k, v)[2].view(torch.uint8) == 0x38).all()
    if own:
        assert (target.attend(q, k, v).out == value).all()
    else:
        with pytest.raises(wavepair.UnsupportedCallError, match=str(dtype).removeprefix("torch.")):
            target.attend(q, k, v)


@needs(QUANTIZES)
def test_blocks_of_very_different_sizes(target):
    q, k, v = target.inputs(64, 384)
    k[:, :128] *= 2**-12
    factor = 2**12 if target.dtypes[2] == torch.float16 else 2**40
    v[:, 128:256] *= factor
    v[:, 256:] /= factor
    target.check(target.attend(q, k, v), attention(q, k, v))
