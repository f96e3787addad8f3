"""SGLang's real `forward_extend` methods with our kernels swapped in, and AITER stood in for.

The backends are not constructed, since that takes a whole model runner; test_serve.py does it.
"""

from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import paged
import pytest
import torch
from aiter.ops import mha
from sglang.srt.layers.attention import aiter_backend, triton_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_context

import wavepair
from tests.plugins import batches
from tests.plugins.batches import starts
from tests.support import reference
from tests.support.reference import relative_error
from wavepair.plugins import integration, prefill
from wavepair.plugins.sglang_llm import extend

BF16_ROUNDING = 4e-3
FP8_ERROR = 0.08
FP8_PATH = "hip"
IS_OLDER = metadata.version("sglang") == "0.5.23"
SCALE = 128**-0.5 if IS_OLDER else 0.11  # that release gives AITER's paged kernel no scale
CLASSES = {
    "aiter": aiter_backend.AiterAttnBackend,
    "triton": TritonAttnBackend,
    "torch_native": TorchNativeAttnBackend,
}


class Unset(SimpleNamespace):
    """Whatever a test does not set is off."""

    def __getattr__(self, name):
        return None


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
    mha.calls.clear()
    with get_context().override_server_args():
        yield


def backend_for(host, batch, name="wavepair", **attributes):
    cached = [length - new for length, new in zip(batch.lengths, batch.new, strict=True)]
    listed = (
        batch.slots
        if host == "aiter"
        else [s[:n] for s, n in zip(batch.slots, cached, strict=True)]
    )
    pools = Unset(
        kv=lambda: (batch.pool_k, batch.pool_v),
        key=lambda: batch.pool_k,
        value=lambda: batch.pool_v,
    )
    request_slots = torch.nn.utils.rnn.pad_sequence(batch.slots, batch_first=True).int()
    backend = object.__new__(type("Bare", (CLASSES[host],), {"__getattr__": Unset.__getattr__}))
    vars(backend).update(
        token_to_kv_pool=Unset(
            layer_router=Unset(read=lambda layer: pools),
            # SGLang 0.5.23 reads these instead.
            get_kv_buffer=lambda layer: pools.kv(),
            get_key_buffer=lambda layer: pools.key(),
            get_value_buffer=lambda layer: pools.value(),
        ),
        req_to_token_pool=Unset(req_to_token=request_slots),
        forward_metadata=Unset(
            qo_indptr=starts(batch.new),
            kv_indptr=starts(map(len, listed)),
            kv_indices=torch.cat(listed).int(),
            max_q_len=max(batch.new),
            max_extend_len=max(batch.new),
            batch_max_kv_len=max(batch.lengths),
            max_kv_len=max(batch.lengths),
        ),
        extend_attention_fwd=lambda *rest, **options: mha.calls.append(("triton", options)),
        dense_prefill_attention_fwd=None,
        **{"input_dtype": torch.bfloat16, "dcp_size": 1, "dcp_world_size": 1} | attributes,
    )
    extend.take_over(backend, host, name, Unset(num_hidden_layers=40))
    lengths = torch.tensor(batch.lengths)
    return backend, Unset(
        forward_mode=ForwardMode.EXTEND,
        batch_size=len(cached),
        req_pool_indices=torch.arange(len(cached)),
        seq_lens=lengths,
        seq_lens_cpu=lengths,
        extend_seq_lens=torch.tensor(batch.new),
        extend_seq_lens_cpu=batch.new,
        extend_prefix_lens=torch.tensor(cached),
        extend_prefix_lens_cpu=cached,
    )


def attend(host, batch, name="wavepair", mode=ForwardMode.EXTEND, layer=(), **named):
    backend, forward_batch = backend_for(host, batch, name)
    forward_batch.forward_mode = mode
    layer = RadixAttention(2, batch.q.shape[-1], SCALE, 1, layer_id=3, **dict(layer))
    arguments = batch.q.flatten(1), batch.k, batch.v, layer, forward_batch
    return backend.forward(*arguments, save_kv_cache=False, **named).view_as(batch.q)


@pytest.mark.parametrize("host", CLASSES)
@pytest.mark.parametrize("cached", [[0, 0, 0], [171, 0, 9]])
def test_extend_runs_on_our_kernel(monkeypatch, served_by, host, cached):
    monkeypatch.setattr(prefill, "_QUERIES_WORTH_A_GATHER", 1)
    batch = batches.batch(cached, [2, 70, 33])
    with served_by(hip=1):
        out = attend(host, batch)
    assert relative_error(out, batch.exact(SCALE)) < BF16_ROUNDING
    assert not mha.calls
    assert aiter_backend.mha_batch_prefill_func is mha.mha_batch_prefill_func


@pytest.mark.parametrize(
    ("new", "limit", "path"),
    [(260, 1 << 30, "hip"), (9, 1 << 30, "framework"), (260, 9, "framework")],
)
def test_a_prefix_is_copied_only_if_that_pays_and_fits(monkeypatch, served_by, new, limit, path):
    monkeypatch.setattr(prefill, "MOST_GATHERED_BYTES", limit)
    with served_by(**{path: 1}):
        attend("triton", batches.batch([40], [new]))
    assert len(mha.calls) == (path == "framework")


@pytest.mark.parametrize(
    ("dim", "layer", "exact"),
    [
        (64, {}, {}),
        (128, {"logit_cap": 1.5}, {"softcap": 1.5}),
        (128, {"sliding_window_size": 4}, {"window": (4, -1)}),
    ],
)
def test_aiter_keeps_what_our_kernel_lacks(no_kernel, served_by, dim, layer, exact):
    batch = batches.batch([20, 0], [5, 9], dim=dim)
    with served_by(framework=1):
        out = attend("aiter", batch, layer=layer)
    [(_, call)] = mha.calls
    assert relative_error(out, batch.exact(call["softmax_scale"], **exact)) < BF16_ROUNDING


@pytest.mark.parametrize(("host", "argument"), [("aiter", "sink_ptr"), ("triton", "sinks")])
def test_sinks_reach_the_frameworks_kernel(no_kernel, served_by, host, argument):
    sinks = torch.zeros(2)
    with served_by(framework=1):
        attend(host, batches.batch([3], [5]), sinks=sinks)
    assert mha.calls[0][1][argument] is sinks


SINKS = torch.tensor([1.0, 3.0]).bfloat16()  # as gpt-oss keeps them
WINDOW = 23


def windowed_backend(host, batch):
    backend, forward_batch = backend_for(host.removesuffix(" unified"), batch)
    if host == "aiter unified":  # as for a hybrid cache
        table = backend.req_to_token_pool.req_to_token
        backend._build_extend_unified_page_table = lambda *_: (table.flip(0), table)
        backend.use_triton_unified_attention, backend.page_size = True, 1
    elif host == "triton":
        prefixes = zip(batch.slots, forward_batch.extend_prefix_lens_cpu, strict=True)
        listed = [slots[:cached][-WINDOW:] for slots, cached in prefixes]
        rail = starts(map(len, listed)), torch.cat(listed), torch.ones(len(listed))
        backend._window_rail = lambda layer: rail
        names = "window_kv_indptr", "window_kv_indices", "window_kv_offsets"  # in SGLang 0.5.23
        vars(backend.forward_metadata).update(zip(names, rail, strict=True))
    return backend, forward_batch


@pytest.mark.parametrize("cached", [[0, 0, 0], [171, 0, 9]])
@pytest.mark.parametrize(
    ("host", "arch", "dim", "extras"),
    [
        ("aiter", "gfx942", 256, {"softcap": 1.5}),
        ("aiter", "gfx950", 64, {"sinks": SINKS}),
        ("aiter unified", "gfx942", 64, {"sinks": SINKS}),
        ("aiter unified", "gfx950", 256, {"softcap": 1.5}),
        ("triton", "gfx942", 64, {"sinks": SINKS}),
        ("triton", "gfx950", 256, {"softcap": 1.5}),
        ("torch_native", "gfx942", 128, {}),
    ],
)
def test_windows_sinks_and_soft_caps_are_ours(
    monkeypatch, served_by, cached, host, arch, dim, extras
):
    """A hybrid cache has freed the slots before a window, so here they hold NaN."""
    monkeypatch.setenv("WAVEPAIR_SIMULATE", arch)
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    batch, scale = batches.batch(cached, [2, 70, 33], dim=dim), dim**-0.5
    backend, forward_batch = windowed_backend(host, batch.freed_before(WINDOW))
    options = {"sliding_window_size": WINDOW, "logit_cap": extras.get("softcap", 0.0)}
    layer = RadixAttention(2, dim, scale, 1, layer_id=3, **options)
    sinks = {"sinks": SINKS} if "sinks" in extras else {}
    arguments = batch.q.flatten(1), batch.k, batch.v, layer, forward_batch
    with served_by(hip=1):
        out = backend.forward(*arguments, save_kv_cache=False, **sinks).view_as(batch.q)
    left = WINDOW - (host == "aiter unified")  # SGLang gives that kernel one key fewer
    assert relative_error(out, batch.exact(scale, window=(left, 0), **extras)) < BF16_ROUNDING


def test_a_call_names_its_layer(sites):
    attend("aiter", batches.batch([0], [3]))
    assert [site.layer for site in sites] == ["layers.3"]


@pytest.mark.parametrize(("host", "cached"), [("aiter", 0), ("triton", 0), ("triton", 40)])
def test_mla_prefill_runs_in_16_bits(monkeypatch, served_by, host, cached):
    """The triton backend is SGLang's choice for Kimi K2."""
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    q, k, v = reference.normal_inputs(70, cached + 70, heads=2, dim=192)
    attributes = {"use_mla": True, "can_use_dense_prefill_fp8": lambda *_, **__: False}
    backend, forward_batch = backend_for(host, batches.batch([cached], [70]), **attributes)
    forward_batch.mha_one_shot = host == "triton"
    layer, v = RadixAttention(2, 192, SCALE, 2, layer_id=0, v_head_dim=128), v[..., 64:]
    with served_by(hip=1):
        out = backend.forward(q[0], k[0], v[0], layer, forward_batch, save_kv_cache=False)
    exact = reference.attention(q, k, v, SCALE, causal=True)[0]
    assert relative_error(out.view_as(exact), exact) < BF16_ROUNDING


@pytest.mark.skipif(IS_OLDER, reason="SGLang 0.5.23 has no such window")
def test_a_window_that_sglang_applies_by_listing_fewer_slots_is_left_alone(monkeypatch, served_by):
    batch = batches.batch([20, 30], [5, 9])
    window = starts([4, 4]), torch.cat([batch.slots[0][16:20], batch.slots[1][26:30]])
    rocm = mock.Mock(**{"anchored_window_kv.return_value": window})
    rocm.takes_rel_extend.return_value = rocm.takes_draft_block.return_value = False
    monkeypatch.setattr(triton_backend, "_is_hip", True)
    monkeypatch.setattr(triton_backend, "_hip", rocm, raising=False)
    layer = {"window_anchor_at_start": True, "attn_type": AttentionType.ENCODER_ONLY}
    with served_by(framework=1):
        attend("triton", batch, layer=layer)
    assert len(mha.calls) == 1


def test_a_batchs_layers_share_one_page_table_and_the_next_batch_has_its_own(monkeypatch):
    tables, run = [], integration.attend

    def record(*arguments):
        tables.append(arguments[-1]["block_table"])
        return run(*arguments)

    monkeypatch.setattr(integration, "attend", record)
    batch, layer = batches.batch([9, 0], [3, 3]), RadixAttention(2, 128, SCALE, 1, layer_id=0)
    backend, forward_batch = backend_for("aiter", batch)
    for step in range(3):
        if step == 2:
            backend.forward_metadata.kv_indices = backend.forward_metadata.kv_indices.flip(0)
        backend.forward(batch.q.flatten(1), None, None, layer, forward_batch)
    assert tables[0] is tables[1]
    assert tables[2][0, 0] == batch.slots[1][-1]


def test_a_draft_pass_is_not_touched(served_by):
    with served_by():
        attend("aiter", batches.batch([9], [3]), mode=ForwardMode.DRAFT_EXTEND_V2)
    assert len(mha.calls) == 1


def test_the_off_switch_and_the_strict_mode(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with served_by(framework=1):
        attend("aiter", batches.batch([9], [3]))
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    with pytest.raises(wavepair.UnsupportedCallError, match="head dim"):
        attend("aiter", batches.batch([9], [3], dim=320))
    assert aiter_backend.mha_batch_prefill_func is mha.mha_batch_prefill_func


def test_deterministic_mode_is_left_alone_and_counted(served_by):
    deterministic = get_context().override_server_args(enable_deterministic_inference=True)
    with deterministic, served_by(framework=1):
        attend("aiter", batches.batch([9], [3]))
    assert len(mha.calls) == 1


def test_a_backend_whose_kernels_we_do_not_know_is_counted(served_by, caplog):
    backend = SimpleNamespace(forward_extend=lambda q, k, v, layer, forward_batch: q)
    extend.take_over(backend, "dsa", "wavepair", Unset(num_hidden_layers=40))
    with served_by(framework=1):
        assert backend.forward_extend(7, 8, 9, Unset(), Unset(forward_mode=ForwardMode.EXTEND)) == 7
    assert "SGLang's dsa backend" in caplog.text


def test_a_setting_that_keeps_nothing_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", "layer=56,cross")
    backend_for("aiter", batches.batch([0], [1]), "wavepair_fp8")
    assert "layer=56 goes past the last layer, which is 39" in caplog.text
    assert "cross matches nothing" in caplog.text


@pytest.mark.parametrize("kept", [2, 3])
@pytest.mark.parametrize(("name", "precision"), integration.PRECISION_OF.items())
def test_only_a_chosen_layer_stays_in_16_bits(monkeypatch, served_by, calls, name, precision, kept):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    monkeypatch.setenv("WAVEPAIR_KEEP_16BIT", f"layer={kept}")
    with served_by(hip=1):
        attend("aiter", batches.batch([9], [3]), name)
    assert calls[0].precision.name == ("native" if kept == 3 else precision)


@pytest.mark.parametrize("gathered", [False, True], ids=["paged", "gathered by SGLang"])
def test_an_fp8_cache_keeps_its_descales(monkeypatch, served_by, gathered):
    monkeypatch.setattr(aiter_backend, "is_gfx95_supported", lambda: gathered)
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950" if gathered else "gfx942")
    monkeypatch.setenv("WAVEPAIR_PATH", FP8_PATH)
    fp8, one = paged.fp8_dtype(), torch.ones(1)
    monkeypatch.setattr(aiter_backend, "fp8_dtype", fp8)
    batch = batches.batch([256], [44])
    stored = batch._replace(pool_k=(batch.pool_k * 4).to(fp8), pool_v=(batch.pool_v * 2).to(fp8))
    backend, forward_batch = backend_for("aiter", stored, "wavepair_fp8", kv_cache_dtype=fp8)
    backend._quantize_q_fp8, backend.k_scale = lambda q: (q.to(fp8), one), one
    backend._asm_context_prefill_indices = lambda *_: (batch.slots[0].long(), starts([300]))
    layer = RadixAttention(2, 128, SCALE, 1, layer_id=0)
    layer.k_scale, layer.v_scale = one / 4, one / 2
    with served_by(**{FP8_PATH: 1}):
        out = backend.forward(batch.q.flatten(1), None, None, layer, forward_batch)
    assert relative_error(out.view_as(batch.q), batch.exact(SCALE)) < FP8_ERROR


def test_the_triton_backends_fp8_prefix_keeps_its_descales(monkeypatch, served_by):
    """Its new keys come in 16 bits and unscaled."""
    monkeypatch.setenv("WAVEPAIR_PATH", "hip")
    batch, fp8 = batches.batch([256], [44]), torch.float8_e4m3fnuz
    stored = batch._replace(pool_k=(batch.pool_k * 4).to(fp8), pool_v=(batch.pool_v * 2).to(fp8))
    backend, forward_batch = backend_for("triton", stored)
    layer = RadixAttention(2, 128, SCALE, 1, layer_id=0)
    layer.k_scale = layer.k_scale_float = 0.25
    layer.v_scale = layer.v_scale_float = 0.5
    arguments = batch.q.flatten(1), batch.k, batch.v, layer, forward_batch
    with served_by(hip=1):
        out = backend.forward(*arguments, save_kv_cache=False)
    assert relative_error(out.view_as(batch.q), batch.exact(SCALE)) < FP8_ERROR


def test_the_torch_backends_fp8_cache_is_read_unscaled(served_by):
    batch, fp8 = batches.batch([256], [44]), torch.float8_e4m3fnuz
    stored = batch._replace(pool_k=batch.pool_k.to(fp8), pool_v=batch.pool_v.to(fp8))
    with served_by(hip=1):
        out = attend("torch_native", stored)
    assert relative_error(out, stored.exact(SCALE)) < BF16_ROUNDING


def test_a_kernel_that_we_do_not_replace_is_counted(served_by):
    batch = batches.batch([0], [3])
    backend, forward_batch = backend_for("aiter", batch, use_triton_unified_attention=True)
    backend._forward_extend_unified = lambda q, *_: q
    layer = RadixAttention(2, 128, SCALE, 1, layer_id=0)
    with served_by(framework=1):
        backend.forward(batch.q.flatten(1), None, None, layer, forward_batch)


@pytest.mark.parametrize("sglang_uses_fp8", [False, True])
@pytest.mark.parametrize("with_lse", [False, True])
def test_mla_prefill_reaches_the_fp8_kernel(
    monkeypatch, served_by, precisions, sglang_uses_fp8, with_lse
):
    monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx950")
    monkeypatch.setenv("WAVEPAIR_PATH", FP8_PATH)
    q, k, v = reference.normal_inputs(70, 70, heads=2, dim=192)
    v = v[..., 64:]
    attributes = {"use_mla": True, "use_fp8_prefill_attn": sglang_uses_fp8}
    backend, forward_batch = backend_for(
        "aiter", batches.batch([0], [70]), "wavepair_fp8", **attributes
    )
    if sglang_uses_fp8:
        unused = dict.fromkeys(aiter_backend.MlaPrefillPsMetadata.__dataclass_fields__)
        used = {"qo_indptr": starts([70]), "kv_indptr": starts([70]), "max_q_len": 70}
        plan = aiter_backend.MlaPrefillPsMetadata(
            **unused | used | {"is_causal": True, "need_lse": with_lse}
        )
        backend.forward_metadata.prefill_ps_metadata = plan
        backend.forward_metadata.chunked_skip_prefix_ps_metadata = plan
    forward_batch.mha_return_lse = with_lse
    layer = RadixAttention(2, 192, SCALE, 2, layer_id=0, v_head_dim=128)
    with served_by(**{FP8_PATH: 1}):
        result = backend.forward(q[0], k[0], v[0], layer, forward_batch, save_kv_cache=False)
    assert precisions() == "8"
    exact, exact_lse = reference.attention(q, k, v, SCALE, causal=True)
    assert relative_error(result[0] if with_lse else result, exact[0]) < FP8_ERROR
    if with_lse:
        assert relative_error(result[1], exact_lse[0].T) < FP8_ERROR


def test_a_moved_seam_names_the_tested_version(monkeypatch):
    monkeypatch.delattr(aiter_backend, "mha_batch_prefill_func")
    with pytest.raises(integration.IncompatibleFrameworkError, match=r"sglang 0\.5\.23, 1\.0\.1"):
        backend_for("aiter", batches.batch([0], [1]))


def test_a_changed_signature_fails_at_start_up(monkeypatch):
    monkeypatch.setattr(TorchNativeAttnBackend, "_run_sdpa_forward_extend", lambda self, out, q: 0)
    with pytest.raises(integration.IncompatibleFrameworkError, match=r"takes \('out', 'q'\)"):
        backend_for("torch_native", batches.batch([0], [1]))
