"""The check before a kernel's first use, and the settings that are checked with it."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import wavepair
from tests.cli import sabotage
from tests.support.reference import attention, normal_inputs, relative_error
from wavepair import paths
from wavepair.api.request import Request
from wavepair.core import settings
from wavepair.core.call import Result
from wavepair.dispatch import dispatcher, self_check
from wavepair.paths import torch as torch_path
from wavepair.paths.hip import manifest
from wavepair.paths.hip.planner import HipPlan


@pytest.fixture(autouse=True)
def nothing_checked_yet(fresh_process, monkeypatch):
    monkeypatch.delenv("WAVEPAIR_SELF_CHECK")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_disabled", {})


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def install(simulated, monkeypatch, tmp_path):
    """Call it with a code object to put in the shipped one's place."""

    def replace(image):
        (tmp_path / sabotage.SHIPPED.name).write_bytes(image)
        monkeypatch.setattr(manifest, "FOLDER", tmp_path)

    return replace


@pytest.fixture
def hip_runs(simulated, monkeypatch):
    """The calls that reach the HIP path, which torch computes so that they take no time."""
    calls = []

    def run(call, operands):
        calls.append(call)
        return torch_path.run(call, operands)

    monkeypatch.setattr(HipPlan, "run", lambda plan, operands: run(plan.call, operands))
    return calls


def assert_right(inputs, **options):
    out = wavepair.flash_attn_func(*inputs, **options)
    assert relative_error(out, attention(*inputs, **options)[0]) < 4e-3


def test_the_shipped_kernel_passes_and_leaves_no_trace(simulated, served_by, caplog):
    inputs, generator_state = normal_inputs(20, 30), torch.get_rng_state()
    with served_by(hip=1), torch.autocast("cpu"), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        wavepair.flash_attn_func(*inputs)
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert len(self_check._passed) == 1 and not caplog.messages
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: sabotage.without_exponentials(x, "attention_rtne"), "error of its output"),
        (lambda x: sabotage.without_exponentials(x, "combine_rtne"), "error of its output"),
        (lambda x: sabotage.ending_at_once(x, "attention_rtne"), "error of its output is nan"),
        (lambda x: x[:40], "did not load"),
    ],
    ids=["wrong", "wrong combine", "writes nothing", "unloadable"],
)
def test_a_bad_kernel_is_disabled_and_the_next_path_answers(
    install, served_by, caplog, damage, message
):
    install(damage(sabotage.SHIPPED.read_bytes()))
    inputs = normal_inputs(20, 30)
    with served_by(torch=2):
        assert_right(inputs)
        assert_right(inputs, causal=True)
    (alarm,) = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert "SELF-CHECK FAILED" in alarm and sabotage.NAME in alarm and message in alarm
    assert "failed its self-check" in wavepair.explain(*inputs).declined["hip"]


def test_unchecked_the_wrong_kernel_would_have_answered(install, served_by, monkeypatch):
    install(sabotage.without_exponentials(sabotage.SHIPPED.read_bytes(), "attention_rtne"))
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "off")
    with served_by(hip=1), pytest.raises(AssertionError):
        assert_right(normal_inputs(20, 30))


def test_a_forced_path_raises(install, served_by, monkeypatch):
    install(b"")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    for _ in range(2):
        with served_by(), pytest.raises(wavepair.UnsupportedCallError, match="its self-check"):
            wavepair.flash_attn_func(*normal_inputs(4, 4))


def test_a_variant_is_checked_once_whatever_the_sizes(hip_runs):
    problems = [normal_inputs(n, 2 * n, batch=n, heads=n) for n in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_right, problems))
    assert len(hip_runs) == 2 + 3
    wavepair.flash_attn_func(*problems[0], softmax_scale=0.5)
    assert len(hip_runs) == 2 + 4
    wavepair.flash_attn_func(*problems[0], rounding="rtz")
    assert len(hip_runs) == 4 + 5


def test_packed_batches_share_one_check(hip_runs):
    for tokens in (3, 5):
        x, lengths = normal_inputs(tokens, tokens)[0][0], torch.tensor([0, tokens]).int()
        wavepair.flash_attn_varlen_func(x, x, x, lengths, lengths, tokens, tokens)
    assert len(hip_runs) == 2 + 2


def test_a_repeated_call_does_no_checking_at_all(hip_runs, monkeypatch, served_by):
    inputs = normal_inputs(4, 4)
    wavepair.flash_attn_func(*inputs)
    monkeypatch.setattr(dispatcher, "self_check", None)
    monkeypatch.setattr(settings, "check", None)
    with served_by(hip=1):
        wavepair.flash_attn_func(*inputs)


def test_each_device_is_checked(hip_runs):
    call = Request(*normal_inputs(4, 4)).describe()
    self_check.run("hip", call, torch.device("cpu", 0))
    assert not self_check.is_due("hip", call, torch.device("cpu", 0))
    assert self_check.is_due("hip", call, torch.device("cpu", 1))


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        ("output", lambda out, lse: out.mul_(1.02)),
        ("worst row", lambda out, lse: out[-1, 20, 1].mul_(1.05)),
        ("LSE", lambda out, lse: lse[0, 1, 7].add_(0.05)),
    ],
)
def test_a_small_fault_withdraws_the_kernel_from_earlier_calls_too(
    hip_runs, monkeypatch, served_by, caplog, part, spoil
):
    inputs = normal_inputs(4, 4)
    with served_by(hip=1):
        wavepair.flash_attn_func(*inputs)

    def run(call, operands):
        result = torch_path.run(call, operands)
        spoil(*result)
        return result

    monkeypatch.setattr(HipPlan, "run", lambda plan, operands: run(plan.call, operands))
    with served_by(torch=2):
        wavepair.flash_attn_func(*inputs, return_lse=True)
        wavepair.flash_attn_func(*inputs)
    assert f"the error of its {part} is" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_check_serves_its_call(hip_runs):
    def child():
        assert_right(normal_inputs(4, 4))
        assert len(hip_runs) == 2 + 1

    process = multiprocessing.get_context("fork").Process(target=child)
    with self_check._lock:  # as another thread would hold it
        process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_running_out_of_memory_condemns_no_kernel(simulated, monkeypatch):
    def run(call, operands):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(HipPlan, "run", lambda plan, operands: run(plan.call, operands))
    with pytest.raises(torch.OutOfMemoryError):
        wavepair.flash_attn_func(*normal_inputs(4, 4))
    assert wavepair.explain(*normal_inputs(4, 4)).path == "hip"


def test_a_capture_passes_over_an_unchecked_kernel(hip_runs, monkeypatch, served_by, caplog):
    inputs = normal_inputs(4, 4)
    for capturing, path in ((True, "torch"), (False, "hip"), (True, "hip")):
        monkeypatch.setattr(self_check, "is_capturing", lambda device, now=capturing: now)
        with served_by(**{path: 1}):
            assert_right(inputs)
    assert len(hip_runs) == 2 + 2 and "make one such call before capturing" in caplog.text


@pytest.mark.parametrize("forced", [True, False])
def test_a_capture_with_no_other_choice_takes_it_and_says_so(hip_runs, monkeypatch, caplog, forced):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip" if forced else "")
    q, starts = normal_inputs(4, 4)[0][0], torch.tensor([0, 4], dtype=torch.int32)
    with monkeypatch.context() as capture:
        capture.setattr(self_check, "is_capturing", lambda device: True)
        wavepair.flash_attn_varlen_func(q, q, q, starts, starts, 4, 4)
    assert len(hip_runs) == 1 and "capturing an unchecked hip kernel" in caplog.text
    wavepair.flash_attn_varlen_func(q, q, q, starts, starts, 4, 4)
    assert len(hip_runs) == 2 + 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("WAVEPAIR_PAHT", "hip", "WAVEPAIR_PAHT is not a setting; did you mean WAVEPAIR_PATH"),
        ("wavepair_path", "hip", "wavepair_path is not a setting; did you mean WAVEPAIR_PATH"),
        ("WAVEPAIR_QQQQQQQQQQ", "1", "expected one of: .*WAVEPAIR_SIMULATE"),
        ("WAVEPAIR_SELF_CHECK", "never", "WAVEPAIR_SELF_CHECK='never' is not one of: on, off"),
    ],
)
def test_a_misspelt_setting_is_named(monkeypatch, served_by, name, value, message):
    monkeypatch.setenv(name, value)
    for function in (wavepair.flash_attn_func, wavepair.explain):
        with served_by(), pytest.raises(ValueError, match=message):
            function(*normal_inputs(4, 4))


def test_the_variables_of_a_kubernetes_service_are_not_settings(monkeypatch, served_by):
    for name in ("SERVICE_HOST", "LLM_SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP_ADDR"):
        monkeypatch.setenv(f"WAVEPAIR_{name}", "1")
    with served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(4, 4, dtype=torch.float32))


@pytest.fixture
def own_path():
    """The path of our best kernel for this GPU, and inputs for it."""
    inputs = normal_inputs(200, 300, heads=2, device="cuda")
    call = Request(*inputs).describe()
    name = next((n for n in ("hip", "triton") if not isinstance(paths.plan(n, call), str)), None)
    if name is None:
        pytest.skip("none of our kernels runs on this GPU")
    return name, inputs


@pytest.mark.gpu
def test_on_a_gpu_the_check_leaves_no_trace(own_path, monkeypatch, served_by):
    name, inputs = own_path
    monkeypatch.setenv("WAVEPAIR_PATH", name)
    side, generator_state = torch.cuda.Stream(), torch.cuda.get_rng_state()
    torch.cuda.synchronize()
    allocated = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with served_by(**{name: 1}), torch.cuda.stream(side), torch.autocast("cuda"):
            wavepair.flash_attn_func(*inputs)
            assert torch.cuda.current_stream() == side and torch.is_autocast_enabled("cuda")
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(self_check._passed) == 1 and torch.cuda.memory_allocated() <= allocated
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)


@pytest.mark.gpu
def test_on_a_gpu_a_wrong_kernel_is_disabled(own_path, monkeypatch, caplog):
    name, inputs = own_path
    plan = type(paths.plan(name, Request(*inputs).describe()))
    right = plan.run
    monkeypatch.setattr(plan, "run", lambda *both: Result(right(*both).out.roll(1, -1), None))
    monkeypatch.setattr("wavepair.dispatch.routing.rules", list)
    before = wavepair.stats().get(name)
    assert_right(inputs)
    assert wavepair.stats().get(name) == before and "SELF-CHECK FAILED" in caplog.text


@pytest.mark.gpu
def test_on_a_gpu_a_first_call_can_be_captured(own_path, monkeypatch, served_by, caplog):
    name, inputs = own_path
    monkeypatch.setenv("WAVEPAIR_PATH", name)
    graph = torch.cuda.CUDAGraph()
    with served_by(**{name: 1}), torch.cuda.graph(graph):
        out = wavepair.flash_attn_func(*inputs)
    graph.replay()
    assert relative_error(out, attention(*inputs)[0]) < 4e-3
    assert not self_check._passed and "capturing an unchecked" in caplog.text
