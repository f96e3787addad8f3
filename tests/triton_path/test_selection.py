"""What the path declines, what it leaves to SDPA, and when Hopper falls back."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch

import wavepair
from tests.support.reference import attention, normal_inputs, relative_error
from tests.triton_path import offline
from wavepair.api.request import Request
from wavepair.core.devices import Chip
from wavepair.dispatch import dispatcher
from wavepair.dispatch.choice import Baseline
from wavepair.paths import triton as path
from wavepair.paths.triton import kernels, launch


def choice(arch, len_q=4096, len_k=4096, dim=128, dtype=torch.bfloat16, baseline=None, **options):
    q, k = (torch.empty(1, n, 8, dim, dtype=dtype, device="meta") for n in (len_q, len_k))
    call = Request(q, k, k, **options).describe()._replace(chip=Chip(arch, 132))
    return dispatcher.explain(call, None, baseline)


@pytest.mark.parametrize(
    ("arch", "options", "reason"),
    [
        ("cpu", {}, "needs a GPU"),
        ("sm_75", {}, "older than sm_80"),
        ("gfx906", {}, "no matrix instructions"),
        ("sm_90", {"dim": 384}, "up to 256"),
        ("sm_90", {"dim": 72}, "multiples of 16"),
        ("sm_90", {"dtype": torch.float32}, "torch.float32"),
        ("sm_90", {"dropout_p": 0.1}, "dropout_p"),
        ("sm_90", {"dim": 64}, "torch is faster"),
        ("sm_80", {}, "torch is faster"),
        ("sm_90", {"len_q": 1}, "torch is faster"),
        ("sm_90", {"len_k": 77}, "torch is faster"),
        ("sm_90", {"len_q": 256, "len_k": 256, "causal": True}, "torch is faster"),
    ],
)
def test_what_goes_to_torch(arch, options, reason):
    chosen = choice(arch, **options)
    assert chosen.path == "torch"
    assert reason in chosen.declined["triton"]


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("sm_90", {}),
        ("sm_90", {"len_k": 512}),
        ("sm_90", {"len_q": 1, "return_lse": True}),
        ("sm_90", {"len_q": 1, "causal": True}),  # SDPA would align the mask top-left
        ("sm_90", {"precision": "fp8"}),
        ("sm_80", {"softcap": 30.0}),
        ("gfx90a", {}),
    ],
)
def test_what_stays(arch, options):
    assert choice(arch, **options).path == "triton"


@pytest.fixture
def install_hopper(monkeypatch):
    """Takes a stand-in for its launcher, since the interpreter cannot load the Hopper kernel."""

    def install(launcher):
        module = launcher and SimpleNamespace(Launcher=lambda call: launcher)
        monkeypatch.delattr(path, "hopper", raising=False)
        monkeypatch.setitem(sys.modules, f"{path.__name__}.hopper", module)
        monkeypatch.setattr(kernels, "INTERPRETED", False)
        monkeypatch.setattr(kernels, "_hopper_failed", False)

    return install


class Hopper(Mock):
    name = "hopper"


@pytest.mark.parametrize(
    ("options", "served_by"),
    [
        ({"len_q": 1024, "len_k": 1024}, "framework"),
        ({"softcap": 30.0}, "framework"),  # the portable kernel
        ({"len_q": 16}, "triton"),
        ({"len_q": 2048, "len_k": 2048}, "triton"),
    ],
)
def test_what_a_plugin_hands_back(install_hopper, options, served_by):
    install_hopper(Hopper())
    assert choice("sm_90", baseline=Baseline(None), causal=True, **options).path == served_by


@pytest.mark.parametrize(
    ("asked", "options", "precision"),
    [
        ("int8", {}, "int8"),
        ("mxfp6", {}, "fp8"),
        ("int8", {"len_q": 256}, "native"),
        ("int8", {"len_k": 1024}, "native"),
        ("fp8", {"len_k": 1024}, "fp8"),
        ("fp8", {"len_k": 512}, "native"),
        ("fp8", {"len_q": 1024, "len_k": 1024, "causal": True}, "native"),
        ("fp8", {"len_q": 2048, "len_k": 2048, "causal": True}, "native"),
    ],
)
def test_hopper_quantizes_only_where_that_pays(install_hopper, asked, options, precision):
    install_hopper(Hopper())
    assert choice("sm_90", precision=asked, **options).precision == precision


def test_a_chip_without_fp8_computes_in_16_bits():
    chosen = choice("gfx90a", precision="fp8")
    assert (chosen.path, chosen.precision) == ("triton", "native")


@pytest.mark.parametrize(("dim", "dim_v"), [(16, 48), (80, 80), (112, 240)])
def test_head_dims_that_are_no_power_of_two(interpreted, dim, dim_v):
    q, k, _ = normal_inputs(20, 140, dim=dim)
    v = normal_inputs(20, 140, dim=dim_v)[2]
    assert relative_error(interpreted(q, k, v), attention(q, k, v)[0]) < 3e-3


@pytest.mark.parametrize("fault", ["import", "compile"])
def test_the_portable_kernel_stands_in_for_hopper(install_hopper, caplog, fault):
    error = launch.CompileError("no such builtin")
    install_hopper(None if fault == "import" else Hopper(side_effect=error))
    _, ((kernel, _, _),) = offline.launches("sm_90", *normal_inputs(9, 9))
    assert kernel.function.__name__ == "_attend"
    assert "using the portable Triton kernel" in caplog.text
    assert choice("sm_90", return_lse=True).kernel.startswith("portable")


@pytest.mark.parametrize("error", [ImportError, AttributeError, TypeError])
def test_the_public_launcher_stands_in_for_a_private_one_that_moved(monkeypatch, caplog, error):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_private_works", True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(launch.Kernel, "_private_launcher", Mock(side_effect=error))
    function = MagicMock()
    for _ in range(2):
        launch.Kernel(function, "variant", num_warps=2).launch(torch.device("cuda", 0), 5, 7)
    function.__getitem__.assert_called_with((5,))
    assert function[5].call_args_list == [((7, "variant"), {"num_warps": 2})] * 2
    assert launch.Kernel._private_launcher.call_count == 1
    assert caplog.text.count("using the public one") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"softmax_scale": 3e38}, "overflows"),
        ({"softmax_scale": 1e30, "softcap": 1e-30}, "beyond the range"),
        ({"softmax_scale": 1e-30, "softcap": 1e29}, "beyond the range"),
    ],
)
def test_scalars_that_the_kernels_cannot_form_are_declined(options, reason):
    assert reason in choice("sm_90", **options).declined["triton"]


def test_an_ignored_setting_is_said_once(monkeypatch, caplog):
    inputs = normal_inputs(9, 9)
    for value, precision in (("", "fp8"), ("exact", "fp8"), ("lean", "native")):
        monkeypatch.setenv("WAVEPAIR_FP8_P", value)
        offline.launches("gfx942", *inputs, precision=precision)
    assert not caplog.text
    for _ in range(2):
        offline.launches("gfx942", *inputs, precision="fp8")
    assert caplog.text.count("ignores WAVEPAIR_FP8_P=lean") == 1


@pytest.mark.parametrize(
    ("arch", "precision", "axis", "longest"),
    [("gfx942", "native", "q", 1 << 18), ("gfx942", "fp8", "k", 1 << 17),
     ("sm_80", "native", "q", 1 << 25)],
)  # fmt: skip
def test_a_grid_that_cannot_be_launched_is_declined(arch, precision, axis, longest):
    x = torch.empty(4096, 64, 128, dtype=torch.bfloat16, device="meta")
    starts = torch.empty(64 + 1, dtype=torch.int32, device="meta")
    varlen = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 1, "max_seqlen_k": 1}
    call = Request(x, x, x, precision=precision, **varlen).describe()._replace(chip=Chip(arch, 304))
    assert path.plan(call._replace(**{f"seqlen_{axis}": longest - 128})).kernel
    assert "programs in one launch" in path.plan(call._replace(**{f"seqlen_{axis}": longest}))


def test_a_paged_16_bit_cache_is_not_quantized(interpreted):
    q, k, v = normal_inputs(4, 16)
    lengths = {"cu_seqlens_q": torch.tensor([0, 4]).int(), "max_seqlen_q": 4}
    lengths |= {"cu_seqlens_k": torch.tensor([0, 16]).int(), "max_seqlen_k": 16}
    table = torch.zeros(1, 1).int()
    declined = wavepair.explain(q[0], k, v, **lengths, block_table=table, precision="fp8").declined
    assert "paged cache" in declined["triton"]


@pytest.mark.slow
def test_wavepair_works_without_triton():
    program = (
        "import os, sys; sys.modules['triton'] = None; os.environ['TRITON_INTERPRET'] = '1'; "
        "import torch, wavepair; x = torch.ones(1, 4, 1, 128).half(); "
        "print(wavepair.explain(x, x, x), wavepair.flash_attn_func(x, x, x).mean().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "not triton: Triton cannot be imported" in printed
    assert printed.endswith(" 1.0\n")
