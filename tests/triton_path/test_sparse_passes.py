"""The passes before Hopper's sparse attention, beside the PyTorch form of the method."""

import math

import pytest
import torch

from tests.support import sparse
from tests.support.reference import relative_error
from wavepair import paths
from wavepair.api.request import Request
from wavepair.core import sparse_method
from wavepair.core.devices import Chip
from wavepair.core.plan import FunctionPlan
from wavepair.dispatch import accuracy, routing, samples, self_check
from wavepair.paths import triton
from wavepair.paths.triton import arguments
from wavepair.paths.triton.sparse import Selector

TILING = sparse_method.Tiling(128, 128, 4, 32)


def described(inputs, density):
    request = Request(*inputs, density=density)
    call = request.describe()
    return call, arguments.problem(call, request.operands(call, None))


def spread(points):
    return sum((x - x.mean(1, keepdim=True)).square().sum() for x in points.split(128, 1))


def test_they_order_and_choose_as_well_as_pytorch_does(device):
    inputs = [x.to(device) for x in sparse.clustered(900, 1500, heads=2)]
    call, problem = described(inputs, 0.4)
    lists, k_copy, v_copy = Selector(call, copies=True)(problem, *inputs)
    ours = lists.selection(call, 0)
    for order in (*ours.q_order, *ours.k_order):
        assert order.sort().values.tolist() == list(range(len(order)))
    q, k, v = (x[0].transpose(0, 1).float() for x in inputs)
    ordered = list(map(sparse_method.ordered, (q, k, v), (ours.q_order, *[ours.k_order] * 2)))
    for x, copy in zip(ordered[1:], (k_copy, v_copy), strict=True):
        assert torch.equal(copy[0, 128:1628, 0].float(), x[0])
        assert relative_error(copy[0, :11, 0], x[0, :1408].view(11, 128, -1).mean(1)) < 4e-3

    errors = sparse_method.expected_errors(ordered[0] * call.scale, *ordered[1:], TILING)
    assert ours.exact.sum() == math.ceil(0.4 * errors.numel())
    assert (ours.exact != sparse_method.choose(errors, 0.4)).sum() <= 2  # one near tie
    theirs = sparse_method.select(q, k, v, call.scale, 0.4, TILING)
    assert len({*ours.k_order[0, :128].tolist()} & {*theirs.k_order[0, :128].tolist()}) > 110
    # One swap changes every later split, so two orders agree only in how tight their groups are.
    for points, *orders in zip(sparse_method.features(q, k), ours[:2], theirs[:2], strict=True):
        our_spread, their_spread = (spread(sparse_method.ordered(points, x)) for x in orders)
        assert our_spread < 1.1 * their_spread < 0.95 * spread(points)


@pytest.mark.parametrize("levels", [1, 3, 0x7F00], ids="{} values".format)
def test_the_lists_hold_what_a_stable_sort_would_choose(device, levels):
    shapes = (2, 3 * 128, 2, 1), *[(2, 300 * 128, 2, 1)] * 2
    call, problem = described([torch.empty(x, device=device) for x in shapes], 0.2)
    generator = torch.Generator().manual_seed(0)
    errors = torch.randint(levels, (2, 2, 3, 300), dtype=torch.int16, generator=generator)
    order = torch.zeros(4 * 303 * 128, dtype=torch.int32, device=device)
    lists = Selector(call, copies=False)._list(
        problem, errors.flatten().to(device, copy=True), order
    )
    exact = torch.stack([lists.selection(call, at).exact.cpu() for at in range(2)])
    assert torch.equal(exact, torch.stack([sparse_method.choose(x.float(), 0.2) for x in errors]))
    key = torch.arange(300)
    words = lists.seen.cpu().view(2, 2, 3, -1)[..., key // 128 * 4 + key % 8 // 2]
    assert torch.equal(words >> key % 128 // 8 * 2 + key % 2 & 1 == 1, ~exact)
    assert lists.queue.sort().values.tolist() == list(range(12))
    assert (lists.lengths[lists.queue[:3].long()].diff() <= 0).all()


@pytest.mark.parametrize("heads", [1, 3, 4])
def test_rounding_the_means_to_fp8_leaves_the_self_check_a_margin(heads):
    call = described(sparse.clustered(9, 9, heads), 0.25)[0].with_precision("fp8")
    trial = self_check.trials(triton, call._replace(chip=Chip("sm_90", 132)))[1]
    q, k, v = (x[0].transpose(0, 1).float() for x in samples.hostile(trial)[:3])
    _, k_order, exact = sparse_method.select(q, k, v, trial.scale, trial.density, TILING)
    assert not exact[..., 1:3].any()
    v = sparse_method.ordered(v, k_order)
    means = v[:, 128:384].unflatten(1, (2, 128)).mean(2)
    dense = v.mean(1)[None]
    out = dense + 128 / v.shape[1] * (means.to(torch.float8_e4m3fn).float() - means).sum(1)
    assert accuracy.gain_error(out, dense) < self_check.limits(trial).gain / 2


@pytest.mark.parametrize(("arch", "dim"), [("gfx942", 128), ("sm_80", 128), ("sm_90", 64)])
def test_the_portable_kernel_never_takes_a_sparse_call(arch, dim):
    call, _ = described([torch.empty(1, 9, 1, dim).bfloat16()] * 3, 0.5)
    assert "only the Hopper kernel" in paths.plan("triton", call._replace(chip=Chip(arch, 100)))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "asked", "served"),
    [
        *((12, 16384, 16384, 0.25, 0.25), (3, 16384, 16384, 0.25, 1), (12, 16384, 16384, 0.9, 1)),
        *((40, 75600, 512, 0.25, 1), (40, 512, 75600, 0.25, 1)),
    ],
)
def test_hopper_runs_dense_what_would_not_gain(heads, queries, keys, asked, served):
    q, k = (torch.empty(1, n, heads, 128, dtype=torch.bfloat16) for n in (queries, keys))
    call = described((q, k, k), asked)[0]._replace(chip=Chip("sm_90", 132))
    plan = FunctionPlan("hopper", None)
    assert (routing.why_leave("triton", "dense", call, plan) is None) == (served < 1)
