"""Our subclasses of vLLM's real builders and implementations, with AITER stood in for."""

import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from aiter.ops import mha
from vllm.config import AttentionConfig, VllmConfig
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

import wavepair
from tests.plugins import batches
from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import relative_error
from wavepair.plugins import hosting
from wavepair.plugins import vllm as plugin
from wavepair.plugins.vllm import latent, on_aiter, on_triton

BF16_ROUNDING = 4e-3
FP8_ERROR = 0.08
FP8_PATH = "hip"
SCALE = 0.11
BLOCK = 16
both_hosts = pytest.mark.parametrize("host", [on_aiter, on_triton], ids=["aiter", "triton"])


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    mha.calls.clear()


def metadata(backend, batch):
    dim = batch.q.shape[-1]
    config = VllmConfig()
    sizes = {"get_num_attention_heads": 2, "get_num_kv_heads": 1, "get_head_size": dim}
    config.model_config = mock.Mock(
        dtype=torch.bfloat16,
        rswa_window=None,
        **{f"{name}.return_value": n for name, n in sizes.items()},
    )
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=dim, dtype=torch.bfloat16)
    pages = [slots[::BLOCK] // BLOCK for slots in batch.slots]
    common = CommonAttentionMetadata(
        query_start_loc=starts(batch.new),
        query_start_loc_cpu=starts(batch.new),
        seq_lens=starts(batch.lengths).diff(),
        seq_lens_cpu_upper_bound=starts(batch.lengths).diff(),
        num_reqs=len(batch.new),
        num_actual_tokens=sum(batch.new),
        max_query_len=max(batch.new),
        max_seq_len=max(batch.lengths),
        block_table_tensor=torch.nn.utils.rnn.pad_sequence(pages, batch_first=True).int(),
        slot_mapping=torch.cat([s[-n:] for s, n in zip(batch.slots, batch.new, strict=True)]),
    )
    return backend.get_builder_cls()(spec, [], config, torch.device("cpu")).build(0, common)


def attend(backend, batch, descales=(1, 1), **options):
    """As vLLM calls a layer, with three rows of padding after the batch."""
    options = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"} | options
    impl = backend.get_impl_cls()(2, batch.q.shape[-1], SCALE, 1, **options)
    k_scale, v_scale = torch.tensor(descales).float()
    layer = SimpleNamespace(layer_name="model.layers.3.attn", _k_scale=k_scale, _v_scale=v_scale)
    cache = torch.cat([batch.pool_k / k_scale, batch.pool_v / v_scale], -1)
    if options["kv_cache_dtype"] == "fp8":
        cache = cache.to(torch.float8_e4m3fn).view(torch.uint8)
    cache = cache.unflatten(0, (-1, BLOCK)).transpose(1, 2)
    q, k, v = (torch.cat([x, x[:1].expand(3, -1, -1) * torch.nan]) for x in batch[:3])
    out = torch.full_like(q, 7)
    impl.forward(layer, q, k, v, cache, metadata(backend, batch), output=out)
    assert (out[-3:] == 7).all()
    return out[:-3]


@both_hosts
@pytest.mark.parametrize(
    ("cached", "new", "calls"),
    [
        ([0, 0], [70, 9], {"hip": 1}),
        ([40, 5, 171, 0], [1, 1, 2, 33], {"hip": 1}),  # decodes, an extend, a prefill
        ([40, 0], [1, 33], {"hip": 1}),
        ([40, 5], [1, 1], {}),
    ],
)
def test_prefills_are_ours_and_decodes_the_hosts(served_by, host, cached, new, calls):
    batch = batches.batch(cached, new, BLOCK)
    with served_by(**calls):
        out = attend(host.WavepairBackend, batch)
    for ours, exact in zip(out.split(new), batch.exact(SCALE).split(new), strict=True):
        assert relative_error(ours, exact) < BF16_ROUNDING


@both_hosts
@pytest.mark.parametrize(
    ("dim", "options", "exact"), [(64, {}, {}), (128, {"sliding_window": 4}, {"window": (3, 0)})]
)
def test_the_host_keeps_what_our_kernel_lacks(served_by, host, dim, options, exact):
    batch = batches.batch([0, 0], [20, 9], BLOCK, dim)
    with served_by(framework=1):
        out = attend(host.WavepairBackend, batch, **options)
    assert relative_error(out, batch.exact(SCALE, **exact)) < BF16_ROUNDING


@both_hosts
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sinks": torch.zeros(2)}, "sinks"),
        ({"alibi_slopes": [0.5, 0.25]}, "ALiBi"),
        ({"logits_soft_cap": 30.0}, "soft cap"),
    ],
)
def test_no_option_is_dropped(monkeypatch, host, options, named):
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match=named):
        attend(host.WavepairBackend, batches.batch([0], [9], BLOCK), **options)


def test_a_layer_that_shares_a_cache_reads_it(served_by):
    batch = batches.batch([0], [20], BLOCK)
    with served_by(hip=1):
        without_keys = batch._replace(k=batch.k * torch.nan)
        out = attend(on_aiter.WavepairBackend, without_keys, kv_sharing_target_layer_name="other")
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@both_hosts
def test_an_fp8_cache_keeps_its_descales(monkeypatch, served_by, host):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", FP8_PATH)
    batch = batches.batch([256], [44], BLOCK)
    with served_by(**{FP8_PATH: 1}):
        out = attend(host.WavepairFp8Backend, batch, (0.25, 0.5), kv_cache_dtype="fp8")
    assert relative_error(out, batch.exact(SCALE)) < FP8_ERROR


@both_hosts
@pytest.mark.parametrize(("setting", "expected"), [("layer=2", "8"), ("layer=3", "-")])
def test_a_chosen_layer_stays_in_16_bits(monkeypatch, precisions, host, setting, expected):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", setting)
    attend(host.WavepairFp8Backend, batches.batch([0], [3], BLOCK))
    assert precisions() == expected


def latent_prefill(backend):
    q, k, v = reference.normal_inputs(70, 70, heads=2, dim=192)
    prefill = backend(2, SCALE, 512, 128, 64, 128, VllmConfig()).clone()
    prefill.prepare_metadata(SimpleNamespace(query_start_loc=starts([70]), max_query_len=70))
    out, lse = prefill.run_prefill_new_tokens(q[0], k[0], v[0, ..., 64:], return_softmax_lse=True)
    exact, exact_lse = reference.attention(q, k, v[..., 64:], SCALE, causal=True)
    return max(relative_error(out, exact[0]), relative_error(lse, exact_lse[0]))


def test_latent_prefill_reaches_the_fp8_kernel(monkeypatch, served_by, precisions):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    load_general_plugins()
    backend = AttentionConfig(mla_prefill_backend="wavepair_fp8").mla_prefill_backend.get_class()
    with served_by(**{FP8_PATH: 1}):
        assert latent_prefill(backend) < FP8_ERROR
    assert precisions() == "8"


def test_latent_prefill_in_16_bits_stays_with_aiter(served_by):
    with served_by(framework=1):
        assert latent_prefill(latent.WavepairBackend) < BF16_ROUNDING


def test_a_process_without_plugins_can_unpickle_our_name():
    load_general_plugins()
    plugin.register()
    chosen = AttentionConfig(backend="wavepair_fp8").backend
    assert chosen is AttentionBackendEnum.WAVEPAIR_FP8
    assert pickle.loads(pickle.dumps(chosen)) is chosen
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_path())"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(chosen))
    assert printed.split()[-1] == chosen.get_path().encode()


def test_a_moved_seam_names_the_tested_version(monkeypatch):
    monkeypatch.delattr(on_aiter.AiterFlashAttentionImpl, "_split_kv_cache")
    monkeypatch.delitem(sys.modules, on_aiter.__name__)
    with pytest.raises(hosting.IncompatibleFrameworkError, match=r"tested with vllm 0\.35\.0"):
        __import__(on_aiter.__name__)
