"""Data-parallel primitives: the first source comes from another lane."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANE_IDS, LANES, Cohort
from cdnasim.instruction import Instruction

_NO_LANE = -1
_ROW, _COLUMN = LANE_IDS & ~15, LANE_IDS & 15  # a row is 16 lanes

_SOURCE_LANES = {
    "quad_perm": lambda picks: LANE_IDS & ~3 | np.array(picks)[LANE_IDS & 3],
    "row_shl": lambda n: np.where(_COLUMN + n < 16, LANE_IDS + n, _NO_LANE),
    "row_shr": lambda n: np.where(n <= _COLUMN, LANE_IDS - n, _NO_LANE),
    "row_ror": lambda n: _ROW | (_COLUMN - n) & 15,
    "wave_shl": lambda _: np.where(LANE_IDS < LANES - 1, LANE_IDS + 1, _NO_LANE),
    "wave_shr": lambda _: LANE_IDS - 1,
    "wave_rol": lambda _: (LANE_IDS + 1) % LANES,
    "wave_ror": lambda _: (LANE_IDS - 1) % LANES,
    "row_mirror": lambda _: LANE_IDS ^ 15,
    "row_half_mirror": lambda _: LANE_IDS ^ 7,
    "row_bcast": lambda n: _ROW - 1 if n == 15 else np.where(LANE_IDS > 31, 31, _NO_LANE),
    "row_newbcast": lambda n: _ROW + n,
}

MODIFIERS = (*_SOURCE_LANES, "row_mask", "bank_mask", "bound_ctrl")


def gather(cohort: Cohort, instruction: Instruction, value: NDArray) -> NDArray:
    moved = value[:, _source_lanes(instruction)]
    return np.where(_has_source(cohort, instruction), moved, value.dtype.type(0))


def written_lanes(cohort: Cohort, instruction: Instruction) -> NDArray[np.bool_]:
    modifiers = instruction.modifiers
    rows, banks = modifiers["row_mask"] >> LANE_IDS // 16, modifiers["bank_mask"] >> _COLUMN // 4
    enabled = (rows & banks & 1).astype(bool)
    return enabled if "bound_ctrl" in modifiers else enabled & _has_source(cohort, instruction)


def _has_source(cohort: Cohort, instruction: Instruction) -> NDArray[np.bool_]:
    lanes = _source_lanes(instruction)
    return (lanes != _NO_LANE) & cohort.active[:, lanes]


@cache
def _source_lanes(instruction: Instruction) -> NDArray:
    (name,) = instruction.modifiers.keys() & _SOURCE_LANES.keys()
    return _SOURCE_LANES[name](instruction.modifiers[name])
