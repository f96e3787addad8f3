"""What each head dim and option costs on the HIP kernels, in error and in work."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import wavepair
from cdnasim.instruction import Unit
from tests.hip.calls import ATTENTION, MI300X, MI355X, call, dtype_of, each
from tests.support.launches import planned
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair.paths.hip import manifest, simulated

CHIPS = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
DENSE_16BIT = [
    x
    for x in ATTENTION
    if x.pv != "fp8" and "causal" in x.features and x.rounding == "nearest_even"
]


def run(*inputs, **options):
    """The names of the kernels, what they executed, and the output."""
    launches, (out, _) = planned(*inputs, **options)
    executed = sum((simulated.simulate(x).executed for x in launches), Counter())
    return [x.kernel for x in launches], executed, out


def products(executed):
    return sum(n for instruction, n in executed.items() if instruction.unit is Unit.MATRIX)


@each(DENSE_16BIT)
def test_the_error_is_that_of_pytorchs_attention(kernel, compute_units):
    compute_units(1, kernel.code_object.arch)
    q, k, v = normal_inputs(96, 260, dim=kernel.head_dim, dtype=dtype_of(kernel, kernel.qk))
    v = v[..., : kernel.head_dim_v]
    options = {"key_mask": torch.ones(1, 260, dtype=torch.bool)} if kernel.paged else {}
    names, _, out = run(q, k, v, **options)
    assert names[-1] == kernel.name
    # Its fused kernel rounds P to 16 bits, as a GPU's does, but needs a V as wide as K.
    wide = F.pad(v, (0, kernel.head_dim - kernel.head_dim_v))
    theirs = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, wide)))
    theirs, exact = theirs.transpose(1, 2)[..., : kernel.head_dim_v], attention(q, k, v)[0]
    assert relative_error(out, exact) <= 1.1 * relative_error(theirs, exact)


@CHIPS
@pytest.mark.parametrize(("dim", "dim_v"), [(8, 8), (80, 80), (96, 64), (136, 128), (200, 248)])
def test_a_narrow_head_is_read_and_written_in_place(compute_units, arch, dim, dim_v):
    """Its neighbours in memory are NaN, and stay so."""
    compute_units(1, arch)
    q, k, v = normal_inputs(40, 70, dim=max(dim, dim_v))
    given = q[..., :dim], k[..., :dim], v[..., :dim_v], q[..., :dim_v]
    rooms = [x.new_full((*x.shape[:-1], 272), torch.nan) for x in given]
    views = [room[..., 8 : 8 + x.shape[-1]].copy_(x) for room, x in zip(rooms, given, strict=True)]
    launches, _ = planned(*views[:3], out=views[3])
    assert [x.data_ptr() for x in launches[0].reads] == [x.data_ptr() for x in views[:3]]
    out = run(*views[:3])[2]
    assert relative_error(out, attention(*given[:3])[0]) < 3e-3
    views[3].fill_(torch.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAVEPAIR_PATH", "hip")
        wavepair.flash_attn_func(*views[:3], out=views[3])
    assert torch.equal(views[3], out) and rooms[3].isfinite().sum() == out.numel()


@pytest.mark.parametrize("chip", [MI300X, MI355X], ids=lambda x: x.arch)
def test_a_head_takes_the_narrowest_kernel_that_holds_it(chip):
    def chosen(dim, dim_v):
        found = manifest.select(call(chip, 1, 1, 9, head_dim=dim, head_dim_v=dim_v))
        return found if isinstance(found, str) else found.attention.head_dim

    asked = (40, 40), (72, 72), (64, 128), (160, 128), (160, 160)
    assert [chosen(*dims) for dims in asked] == [64, 128, 128, 192, 256]
    assert "head dims 68/68" in chosen(68, 68) and "head dims 264/264" in chosen(264, 264)


@CHIPS
def test_hidden_keys_are_not_multiplied(compute_units, arch):
    compute_units(1, arch)
    q, k, v = normal_inputs(64, 1024)
    short = products(run(q, k[:, :128], v[:, :128])[1])
    key = torch.arange(1024)[None]
    assert products(run(q, k, v, key_mask=key < 128)[1]) == short
    assert products(run(q, k, v, key_mask=key % 8 == 0)[1]) == short
    assert products(run(q, k, v, window_size=(64, 0))[1]) <= short
