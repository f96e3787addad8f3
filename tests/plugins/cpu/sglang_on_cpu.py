"""SGLang's default backend, and the kernels that its speculation needs for a chain of drafts."""

import os
from functools import wraps
from importlib import import_module
from importlib.util import find_spec

import torch
from paged import fp8_dtype, paged_attention, rows_of

from tests.support import reference


def load_as_a_scheduler_would(plugins):
    """A forked scheduler inherits the launcher's plugins, where a spawned one loads its own."""

    @wraps(stock := plugins.load_plugins)
    def load_plugins():
        import_module("sglang.srt.managers.scheduler")
        stock()

    if "FORK_WORKERS" in os.environ and "ROUND_SETTINGS" in os.environ:
        plugins.load_plugins = load_plugins


def default_as_on_rocm(hooks):
    """In place of a backend that needs SGLang's compiled CPU kernels."""

    @wraps(stock := hooks.handle_cpu_backends)
    def handle_cpu_backends(arguments):
        view = hooks.resolving_view(arguments)
        if view.device == "cpu" and view.attention_backend is None:
            default = "aiter" if find_spec("aiter") else "torch_native"
            hooks.declare_resolution(arguments, "tests", attention_backend=default)
        stock(arguments)

    hooks.handle_cpu_backends = handle_cpu_backends


def patch_aiter_backend(backend):
    def write(k, v, k_cache, v_cache, slots, window_slots=None, *, k_scale, v_scale):
        slots = slots if window_slots is None else window_slots[slots]
        for cache, x, scale in ((k_cache, k, k_scale), (v_cache, v, v_scale)):
            cache.flatten(0, 1)[slots] = (x if scale is None else x / scale).to(cache.dtype)

    def decode_latent(q, pool, out, kv_indptr, kv_indices, sm_scale, **rest):
        for request, rows in rows_of(range(len(q)), kv_indptr):
            k = pool[kv_indices[rows].long()].transpose(0, 1)
            v = k[..., : out.shape[-1]]
            out[request] = reference.attention(q[None, None, request], k, v, sm_scale)[0][0, 0]

    backend.mla_decode_fwd = decode_latent
    backend.unified_attention = paged_attention
    backend.launch_reshape_and_cache_flash = write
    backend.scaled_fp8_quant = lambda x, scale: ((x / scale).to(backend.fp8_dtype), scale)


def use_the_chips_fp8(module):
    module.fp8_dtype = fp8_dtype()


def choose_a_cache_as_on_rocm(module):
    module._is_hip = True


def patch_verification(module):
    @wraps(module.extend_attention_fwd)
    def attend(q, k, v, out, pool_k, pool_v, starts_q, starts_k, slots, *rest, **options):
        """A chain's mask is the causal one."""
        scale = rest[6]
        for request, rows in rows_of(range(len(starts_q) - 1), starts_q):
            cached = slots[starts_k[request] : starts_k[request + 1]]
            keys, values = (torch.cat([a[cached], b[rows]]) for a, b in ((pool_k, k), (pool_v, v)))
            out[rows] = reference.attention(q[None, rows], keys[None], values[None], scale, True)[0]

    module.extend_attention_fwd = attend


def use_triton_bookkeeping(module):
    """Takes the branches of an Intel GPU, which are all in Triton and so can be interpreted."""
    module._is_cpu, module._is_xpu = False, True


def choose_an_encoders_kernel_as_on_rocm(vision):
    vision._is_hip, vision._use_aiter = True, find_spec("aiter") is not None
    vision.get_device_capability = lambda: (9, 4)
    # Qwen-VL's processor imports every Qwen model, and those look these up.
    unused = "sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate"
    for name in (*unused, "qkvzba_split_reshape_cat_contiguous"):
        setattr(torch.ops.sgl_kernel, f"fused_{name}_cpu", None)
