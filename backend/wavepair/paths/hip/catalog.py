"""The compiled kernels that `configs/hip.toml` lists, and which of them fits a call."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from wavepair.core import config
from wavepair.core.call import FP8_DTYPES, Call, Feature, dtype_name

_CODE_OBJECTS = Path(__file__).parents[2] / "code_objects"
STRIPS = 8  # to a tile; kernels/common/tile.h


@dataclass(frozen=True, eq=False)
class Kernel:
    arch: str
    code_object: str
    dtypes: list[str]
    head_dims: list[list[int]]
    features: list[str]
    threads: int
    strip_rows: int
    block_keys: int
    tile_cost: float
    merge_cost: float
    partial_cost: float
    fp8: bool = False
    persistent: bool = False

    @property
    def tile_rows(self) -> int:
        return STRIPS * self.strip_rows

    @property
    def path(self) -> Path:
        return _CODE_OBJECTS / f"{self.code_object}.hsaco"

    def why_not(self, call: Call) -> str | None:
        if self.fp8 and not call.precision.reduced and call.dtype not in FP8_DTYPES:
            return f"the {self.arch} kernel is for precision='fp8'"
        for dtype in (call.dtype, call.kv_dtype) if self.fp8 else (call.dtype,):
            if (name := dtype_name(dtype)) not in self.dtypes:
                return f"no {self.arch} kernel for {name}"
        if [call.head_dim, call.head_dim_v] not in self.head_dims:
            return f"no {self.arch} kernel for head dims {call.head_dim}/{call.head_dim_v}"
        return call.lacks(*map(Feature, self.features))


@cache
def kernels() -> list[Kernel]:
    return [Kernel(**entry) for entry in config.table("hip")["kernel"]]


def find(call: Call) -> Kernel | str:
    """The kernel for a call, or the first candidate's reason to decline."""
    reasons = []
    for kernel in kernels():
        if kernel.arch == call.chip.arch:
            if (reason := kernel.why_not(call)) is None:
                return kernel
            reasons.append(reason)
    return reasons[0] if reasons else f"no kernel for {call.chip.arch}"
