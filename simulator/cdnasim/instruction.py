"""One decoded instruction: its operands, its execution unit and the registers it touches."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

VCC, M0, EXEC = 106, 124, 126  # their places in the scalar register file
SCALAR_REGISTERS = 128

# A set of registers is an int: bit n is scalar register n, and bit 128 + n is vector register n.
SCALAR_MASK = (1 << SCALAR_REGISTERS) - 1
VECTOR_MASK = ~SCALAR_MASK
VCC_MASK, M0_MASK, EXEC_MASK = 3 << VCC, 1 << M0, 3 << EXEC


class Unit(Enum):
    CONTROL = "control"  # waits, barriers, branches and no-ops
    SALU = "scalar ALU"
    SMEM = "scalar memory"
    VALU = "vector ALU"
    MATRIX = "matrix"
    LDS = "LDS"
    VMEM = "vector memory"


class Kind(Enum):
    VECTOR = "vector"  # accumulation registers are the upper part of the same file
    SCALAR = "scalar"
    CONSTANT = "constant"
    WORD = "word"  # anything else, such as `off`


@dataclass(frozen=True)
class Operand:
    kind: Kind
    text: str
    index: int = 0
    count: int = 0
    value: int | float = 0
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    @property
    def mask(self) -> int:
        first = self.index + (SCALAR_REGISTERS if self.kind is Kind.VECTOR else 0)
        return ((1 << self.count) - 1) << first


_CONTROL = re.compile(r"s_(nop|waitcnt|barrier|endpgm|setprio|sleep|branch|cbranch_\w+|setpc_b64)$")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_NO_DESTINATION = re.compile(
    r"s_(cmp|bitcmp|setreg)|ds_write|ds_add_u32|\w+_store_|global_load_lds|v_nop"
)
_TWO_DESTINATIONS = re.compile(r"v_\w+_co_u32|v_mad_[iu]64|v_div_scale|v_(permlane\d+_)?swap")
_READS_DESTINATION = re.compile(
    r"s_(addk|mulk|cmov|bitset)|v_(fmac|smfmac|dot\d+c|writelane|(permlane\d+_)?swap)"
    r"|v_(cvt(_scalef32)?_pk_(fp8|bf8)_f32|cvt_scalef32_pk_fp4|fma_mix(lo|hi))"
)


@dataclass(frozen=True, eq=False)
class Instruction:
    address: int
    size: int  # bytes
    text: str
    opcode: str  # without its encoding suffix
    encoding: str  # "e32", "e64", "dpp", "sdwa" or ""
    operands: tuple[Operand, ...]
    modifiers: dict[str, Any]  # `offen` is True, `offset:16` is 16, `op_sel:[0,1]` is (0, 1)

    def __str__(self) -> str:
        return f"`{self.text}` at {self.address:#x}"

    @cached_property
    def unit(self) -> Unit:
        if _CONTROL.match(self.opcode):
            return Unit.CONTROL
        for prefixes, unit in (
            (("s_load", "s_buffer_load"), Unit.SMEM),
            (("s_",), Unit.SALU),
            (("v_mfma", "v_smfmac"), Unit.MATRIX),
            (("v_",), Unit.VALU),
            (("ds_",), Unit.LDS),
        ):
            if self.opcode.startswith(prefixes):
                return unit
        return Unit.VMEM

    @cached_property
    def is_transcendental(self) -> bool:
        return bool(_TRANSCENDENTAL.match(self.opcode))

    @cached_property
    def wait_states(self) -> int:
        """What it adds to the distance between the instructions around it."""
        return 1 + (int(self.operands[0].value) % 16 if self.opcode == "s_nop" else 0)

    @cached_property
    def branch_target(self) -> int:
        dwords = (int(self.operands[0].value) + 0x8000) % 0x10000 - 0x8000
        return self.address + self.size + 4 * dwords

    @cached_property
    def loads_to_lds(self) -> bool:
        return "lds" in self.modifiers or self.opcode.startswith("global_load_lds")

    @cached_property
    def destinations(self) -> tuple[Operand, ...]:
        if self.unit is Unit.CONTROL or self.loads_to_lds or _NO_DESTINATION.match(self.opcode):
            return ()
        return self.operands[: 2 if _TWO_DESTINATIONS.match(self.opcode) else 1]

    @cached_property
    def sources(self) -> tuple[Operand, ...]:
        return self.operands[len(self.destinations) :]

    @cached_property
    def writes(self) -> int:
        sets_exec = self.opcode.startswith("v_cmpx") or "saveexec" in self.opcode
        return _union(self.destinations) | (EXEC_MASK if sets_exec else 0)

    @cached_property
    def reads(self) -> int:
        """Leaves out the use of EXEC as the lane mask."""
        keeps_part = _READS_DESTINATION.match(self.opcode) or "UNUSED_PRESERVE" in self.text
        mask = _union(self.operands if keeps_part else self.sources)
        if self.opcode.startswith(("s_cbranch_vcc", "v_div_fmas")):
            mask |= VCC_MASK
        return mask | (M0_MASK if self.loads_to_lds else 0)

    @cached_property
    def touches(self) -> int:
        return self.reads | self.writes


def _union(operands: tuple[Operand, ...]) -> int:
    mask = 0
    for operand in operands:
        mask |= operand.mask
    return mask
