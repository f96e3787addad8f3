"""What a tensor's device is, as far as choosing and planning a kernel goes."""

from dataclasses import dataclass
from functools import cache

import torch

from wavepair.core import config, settings


@dataclass(frozen=True)
class Chip:
    arch: str  # "gfx942", "sm_90", "cpu", ...
    compute_units: int = 0
    simulated: bool = False  # the tensors are on the CPU, and cdnasim stands in for the GPU

    @property
    def is_amd_gpu(self) -> bool:
        return self.arch.startswith("gfx") and not self.simulated

    @property
    def is_nvidia_gpu(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def xcds(self) -> int:
        """Dies that workgroups are dealt to in turn. A wrong guess costs only L2 hits."""
        sizes = config.table("devices").get(self.arch, {}).get("units_per_xcd", [])
        return next((self.compute_units // n for n in sizes if self.compute_units % n == 0), 1)


def chip_of(device: torch.device) -> Chip:
    if device.type == "cuda":
        return _gpu(device.index)
    if device.type == "cpu" and (arch := settings.simulated_arch()):
        return Chip(arch, config.table("devices")[arch]["compute_units"], simulated=True)
    return Chip(device.type)


@cache
def _gpu(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        arch = properties.gcnArchName.split(":")[0]  # as in "gfx942:sramecc+:xnack-"
    else:
        arch = f"sm_{properties.major}{properties.minor}"
    return Chip(arch, properties.multi_processor_count)
