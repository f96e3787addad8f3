"""Runs and checks gfx942 and gfx950 code objects on a CPU. See docs/reference/simulator.md."""

from cdnasim.checks import Check
from cdnasim.code_object import CodeObject, Kernel
from cdnasim.execution import Report, launch
from cdnasim.faults import (
    BarrierMismatch,
    Fault,
    LdsRace,
    MissingWaitCount,
    MissingWaitState,
    OutOfBounds,
    UnknownInstruction,
)
from cdnasim.memory import Buffer

__all__ = [
    "BarrierMismatch",
    "Buffer",
    "Check",
    "CodeObject",
    "Fault",
    "Kernel",
    "LdsRace",
    "MissingWaitCount",
    "MissingWaitState",
    "OutOfBounds",
    "Report",
    "UnknownInstruction",
    "launch",
]
