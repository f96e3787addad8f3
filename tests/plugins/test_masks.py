"""Which of SDPA's masks are padding, and how many host syncs it takes to know."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support import reference
from tests.support.reference import normal_inputs, relative_error
from wavepair.plugins import masks

SEEN = torch.tensor([[1, 1, 0, 1, 0, 0], [0, 1, 1, 1, 1, 1]]).bool()
BY_KEY = SEEN[:, None, None]
SQUARE = BY_KEY & BY_KEY.mT


def additive(shown, hidden=-torch.inf):
    return torch.zeros(shown.shape, dtype=torch.bfloat16).masked_fill(~shown, hidden)


def sdpa(q, k, v, mask, scale=None):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    mask = mask.double() if mask.is_floating_point() else mask
    return scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


@pytest.fixture
def syncs(monkeypatch):
    read, form = [], masks._form
    monkeypatch.setattr(masks, "_form", lambda mask: read.append(mask.shape) or form(mask))
    return read


@pytest.mark.parametrize(
    ("mask", "reads"),
    [
        pytest.param(BY_KEY, 0, id="boolean"),
        pytest.param(SEEN[:1], 0, id="two axes"),
        pytest.param(BY_KEY.expand(2, 3, 6, 6), 0, id="expanded"),
        pytest.param(BY_KEY.repeat(1, 3, 6, 1), 1, id="repeated"),
        pytest.param(additive(BY_KEY), 1, id="-inf"),
        pytest.param(additive(BY_KEY, -10000), 1, id="-10000"),
        pytest.param(additive(BY_KEY.repeat(1, 1, 6, 1), -3e38), 1, id="additive square"),
        pytest.param(SQUARE, 1, id="both ways"),
    ],
)
def test_padding_means_what_its_mask_does_in_sdpa(syncs, mask, reads):
    q, k, v = normal_inputs(6, 6, batch=2, heads=3)
    for _ in range(9):  # layers, each with a view of its own
        seen = masks.padding(mask[...], 2)
    out = seen.applied_to(reference.attention(q, k, v, key_mask=seen.keys)[0])
    assert relative_error(out, sdpa(q, k, v, mask)) < 1e-12 and len(syncs) == reads


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(torch.ones(6, 6).bool().tril(), id="causal"),
        pytest.param(torch.cat([BY_KEY, ~BY_KEY], 1), id="by head"),
        pytest.param(additive(BY_KEY, -5), id="a bias"),
        pytest.param(additive(BY_KEY, torch.nan), id="NaN"),
        pytest.param(BY_KEY.bfloat16(), id="ones and zeros, which are added"),
        pytest.param(additive(torch.zeros_like(BY_KEY), -10000), id="a shift of every score"),
        pytest.param(additive(SQUARE, -10000), id="a shift of some rows"),
        pytest.param(BY_KEY.int(), id="integers, which SDPA refuses"),
        pytest.param(BY_KEY.repeat(2, 1, 1, 1), id="another batch"),
    ],
)
def test_any_other_mask_is_not_padding(mask):
    assert masks.padding(mask, 2) is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_masks_made_in_every_layer_soon_cost_no_sync(syncs, mode):
    with mode():
        found = [masks.padding(additive(BY_KEY), 2) for _ in range(40)]
        assert len(syncs) == masks._MOST_UNSHARED and found[-1] is None
        shared = additive(BY_KEY)
        assert [masks.padding(shared, 2) is None for _ in range(3)] == [True, False, False]
    assert len(syncs) == masks._MOST_UNSHARED + 1


def test_a_mask_that_changes_is_read_again():
    mask = additive(BY_KEY)
    assert masks.padding(mask, 2)
    mask[0, 0, 0, 0] = 1
    assert masks.padding(mask, 2) is None


def test_a_mask_that_each_layer_makes_from_one_source_is_read_once(syncs):
    source = additive(BY_KEY)
    assert all(masks.padding(source.repeat(1, 3, 1, 1), 2, source) for _ in range(9))
    assert len(syncs) == 1
    source[0, 0, 0, 0] = 1
    assert masks.padding(source.repeat(1, 3, 1, 1), 2, source) is None


def test_a_square_bias_becomes_channels_of_q_and_k():
    q, k, v = normal_inputs(6, 6, batch=2, heads=3)
    wide = masks.with_square_bias(q, k, bias := SQUARE.bfloat16(), 0.11)
    out, _ = reference.attention(*wide, v, 0.11)
    assert wide[0].shape[-1] == 192 and relative_error(out, sdpa(q, k, v, bias, 0.11)) < 1e-4
