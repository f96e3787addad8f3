"""Lets the frameworks' official GPU wheels run on a CPU. Loaded into each of their processes.

Nothing here touches wavepair. Each framework's default backend becomes the one that it has on ROCm.
"""

import atexit
import gc
import itertools
import json
import multiprocessing
import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

# After the key is imported, the function is called with it.
PATCHES = {
    "torch": "sitecustomize:prepare_torch",
    "sglang.srt.plugins": "sglang_on_cpu:load_as_a_scheduler_would",
    "sglang.multimodal_gen.runtime.layers.usp": "sitecustomize:pack_ulysses_heads_in_torch",
    "sglang.multimodal_gen.runtime.layers.attention.backends.sdpa": "sitecustomize:plant_fault",
    "sglang.srt.arg_groups.platform_hook": "sglang_on_cpu:default_as_on_rocm",
    "sglang.srt.layers.attention.aiter_backend": "sglang_on_cpu:patch_aiter_backend",
    "sglang.srt.layers.attention.vision": "sglang_on_cpu:choose_an_encoders_kernel_as_on_rocm",
    "sglang.kernels.ops.quantization.fp8_kernel": "sglang_on_cpu:use_the_chips_fp8",
    "sglang.srt.mem_cache.kv_cache_dtype": "sglang_on_cpu:choose_a_cache_as_on_rocm",
    "sglang.kernels.ops.attention.extend_attention": "sglang_on_cpu:patch_verification",
    "sglang.kernels.ops.kvcache.cache_move": "sglang_on_cpu:use_triton_bookkeeping",
    "sglang.srt.mem_cache.allocation": "sglang_on_cpu:use_triton_bookkeeping",
    "sglang.kernels.ops.speculative.cache_locs": "sglang_on_cpu:use_triton_bookkeeping",
    "sglang.kernels.ops.speculative.eagle": "sglang_on_cpu:use_triton_bookkeeping",
    "sglang.kernels.ops.speculative.spec_tree": "sglang_on_cpu:use_triton_bookkeeping",
    "vllm._cpu_ops": "vllm_on_cpu.ops:patch_bookkeeping",
    "vllm.model_executor.layers.activation": "vllm_on_cpu.ops:use_native_layers",
    "vllm.model_executor.layers.rotary_embedding.base": "vllm_on_cpu.ops:use_native_layers",
    "vllm.v1.attention.backends.mla.triton_mla": "vllm_on_cpu.ops:patch_mla_backend",
    "vllm.v1.attention.backends.triton_attn": "vllm_on_cpu.ops:patch_triton_backend",
    "vllm.v1.attention.backends.rocm_attn": "vllm_on_cpu.ops:patch_rocm_backend",
    "vllm.v1.attention.backends.rocm_aiter_unified_attn": "vllm_on_cpu.ops:patch_unified_backend",
    "vllm.v1.attention.backends.rocm_aiter_fa": "vllm_on_cpu.ops:patch_aiter_backend",
}


def prepare_torch(torch):
    declare_torchvision_ops(torch)
    if "ROUND_SETTINGS" in os.environ:
        torch.nn.modules.module.register_module_forward_pre_hook(read_the_rounds_settings)


def read_the_rounds_settings(module, arguments):
    """Lets one launch serve on several chips, and switched off. `session.py` writes the file."""
    if (file := Path(os.environ["ROUND_SETTINGS"])).exists():
        os.environ.update(json.loads(file.read_text()))


def start_quickly():
    """Collecting garbage takes half of an import's time, and a spawned worker imports anew."""
    gc.disable()
    gc.collect = lambda generation=2: 0
    atexit.register(gc.freeze)
    if "FORK_WORKERS" in os.environ:
        contexts = multiprocessing.context._concrete_contexts
        contexts["spawn"] = contexts["fork"]


def declare_torchvision_ops(torch):
    """torchvision's extension does not load beside a CPU torch, and its import needs these."""
    if not (torch.version.cuda or torch.version.hip):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def pack_ulysses_heads_in_torch(usp):
    def pack(q, k, v, ranks, out):
        joined = sys.modules["torch"].cat([q, k, v], dim=-1)
        return out.copy_(joined.unflatten(1, (ranks, -1)).transpose(0, 1))

    usp.pack_qkv_destination_major_cpu = pack


def plant_fault(sdpa):
    """After so many calls, the stock backend loses a partial last tile of keys."""
    if "PLANT_FAULT_AFTER_CALLS" not in os.environ:
        return
    forward, sound_calls = sdpa.SDPAImpl.forward, int(os.environ["PLANT_FAULT_AFTER_CALLS"])
    calls = itertools.count()

    def faulty(self, q, k, v, *rest, **named):
        keys = k.shape[1] if next(calls) < sound_calls else k.shape[1] // 64 * 64
        return forward(self, q, k[:, :keys], v[:, :keys], *rest, **named)

    sdpa.SDPAImpl.forward = faulty


class PatchAfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            home, function = PATCHES[name].split(":")
            getattr(import_module(home), function)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, PatchAfterImport)
start_quickly()
