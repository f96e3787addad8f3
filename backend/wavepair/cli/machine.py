"""The device that the commands run on, and the software around it."""

import platform
from importlib import metadata
from typing import Any, NamedTuple

import torch

import wavepair
from wavepair.cli.worker import ChildError, Worker
from wavepair.core import devices, settings
from wavepair.core.devices import Chip
from wavepair.paths import aiter


class Machine(NamedTuple):
    chip: Chip
    name: str
    gpus: int  # visible; only the first is used
    versions: dict[str, str | None]

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.gpus else torch.device("cpu")

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, **vars(self.chip), "gpus": self.gpus, "versions": self.versions}

    def synchronize(self) -> None:
        if self.gpus:
            torch.cuda.synchronize()


def inspect(worker: Worker) -> Machine:
    """Starting a GPU's driver can hang too, so a child does it."""
    try:
        return worker.call(_inspect)
    except ChildError as error:
        raise ChildError(f"looking for a GPU failed: {error}") from None


def _inspect() -> Machine:
    versions = {
        "wavepair": wavepair.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
        "triton": version("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"),
        "aiter": None if aiter.why_absent() else aiter.installed.version() or "unknown",
    }
    if settings.simulated_arch() or not torch.cuda.is_available():
        chip = devices.chip_of(torch.device("cpu"))
        return Machine(chip, "the simulator" if chip.simulated else "no GPU", 0, versions)
    chip = devices.chip_of(torch.device("cuda", 0))
    return Machine(chip, torch.cuda.get_device_name(0), torch.cuda.device_count(), versions)


def version(*distributions: str) -> str | None:
    """Of the first that is installed."""
    found = (each for name in distributions for each in metadata.distributions(name=name))
    return next((each.version for each in found), None)


def headline(summary: dict[str, Any]) -> str:
    if not summary["compute_units"]:
        return summary["name"]
    others = f", the first of {summary['gpus']}" if summary["gpus"] > 1 else ""
    return (
        f"{summary['name']} ({summary['arch']}, {summary['compute_units']} compute units){others}"
    )
