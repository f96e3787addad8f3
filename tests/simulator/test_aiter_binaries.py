"""AITER's binaries, which are proven on hardware: their results, and faults planted in them."""

import struct

import pytest
import torch

import aiter_binaries
import aiter_operands
import cdnasim
from cdnasim import Check, matrix_shapes
from cdnasim.checks import wait_states
from cdnasim.instruction import Unit
from tests.support.reference import attention, normal_inputs, relative_error

CHIPS = ["gfx942", "gfx950"]
FILLER = struct.pack("<I", 0xBF800000)  # s_nop 0
WAIT_FOR_LDS = struct.pack("<I", 0xBF8CC07F)  # s_waitcnt lgkmcnt(0)


def error_of(arch, q, k, v, checks=Check.ALL, **options):
    launch = aiter_binaries.v3_launch(arch, q, k, v, **options)
    launch.run(checks=checks)
    exact, exact_lse = attention(q, k, v, causal=options.get("causal", False))
    assert (launch.lse - exact_lse).abs().max() < 2e-6
    return relative_error(launch.out, exact)


def damaged(arch, choose):
    """A launch of AITER's kernel with the changes that `choose` makes of a good run's counts."""
    launch = aiter_binaries.v3_launch(arch, *normal_inputs(256, 256))
    changes = choose(launch.kernel, launch.run().executed)
    launch.kernel = aiter_binaries.patched(aiter_binaries.v3_path(arch), changes)
    return launch


def remove(prefix):
    return lambda kernel, ran: {i.address: FILLER for i in ran if i.text.startswith(prefix)}


def delay_a_no_op(kernel, ran):
    """A filler would be a wait state too, so this trades places with the next instruction."""
    no_op, user = next(
        (b, c) for a, b, c in zip(ran, [*ran][1:], [*ran][2:], strict=False) if a.is_transcendental
    )
    assert no_op.text == "s_nop 0"
    return {no_op.address: kernel.code.image[user.address :][: user.size] + FILLER}


def remove_first_barrier(waves):
    return lambda kernel, ran: {
        next(i.address for i in ran if i.opcode == "s_barrier" and ran[i] == waves): FILLER
    }


# The figures are another emulator's, on other normal inputs; seeds move them by about 2%.
@pytest.mark.parametrize(
    ("arch", "rounding", "keys", "expected"),
    [
        ("gfx942", "rtne", 256, 2.15e-3),
        ("gfx942", "rtne", 512, 2.24e-3),
        ("gfx942", "rtna", 512, 2.24e-3),
        ("gfx942", "rtz", 512, 5.8e-3),
        ("gfx950", "rtne", 256, 2.17e-3),
        ("gfx950", "rtne", 512, 2.24e-3),
    ],
)
def test_bf16_error(arch, rounding, keys, expected):
    error = error_of(arch, *normal_inputs(256, keys), rounding=rounding)
    assert error == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("arch", CHIPS)
def test_ragged_batch_with_grouped_heads(arch):
    assert error_of(arch, *normal_inputs(300, 333, batch=2, heads=4, kv_heads=2)) < 2.3e-3


@pytest.mark.parametrize("arch", CHIPS)
def test_latent_head_dims(arch):
    """On gfx950 only latency orders a load to LDS after another wave's read.

    In the wheel's binary it also stands in for one wait on an LDS read.
    """
    if not aiter_binaries.find(aiter_binaries.v3_path(arch, latent=True)):
        pytest.skip("this AITER has no binary for head dims 192/128; set AITER_DIR")
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, 1, d).bfloat16() for n, d in ((256, 192), (256, 192), (256, 128)))
    checks = Check.ALL if arch == "gfx942" else Check.WAIT_STATES | Check.BARRIERS
    assert error_of(arch, q, k, v, checks) < 2.3e-3


def test_causal_on_gfx942():
    assert error_of("gfx942", *normal_inputs(600, 600), causal=True) < 2.1e-3


def test_causal_on_gfx950_starts_its_second_tile_with_loads_in_flight():
    inputs = normal_inputs(600, 600)
    with pytest.raises(cdnasim.LdsRace, match=r"buffer_load.* lds`.*buffer_load.* lds`"):
        error_of("gfx950", *inputs, causal=True)
    assert error_of("gfx950", *inputs, Check.ALL & ~Check.LDS_RACES, causal=True) < 2.1e-3


@pytest.mark.slow
def test_a_head_of_2048_by_2048():
    assert error_of("gfx942", *normal_inputs(2048, 2048)) < 2.3e-3


def fp8_launch(arch, keys):
    if not aiter_binaries.find(aiter_binaries.v3_path(arch, "fp8")):
        pytest.skip("AITER's wheel has no FP8 binary; set AITER_DIR to a checkout")
    dtype = torch.float8_e4m3fn if arch == "gfx950" else torch.float8_e4m3fnuz
    inputs = normal_inputs(256, keys, dtype=torch.float32)
    descales = [x.abs().max().reshape(1) / torch.finfo(dtype).max for x in inputs]
    narrow = [(x / descale).to(dtype) for x, descale in zip(inputs, descales, strict=True)]
    exact, _ = attention(*(x.double() * d for x, d in zip(narrow, descales, strict=True)))
    return aiter_binaries.v3_launch(arch, *narrow, descales=tuple(descales)), exact


@pytest.mark.parametrize(("keys", "expected"), [(256, 2.25e-2), (512, 2.43e-2)])
@pytest.mark.parametrize("arch", CHIPS)
def test_fp8_error(arch, keys, expected):
    launch, exact = fp8_launch(arch, keys)
    launch.run(checks=Check.ALL if arch == "gfx942" else Check.WAIT_STATES | Check.BARRIERS)
    assert relative_error(launch.out, exact) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("descale", [1, 0.5])
def test_causal_fp8_on_gfx942_descales_its_second_tile_twice(descale):
    """It loads the softmax scale once, and each tile multiplies it by the descales in place."""
    if not aiter_binaries.find(aiter_binaries.v3_path("gfx942", "fp8", causal=True)):
        pytest.skip("AITER's wheel has no FP8 binary; set AITER_DIR to a checkout")
    q, k, v = (x.to(torch.float8_e4m3fnuz) for x in normal_inputs(512, 512))
    descales = torch.full([1], descale, dtype=torch.float32), torch.ones(1), torch.ones(1)
    launch = aiter_binaries.v3_launch("gfx942", q, k, v, causal=True, descales=descales)
    launch.run()
    applied = torch.tensor([descale, descale**2]).repeat_interleave(256)[:, None, None]
    exact, _ = attention(q.float() * applied, k.float(), v.float(), causal=True)
    assert relative_error(launch.out, exact) < 0.03


def test_fp8_on_gfx950_has_an_empty_wait_and_reloads_lds_without_a_barrier():
    launch, _ = fp8_launch("gfx950", 512)
    with pytest.raises(cdnasim.MissingWaitCount, match="ds_read_b64_tr_b8"):
        launch.run(checks=Check.WAIT_COUNTS)
    loose = [i for i in launch.kernel.instructions() if i.text == "s_waitcnt lgkmcnt(8)"]
    path = aiter_binaries.v3_path("gfx950", "fp8")
    launch.kernel = aiter_binaries.patched(path, {i.address: WAIT_FOR_LDS for i in loose})
    launch.run(checks=Check.ALL & ~Check.LDS_RACES)
    with pytest.raises(cdnasim.LdsRace, match=r"ds_read_b64_tr_b8.*buffer_load.* lds`"):
        launch.run(checks=Check.LDS_RACES)


def a_format(instruction):
    return instruction.unit is Unit.MATRIX and matrix_shapes.shape(instruction).a_format


@pytest.fixture
def wait_states_after(monkeypatch):
    """Keeps only the rules that start at a product of one format."""
    rules = wait_states._rules

    def keep(name):
        def some(arch, first, second):
            return rules(arch, first, second) if a_format(first) == name else ()

        monkeypatch.setattr(wait_states, "_rules", some)

    yield keep
    wait_states._check.cache_clear()


# Against the quantized inputs' own attention, so the error is that of an 8-bit P. On gfx950 these
# leave out waits, barriers and wait states that the manuals ask for, though none after Q K.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "recipe", "qk", "limit"),
    [
        ("gfx942", "i8fp8", "i8", 0.025),
        ("gfx950", "i8fp8", "i8", 0.035),
        ("gfx950", "mxfp6", "fp6", 0.04),
        ("gfx950", "mxfp4", "fp4", 0.04),
    ],
)
def test_v4_in_int8_and_mx_formats(arch, recipe, qk, limit, wait_states_after):
    if not aiter_binaries.find(aiter_binaries.v4_path(recipe, arch)):
        pytest.skip("AITER's wheel has no v4 binary; set AITER_DIR to a checkout")
    q, k, v = normal_inputs(256, 512, heads=2, kv_heads=2, dtype=torch.float32)
    sizes = 2.0 ** torch.randint(-1, 2, (512, 2, 4), generator=torch.Generator().manual_seed(0))
    # Each block gets a scale of its own. The scores stay mild, since v4 flushes a small P to zero.
    q, k = q / 2, k * sizes.repeat_interleave(32, -1)
    tensors, descales, values = aiter_operands.quantize(recipe, arch, q, k, v)
    launch = aiter_binaries.v4_launch(recipe, *tensors, descales, arch)
    if arch == "gfx950":
        wait_states_after(qk)
    ran = launch.run(checks=Check.ALL if arch == "gfx942" else Check.BARRIERS | Check.WAIT_STATES)
    assert qk in map(a_format, ran.executed)
    assert relative_error(launch.out, attention(*values)[0]) < limit


@pytest.mark.parametrize("arch", CHIPS)
def test_aiter_takes_slack(arch):
    with pytest.raises(cdnasim.MissingWaitState):
        aiter_binaries.v3_launch(arch, *normal_inputs(256, 256)).run(checks=Check.STRICT)


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (remove("s_waitcnt vmcnt"), (cdnasim.MissingWaitCount, cdnasim.LdsRace)),
        (remove("s_waitcnt lgkmcnt"), cdnasim.MissingWaitCount),
        (delay_a_no_op, cdnasim.MissingWaitState),
    ],
)
def test_removed_waits_are_seen_only_by_the_checks(arch, damage, fault):
    launch = damaged(arch, damage)
    with pytest.raises(fault):
        launch.run()
    launch.out.fill_(torch.nan)
    launch.run(checks=Check.NONE)
    assert relative_error(launch.out, attention(*launch.inputs)[0]) < 2.3e-3


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize(("waves", "fault"), [(8, cdnasim.LdsRace), (4, cdnasim.BarrierMismatch)])
def test_a_removed_barrier(arch, waves, fault):
    launch = damaged(arch, remove_first_barrier(waves))
    with pytest.raises(fault):
        launch.run(checks=Check.LDS_RACES if waves == 8 else Check.BARRIERS)


@pytest.mark.parametrize("arch", CHIPS)
def test_a_buffer_one_row_short(arch):
    q, k, v = normal_inputs(256, 256)
    launch = aiter_binaries.v3_launch(arch, q, k, v)
    launch.inputs = q, k, v[:, :-1]
    with pytest.raises(cdnasim.OutOfBounds, match="buffer_load"):
        launch.run()


@pytest.mark.parametrize("arch", CHIPS)
def test_poison_does_not_reach_the_result(arch):
    first, second = (aiter_binaries.v3_launch(arch, *normal_inputs(70, 99)) for _ in range(2))
    first.run()
    second.run(poison=0x4B3C2D1E)
    assert torch.equal(first.out, second.out)
