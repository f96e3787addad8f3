"""A path's answer to a call: a plan that is made once and run many times, or a refusal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from wavepair.core.call import Operands, Result

# Why a path declines. Each distinct reason is logged once, so a reason never quotes a length.
Refusal = str


class BuildError(RuntimeError):
    """From `Plan.run`, before it has written anything: its kernel could not be compiled.

    The dispatcher then bars that kernel, and gives the call to the next path.
    """


class Plan(Protocol):
    """Shared by threads, streams and devices of one kind, so it holds no tensor."""

    @property
    def kernel(self) -> str:
        """The variant that runs."""

    @property
    def workspace_bytes(self) -> int:
        """The most that a run on aligned tensors allocates beside its output and LSE."""

    @property
    def cycles(self) -> float | None:
        """Modelled, for all of its launches. None where there is no model."""

    def run(self, operands: Operands, /) -> Result:
        """The operands fit the planned call. Their strides and addresses differ between runs."""


@dataclass(frozen=True)
class FunctionPlan:
    """The plan of a path that has nothing to prepare."""

    kernel: str
    run: Callable[[Operands], Result]
    workspace_bytes: int = 0
    cycles: float | None = None
