"""vLLM's real builders and implementations under our flag, with their kernels stood in for."""

from types import SimpleNamespace

import pytest
import torch
from aiter.ops import mha
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import create_fast_prefill_custom_backend
from vllm.v1.attention.ops.paged_attn import PagedAttention
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash
from vllm.v1.kv_cache_interface import AttentionSpec

import wavepair
from tests.plugins import batches
from tests.plugins.batches import starts
from tests.plugins.inside_vllm import engine
from tests.plugins.inside_vllm.engine import SCALE
from tests.support import reference
from tests.support.reference import relative_error
from wavepair.plugins import integration, prefill

BF16_ROUNDING = 4e-3
FP8_ERROR = 0.08
BLOCK = 16
PAGED_HOSTS = ["rocm_aiter_fa", "rocm_aiter_unified_attn", "triton_attn"]
every_host = pytest.mark.parametrize("host", ["rocm_attn", *PAGED_HOSTS])


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    """Strict, since these batches are so small that AITER, or not gathering, would be faster."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    mha.calls.clear()


@pytest.fixture
def routed(monkeypatch):
    monkeypatch.delenv("WAVEPAIR_PATH")


def configuration(host, name="wavepair", **sizes):
    kinds = ["full_attention", "sliding_window", "encoder_only_attention"] if name else []
    return engine.configuration(backend=host, backend_per_kind=dict.fromkeys(kinds, name), **sizes)


def metadata(backend, batch, config, capture=False, causal=True):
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
        causal=causal,
    )
    builder = backend.get_builder_cls()(spec, [], config, torch.device("cpu"))
    return builder.build_for_cudagraph_capture(common) if capture else builder.build(0, common)


def cache_for(host, keys, values, order=None):
    """`order` lists the cache's axes (blocks, heads, tokens) as they lie in memory."""
    keys, values = keys.unflatten(0, (-1, BLOCK)), values.unflatten(0, (-1, BLOCK))
    if host == "rocm_attn":
        keys = keys.unflatten(-1, (-1, 16 // keys.itemsize)).permute(0, 2, 3, 1, 4)
        sides = [x.reshape(len(x), BLOCK, -1) for x in (keys, values.permute(0, 2, 3, 1))]
        return torch.stack(sides).transpose(0, 1)
    cache = torch.cat([keys, values], -1).transpose(1, 2)
    if order:
        return torch.empty_permuted(cache.shape, (*order, 3), dtype=cache.dtype).copy_(cache)
    return cache


def attend(host, batch, name="wavepair", drafts=0, descales=(1, 1), **options):
    """As vLLM calls a layer, with three rows of padding after the batch."""
    _, kv_heads, dim = batch.k.shape
    config = configuration(host, name, kv_heads=kv_heads, dim=dim, drafts=drafts)
    capture, order = options.pop("capture", False), options.pop("order", None)
    wrap, extras = options.pop("wrap", lambda backend: backend), options.pop("extras", {})
    backend, impl = engine.layer(config, **options)
    k_scale, v_scale = torch.tensor(descales).float()
    layer = SimpleNamespace(layer_name="model.layers.3.attn", _k_scale=k_scale, _v_scale=v_scale)
    pools = batch.pool_k / k_scale, batch.pool_v / v_scale
    if options.get("cache_dtype") == "fp8":
        pools = (x.to(current_platform.fp8_dtype()).view(torch.uint8) for x in pools)
    q, k, v = (torch.cat([x, x[:1].expand(3, -1, -1) * torch.nan]) for x in batch[:3])
    out = torch.full_like(q, 7)
    built = metadata(wrap(backend), batch, config, capture, "attn_type" not in options)
    impl.forward(layer, q, k, v, cache_for(host, *pools, order), built, output=out, **extras)
    assert (out[-3:] == 7).all()
    return out[:-3]


@every_host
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
        out = attend(host, batch)
    for ours, exact in zip(out.split(new), batch.exact(SCALE).split(new), strict=True):
        assert relative_error(ours, exact) < BF16_ROUNDING


@pytest.mark.parametrize("host", ["rocm_aiter_fa", "triton_attn"])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["BHN", "HBN"])
def test_every_cache_layout_is_read(served_by, host, order):
    batch = batches.batch([40, 0], [9, 20], BLOCK, kv_heads=2)
    with served_by(hip=1):
        out = attend(host, batch, order=order)
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("blocks_first", [False, True])
def test_gathering_undoes_vllms_own_write_to_its_default_cache(
    monkeypatch, interleaved, blocks_first
):
    """The writer is vLLM's Triton kernel, in the interpreter."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    _, impl = engine.layer(configuration("rocm_attn", kv_heads=2))
    if interleaved:
        impl.set_interleaved_v_cache()
    cache = torch.zeros(2, 3, BLOCK, 2 * 128, dtype=torch.float16).transpose(0, 1)
    cache = cache.contiguous() if blocks_first else cache
    k, v = torch.randn(2, 20, 2, 128, generator=torch.Generator().manual_seed(0)).half()
    slots, one = torch.cat([torch.arange(32, 48), torch.arange(4)]), torch.ones(1)
    sides = PagedAttention.split_kv_cache(cache.transpose(0, 1), 2, 128)
    triton_reshape_and_cache_flash(k, v, *sides, slots, "auto", one, one, 8 * interleaved)
    gathered = impl.forward.__self__.host.gather(cache, torch.tensor([2, 0], dtype=torch.int32))
    for pages, written in zip(gathered, (k, v), strict=True):
        assert torch.equal(pages.flatten(0, 1)[:20], written)


@pytest.mark.parametrize(
    ("new", "limit", "path"),
    [(260, 1 << 30, "hip"), (9, 1 << 30, "framework"), (260, 9, "framework")],
)
def test_a_prefix_is_gathered_only_if_that_pays_and_fits(
    routed, monkeypatch, served_by, new, limit, path
):
    monkeypatch.setattr(prefill, "MOST_GATHERED_BYTES", limit)
    batch = batches.batch([40], [new], BLOCK)
    with served_by(**{path: 1}):
        out = attend("rocm_attn", batch)
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@pytest.mark.parametrize(("host", "path"), [("rocm_attn", "hip"), ("rocm_aiter_fa", "framework")])
def test_we_yield_to_aiter_only_where_it_is_the_stock_kernel(
    routed, faster_aiter, served_by, host, path
):
    with served_by(**{path: 1}):
        attend(host, batches.batch([0], [130], BLOCK))
    assert path == "hip" or faster_aiter == {"rtna"}


@every_host
def test_the_off_switch_is_the_stock_call(monkeypatch, served_by, host):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    batch = batches.batch([40, 0], [1, 33], BLOCK)
    with served_by(framework=1):
        outputs = [attend(host, batch, name) for name in ("wavepair", None)]
    assert torch.equal(*outputs)
    scalars = [{k: v for k, v in call.items() if not torch.is_tensor(v)} for _, call in mha.calls]
    assert scalars[: len(scalars) // 2] == scalars[len(scalars) // 2 :]


@every_host
def test_drafts_beside_a_prefill_are_verified_by_the_host(calls, host):
    batch = batches.batch([40, 5, 17, 30], [4, 1, 3, 5], BLOCK)
    out = attend(host, batch, drafts=3)
    assert [call.packed_queries for call in calls] == [5]
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@every_host
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_graph_of_decodes_is_all_the_hosts(served_by, host, drafts):
    with served_by():
        attend(host, batches.batch([40, 5], [1 + drafts] * 2, BLOCK), drafts=drafts, capture=True)


@pytest.mark.parametrize("host", ["rocm_attn", "triton_attn"])
def test_a_full_graph_of_a_mixed_batch_is_too(routed, served_by, host):
    with served_by(framework=1):
        attend(host, batches.batch([40, 0], [1, 9], BLOCK), capture=True)


@every_host
def test_a_mixed_batch_survives_vllms_fast_prefill_wrapper(served_by, host):
    """--kv-sharing-fast-prefill copies each batch into a class of its own."""
    batch = batches.batch([40, 20], [1, 33], BLOCK)
    with served_by(hip=1):
        out = attend(host, batch, wrap=lambda x: create_fast_prefill_custom_backend("Fast", x))
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@every_host
def test_chunked_local_attention_stays_inside_its_chunks(served_by, host):
    """As in Llama 4. vLLM cuts each request into one for each chunk, some of a single query."""
    batch = batches.batch([40, 31, 0], [1, 34, 33], BLOCK)
    with served_by(hip=1):
        out = attend(host, batch, wrap=lambda x: create_chunked_local_attention_backend(x, 32))
    chunks = [(x[:32], x[32:64], x[64:]) for x in batch.slots]
    slots = [chunks[0][1], *chunks[1], *chunks[2][:2]]
    exact = batch._replace(slots=slots, new=[1, 1, 32, 1, 32, 1]).exact(SCALE)
    assert relative_error(out, exact) < BF16_ROUNDING


def test_an_encoder_attends_both_ways(served_by):
    batch = batches.batch([0, 0], [20, 9], BLOCK)
    with served_by(hip=1):
        out = attend("rocm_attn", batch, attn_type="encoder_only")
    parts = zip(*(x[None].split(batch.new, 1) for x in batch[:3]), strict=True)
    exact = torch.cat([reference.attention(*part, SCALE)[0][0] for part in parts])
    assert relative_error(out, exact) < BF16_ROUNDING


@pytest.mark.parametrize(
    ("host", "name", "sizes", "options", "mebibytes"),
    [
        ("triton_attn", "wavepair_fp8", {"length": 1 << 15}, {}, 128),
        ("triton_attn", "wavepair_fp8", {"sequences": 1024, "length": 1 << 17}, {}, 512),
        ("triton_attn", "wavepair_fp8", {"sequences": 1024, "length": 1 << 21}, {}, 1024),
        ("triton_attn", "wavepair_fp8", {"length": 1 << 15}, {"cache_dtype": "fp8"}, 0),
        ("triton_attn", "wavepair_fp8", {"length": 1 << 15}, {"window": 4}, 0),
        ("triton_attn", "wavepair", {"length": 1 << 15}, {}, 0),
        ("rocm_attn", "wavepair_fp8", {"length": 1 << 15}, {}, 256 + 128),
        ("rocm_attn", "wavepair_fp8", {"length": 1 << 17}, {}, 1024 + 512),
        ("rocm_attn", "wavepair_fp8", {"length": 1 << 15}, {"alibi_slopes": [0.5, 0.25]}, 0),
    ],
)
def test_the_memory_profile_sees_our_workspace(
    routed, monkeypatch, served_by, host, name, sizes, options, mebibytes
):
    """Up to 100 MiB more are for the partial results of tiles whose keys are split."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    _, impl = engine.layer(configuration(host, name, kv_heads=2, **sizes), **options)
    q, k, v, out = torch.ones(1, 1, 1, 1).bfloat16().expand(4, 8192, 2, sizes.get("dim", 128))
    layer, no_cache = SimpleNamespace(layer_name="model.layers.3.attn"), torch.empty(0)
    with served_by(), engine.Allocations() as seen:
        impl.forward(layer, q, k, v, no_cache, None, output=out.clone())
    assert mebibytes <= seen.most_bytes >> 20 <= mebibytes + 100


@every_host
@pytest.mark.parametrize(
    ("dim", "options", "exact"), [(64, {}, {}), (128, {"window": 4}, {"window": (3, 0)})]
)
def test_the_host_keeps_what_our_kernel_lacks(
    routed, no_kernel, served_by, host, dim, options, exact
):
    batch = batches.batch([0, 0], [20, 9], BLOCK, dim)
    with served_by(framework=1):
        out = attend(host, batch, **options)
    assert relative_error(out, batch.exact(SCALE, **exact)) < BF16_ROUNDING


SINKS = torch.tensor([1.0, 3.0]).bfloat16()  # as gpt-oss keeps them


@every_host
@pytest.mark.parametrize("cached", [[0, 0, 0], [40, 171, 3]])
@pytest.mark.parametrize(
    ("arch", "dim", "options", "exact"),
    [
        ("gfx942", 64, {"window": 24, "sinks": SINKS}, {"window": (23, 0), "sinks": SINKS}),
        (
            "gfx950",
            256,
            {"window": 24, "logits_soft_cap": 1.5},
            {"window": (23, 0), "softcap": 1.5},
        ),
    ],
    ids=["gpt-oss", "Gemma 2"],
)
def test_windows_sinks_and_soft_caps_are_ours(
    monkeypatch, served_by, host, cached, arch, dim, options, exact
):
    """A hybrid cache has freed the blocks before a window, so here they hold NaN."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    batch = batches.batch(cached, [2, 70, 33], BLOCK, dim)
    if host == "rocm_attn" and "sinks" in options:  # vLLM never chooses it for them
        options, exact = options | {"sinks": None}, exact | {"sinks": None}
    with served_by(hip=1):
        out = attend(host, batch.freed_before(23, BLOCK), **options)
    assert relative_error(out, batch.exact(SCALE, **exact)) < BF16_ROUNDING


def test_only_a_windows_blocks_are_gathered(routed, monkeypatch, served_by, calls):
    monkeypatch.setattr(prefill, "MOST_GATHERED_BYTES", 2 * 640 * 128 * 2)  # of 640 tokens
    with served_by(hip=1):
        attend("rocm_attn", batches.batch([4000], [600], BLOCK), window=20)
    assert calls[0].seqlen_k < 640


def test_a_call_names_its_layer(sites):
    attend("rocm_attn", batches.batch([0], [3], BLOCK))
    assert [site.layer for site in sites] == ["model.layers.3.attn"]


@pytest.mark.parametrize("host", PAGED_HOSTS)
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"alibi_slopes": [0.5, 0.25]}, "alibi_slopes"),
        ({"extras": {"output_scale": torch.ones(1)}}, "output_scale"),
        ({"extras": {"next_years_option": 1}}, "next_years_option"),
    ],
)
def test_no_option_is_dropped(host, options, named):
    with pytest.raises(wavepair.UnsupportedCallError, match=named):
        attend(host, batches.batch([0], [9], BLOCK), **options)


@pytest.mark.parametrize("host", ["rocm_attn", "rocm_aiter_fa"])
def test_a_layer_that_shares_a_cache_reads_it(served_by, host):
    batch = batches.batch([0], [20], BLOCK)
    with served_by(hip=1):
        without_keys = batch._replace(k=batch.k * torch.nan)
        out = attend(host, without_keys, kv_sharing_target_layer_name="other")
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING


@every_host
@pytest.mark.parametrize(
    ("arch", "name"),
    [("gfx942", "wavepair"), ("gfx942", "wavepair_int8"), ("gfx950", "wavepair_fp8")],
)
def test_an_fp8_cache_keeps_its_descales(monkeypatch, served_by, host, arch, name):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    batch = batches.batch([256], [44], BLOCK)
    with served_by(hip=1):
        out = attend(host, batch, name, descales=(0.25, 0.5), cache_dtype="fp8")
    assert relative_error(out, batch.exact(SCALE)) < FP8_ERROR


@pytest.mark.parametrize("kept", [2, 3])
@pytest.mark.parametrize(("name", "precision"), integration.PRECISION_OF.items())
def test_only_a_chosen_layer_stays_in_16_bits(monkeypatch, served_by, calls, name, precision, kept):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", f"layer={kept}")
    with served_by(hip=1):
        attend("rocm_attn", batches.batch([0], [3], BLOCK), name)
    assert calls[0].precision.name == ("native" if kept == 3 else precision)
