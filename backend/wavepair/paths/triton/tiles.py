"""What `configs/tiles.toml` says about a chip."""

from typing import NamedTuple

import torch

from wavepair.core import config
from wavepair.core.devices import Chip

BLOCK = 128  # tokens that share an FP8 descale; every tile's rows and keys divide it


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def portable(chip: Chip, head_dim: int) -> Tile:
    tables = config.table("tiles")["portable"]
    entries = tables.get(chip.arch) or tables["nvidia" if chip.is_nvidia_gpu else "amd"]
    return Tile(**entries[min((dim for dim in entries if int(dim) >= head_dim), key=int)])


def fp8_dtype(chip: Chip) -> torch.dtype | None:
    name = config.table("tiles")["fp8"].get(chip.arch)
    return getattr(torch, name) if name else None


def fp8_matrix_side(chip: Chip) -> int | None:
    return config.table("tiles")["fp8_matrix_side"].get(chip.arch)
