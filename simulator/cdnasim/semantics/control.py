"""Program flow. The executor acts on these; they change no register."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import VCC, Instruction
from cdnasim.semantics.registry import opcode

_TAKEN: dict[str, Callable[[Cohort], NDArray | np.bool_]] = {
    "s_branch": lambda cohort: np.ones_like(cohort.scc),
    "s_cbranch_scc0": lambda cohort: ~cohort.scc,
    "s_cbranch_scc1": lambda cohort: cohort.scc,
    "s_cbranch_vccz": lambda cohort: ~cohort.scalar[VCC : VCC + 2].any(axis=0),
    "s_cbranch_vccnz": lambda cohort: cohort.scalar[VCC : VCC + 2].any(axis=0),
    "s_cbranch_execz": lambda cohort: ~cohort.active.any(axis=1),
    "s_cbranch_execnz": lambda cohort: cohort.active.any(axis=1),
}


@opcode(*_TAKEN, "s_setpc_b64", "s_barrier", "s_endpgm", "s_nop", "v_nop", "s_setprio", "s_sleep")
@opcode("s_waitcnt", modifiers=["vmcnt", "lgkmcnt", "expcnt"])
def _no_effect(cohort: Cohort, instruction: Instruction) -> None:
    pass


def next_pcs(cohort: Cohort, instruction: Instruction) -> NDArray | None:
    """Where each wave goes after a branch; None for any other instruction."""
    if instruction.opcode == "s_setpc_b64":
        return cohort.read_scalar(instruction.operands[0], np.int64) - cohort.machine.image_address
    if instruction.opcode not in _TAKEN:
        return None
    return np.where(_TAKEN[instruction.opcode](cohort), instruction.branch_target, cohort.pc)
