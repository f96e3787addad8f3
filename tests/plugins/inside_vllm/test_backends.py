"""Our subclasses of vLLM's real builders and implementations, with AITER stood in for."""

import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from aiter.ops import mha
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import AttentionConfig, VllmConfig
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend
from vllm.v1.kv_cache_interface import AttentionSpec

import wavepair
from tests.plugins import batches
from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import relative_error
from wavepair.plugins import integration
from wavepair.plugins import vllm as plugin
from wavepair.plugins.vllm import impl, latent, on_aiter, on_triton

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


def configuration(kv_heads=1, dim=128, drafts=0, sequences=8, length=512):
    config = VllmConfig()
    sizes = {"get_num_attention_heads": 2, "get_num_kv_heads": kv_heads, "get_head_size": dim}
    config.model_config = mock.Mock(
        dtype=torch.bfloat16,
        rswa_window=None,
        max_model_len=length,
        **{f"{name}.return_value": n for name, n in sizes.items()},
    )
    config.scheduler_config.max_num_seqs = sequences
    if drafts:
        config.speculative_config = mock.Mock(
            num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0
        )
    return config


def implementation(backend, config, **options):
    options = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"} | options
    model = config.model_config
    with mock.patch.object(impl, "get_current_vllm_config", return_value=config):
        sizes = 2, model.get_head_size(), SCALE, model.get_num_kv_heads()
        return backend.get_impl_cls()(*sizes, **options)


def metadata(backend, batch, config, capture):
    _, heads, dim = batch.k.shape
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=heads, head_size=dim, dtype=torch.bfloat16)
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
    builder = backend.get_builder_cls()(spec, [], config, torch.device("cpu"))
    return builder.build_for_cudagraph_capture(common) if capture else builder.build(0, common)


def attend(backend, batch, descales=(1, 1), drafts=0, capture=False, order=None, **options):
    """As vLLM calls a layer, with three rows of padding after the batch.

    `order` lists the cache's axes (blocks, heads, tokens) as they lie in memory.
    """
    config = configuration(*batch.k.shape[1:], drafts)
    k_scale, v_scale = torch.tensor(descales).float()
    layer = SimpleNamespace(layer_name="model.layers.3.attn", _k_scale=k_scale, _v_scale=v_scale)
    cache = torch.cat([batch.pool_k / k_scale, batch.pool_v / v_scale], -1)
    if options.get("kv_cache_dtype") == "fp8":
        cache = cache.to(torch.float8_e4m3fn).view(torch.uint8)
    cache = cache.unflatten(0, (-1, BLOCK)).transpose(1, 2)
    if order:
        cache = torch.empty_permuted(cache.shape, (*order, 3), dtype=cache.dtype).copy_(cache)
    q, k, v = (torch.cat([x, x[:1].expand(3, -1, -1) * torch.nan]) for x in batch[:3])
    out = torch.full_like(q, 7)
    built = metadata(backend, batch, config, capture)
    implementation(backend, config, **options).forward(layer, q, k, v, cache, built, output=out)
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
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)], ids=["BHN", "HBN", "BNH"])
def test_every_cache_layout_is_read(served_by, host, order):
    batch = batches.batch([40, 0], [9, 20], BLOCK, kv_heads=2)
    with served_by(hip=1):
        out = attend(host.WavepairBackend, batch, order=order)
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@both_hosts
def test_drafts_beside_a_prefill_are_verified_by_the_host(monkeypatch, host):
    rows, run = [], wavepair.flash_attn_varlen_func
    monkeypatch.setattr(
        wavepair,
        "flash_attn_varlen_func",
        lambda q, *rest, **options: rows.append(len(q)) or run(q, *rest, **options),
    )
    batch = batches.batch([40, 5, 17, 30], [4, 1, 3, 5], BLOCK)
    out = attend(host.WavepairBackend, batch, drafts=3)
    assert rows == [5]
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@both_hosts
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_batch_built_for_a_graph_is_all_the_hosts(served_by, host, drafts):
    batch = batches.batch([40, 5], [1 + drafts] * 2, BLOCK)
    with served_by():
        attend(host.WavepairBackend, batch, drafts=drafts, capture=True)


def test_adaptive_verification_keeps_its_graphs_on_triton():
    builder = on_triton.WavepairBackend.get_builder_cls()
    assert builder.get_varlen_cudagraph_max_query_len(configuration(drafts=3), None) == 4


@both_hosts
def test_a_mixed_batch_survives_vllms_fast_prefill_wrapper(served_by, host):
    """--kv-sharing-fast-prefill copies each batch into a class of its own."""
    batch = batches.batch([40, 20], [1, 33], BLOCK)
    with served_by(hip=1):
        out = attend(create_fast_prefill_custom_backend("Fast", host.WavepairBackend), batch)
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


class Allocations(TorchDispatchMode):
    """Notes the largest tensor that is made."""

    most_bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.most_bytes = max(self.most_bytes, result.nbytes)
        return result


@both_hosts
@pytest.mark.parametrize(
    ("arch", "sizes", "options", "mebibytes"),
    [
        ("gfx950", {"sequences": 8, "length": 4096}, {}, 16),
        ("gfx950", {"sequences": 1024, "length": 1 << 17}, {}, 512),
        ("gfx950", {"sequences": 1024, "length": 1 << 21}, {}, 1024),  # one sequence
        ("gfx950", {}, {"kv_cache_dtype": "fp8"}, 0),
        ("gfx950", {}, {"sliding_window": 4}, 0),
        ("gfx942", {}, {}, 0),
    ],
)
def test_the_memory_profile_sees_the_fp8_workspace(
    monkeypatch, served_by, host, arch, sizes, options, mebibytes
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    ours = implementation(host.WavepairFp8Backend, configuration(kv_heads=2, **sizes), **options)
    q, k, v, out = torch.ones(4, 9, 2, 128, dtype=torch.bfloat16)
    layer, no_cache = SimpleNamespace(layer_name="model.layers.3.attn"), torch.empty(0)
    with served_by(), Allocations() as seen:
        ours.forward(layer, q, k, v, no_cache, None, output=out)
    assert seen.most_bytes >> 20 == mebibytes
    assert not out.any()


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
    with pytest.raises(integration.IncompatibleFrameworkError, match=r"tested with vllm 0\.35\.0"):
        __import__(on_aiter.__name__)
