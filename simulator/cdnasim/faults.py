"""The reasons a simulated launch stops."""

from cdnasim.instruction import Instruction


class Fault(Exception):
    """The kernel did something that is wrong, or unsafe, on hardware."""

    def __init__(self, reason: str, instruction: Instruction | None = None) -> None:
        super().__init__(reason)
        self.instruction = instruction  # the executor fills this in where the raiser cannot
        self.kernel = ""

    def __str__(self) -> str:
        return f"{self.kernel}: {self.instruction}: {self.args[0]}"


class UnknownInstruction(Fault):
    """An opcode, operand or modifier that the simulator has no semantics for."""


class OutOfBounds(Fault):
    """An access outside the launch's buffers, the workgroup's LDS or the wave's registers."""


class MissingWaitCount(Fault):
    """A load's destination was touched before an `s_waitcnt` covered the load."""


class MissingWaitState(Fault):
    """Two dependent instructions are closer than the hardware allows."""


class LdsRace(Fault):
    """Two waves touched the same LDS byte, one of them writing, with no barrier between."""


class BarrierMismatch(Fault):
    """A wave ended while another of its workgroup waited at a barrier."""
