import os
from importlib import import_module
from unittest import mock

import paged
from vllm.platforms.cpu import CpuPlatform


def rocm():
    """vLLM's module for ROCm, which looks for its GPU as it is imported."""
    gpu = mock.Mock(gcnArchName="gfx942")
    with mock.patch("torch.cuda.get_device_properties", return_value=gpu):
        return import_module("vllm.platforms.rocm")


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Chooses as on an MI300X. vLLM's CPU platform always takes its own backend."""
        choose = rocm().RocmPlatform.get_attn_backend_cls
        return choose(selected_backend, attn_selector_config, num_heads)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """For latent attention, the CPU platform would switch off chunks and prefix caching."""
        without_mla = mock.patch("vllm.config.ModelConfig.use_mla", False)
        with mock.patch("vllm.triton_utils.HAS_TRITON", True), without_mla:
            super().check_and_update_config(vllm_config)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """It cannot speculate. The GPU's runner can, slowly, in Triton's interpreter."""
        return "USE_GPU_MODEL_RUNNER" not in os.environ

    @classmethod
    def fp8_dtype(cls):
        return paged.fp8_dtype()

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )
