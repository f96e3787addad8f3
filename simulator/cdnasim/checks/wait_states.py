"""Dependencies that the hardware does not interlock.

The rules are sections 4.5 and 7.5 of the CDNA3 manual, and 4.5 and 7.6 of CDNA4's. An instruction
is one wait state, and `s_nop n` is n % 16 + 1. Code that is proven on hardware undercuts a few of
them, which `_slack` allows unless the check is strict. The rules for `s_getreg`, `s_movrel` and
fp32 or fp64 matrices are left out, as are those instructions.
"""

from collections.abc import Iterator
from functools import lru_cache

from cdnasim.faults import MissingWaitState
from cdnasim.instruction import (
    EXEC_MASK,
    M0_MASK,
    SCALAR_MASK,
    VCC_MASK,
    VECTOR_MASK,
    Instruction,
    Kind,
    Unit,
)
from cdnasim.matrix_shapes import addend_of, passes

_LONGEST_RULE = 20

Rule = tuple[int, str]  # wait states, and what needs them


class WaitStates:
    def __init__(self, arch: str, strict: bool) -> None:
        self._arch, self._strict = arch, strict
        self.state: tuple[Instruction, ...] = ()  # the latest instructions, newest first

    def issue(self, instruction: Instruction) -> None:
        _check(self._arch, self._strict, self.state, instruction)
        self.state = (instruction, *self.state[: _LONGEST_RULE - 1])


@lru_cache(maxsize=1 << 16)
def _check(arch: str, strict: bool, history: tuple[Instruction, ...], second: Instruction) -> None:
    distance = 0
    for age, first in enumerate(history):
        if first.touches & (second.touches | EXEC_MASK) or _sets_mode(first):
            for needed, cause in _rules(arch, first, second):
                if distance < needed - (0 if strict else _slack(first, history[:age], second)):
                    raise MissingWaitState(
                        f"{cause} needs {needed} wait states after {first}, and has {distance}"
                    )
        distance += first.wait_states


def _slack(first: Instruction, between: tuple[Instruction, ...], second: Instruction) -> int:
    """Wait states that AITER's kernels or clang's output do without."""
    if first.writes & M0_MASK and first.unit is Unit.SALU and "lds" in second.modifiers:
        return 1
    if first.unit is Unit.VMEM and second.unit in (Unit.VMEM, Unit.LDS):
        return 1  # a load into a wide store's data
    if "_swap_" in first.opcode and "_swap_" in second.opcode:
        return 1
    branches = any(instruction.opcode.startswith("s_cbranch") for instruction in between)
    if first.unit is Unit.MATRIX and second.unit is Unit.VALU and branches:
        # Their distances fit a result that is written in register order, one share in each pass.
        result, used = first.operands[0], first.writes & second.touches
        registers_after = first.writes.bit_length() - used.bit_length()
        return registers_after * passes(first) // result.count if used else 0
    return 0


def _rules(arch: str, first: Instruction, second: Instruction) -> Iterator[Rule]:
    if first.unit is Unit.MATRIX:
        yield from _after_matrix(arch, first, second)
    elif first.unit is Unit.VALU:
        yield from _after_vector_result(first, second)
        yield from _after_scalar_result(first, second)
    elif first.unit is Unit.VMEM:
        yield from _after_store(first, second)
    elif _sets_mode(first) and _sets_mode(second):
        yield 2, "a second write to MODE"
    elif first.writes & M0_MASK and second.loads_to_lds:
        yield 1, "a load to LDS through a new M0"  # the manuals omit buffer loads; LLVM pads them


def _sets_mode(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("s_setreg")  # any other register is refused


def _after_matrix(arch: str, first: Instruction, second: Instruction) -> Iterator[Rule]:
    count = passes(first)
    later_chip = int(arch == "gfx950")
    until_written = count + 3 + (later_chip if count > 2 else 0)
    if second.unit is Unit.MATRIX:
        addend = addend_of(second).mask
        if first.writes & second.reads & ~addend or first.writes & _factors(second):
            yield until_written, "a matrix result used as a factor"
        if first.writes == addend and passes(second) == count:
            yield (2 if count == 2 else 0), "a chained accumulator"
            if arch == "gfx950" and first.opcode != second.opcode:
                yield count + 2, "an accumulator passed between opcodes"  # LLVM PR 218363
        elif first.writes & addend:
            yield count + 1 + later_chip, "an overlapping accumulator"
    elif first.writes & second.touches:
        yield until_written, "use of a matrix result"
    elif second.unit is Unit.VALU and second.writes & addend_of(first).mask:
        yield count - 1, "overwriting a matrix instruction's addend"


def _factors(product: Instruction) -> int:
    return product.operands[1].mask | product.operands[2].mask


def _after_vector_result(first: Instruction, second: Instruction) -> Iterator[Rule]:
    result = first.writes & VECTOR_MASK
    if first.opcode.startswith("v_dot"):
        uses = _factors(second) if second.opcode == first.opcode else second.touches
        if result & uses:
            yield 3, "use of a dot product, other than as the same opcode's addend"
    if second.unit is Unit.VALU and _writes_part_of_register(first) and result & second.touches:
        yield 1, "use of a partly written register"
    if not result & second.reads:
        return
    if second.unit is Unit.MATRIX:
        yield 2, "a vector result read by the matrix unit"
    if second.unit is not Unit.VALU:
        return
    if second.encoding == "dpp" or second.opcode.startswith("v_permlane"):
        yield 2, "a vector result read across lanes"
    if second.opcode in ("v_readlane_b32", "v_readfirstlane_b32"):
        yield 1, "a vector result read into a scalar register"
    if first.is_transcendental and not second.is_transcendental:
        yield 1, "use of a transcendental result"


def _writes_part_of_register(instruction: Instruction) -> bool:
    if instruction.opcode.startswith(("v_pk_", "v_fma_mix")):  # their op_sel picks only sources
        return instruction.opcode == "v_fma_mixhi_f16"
    if instruction.opcode.startswith("v_cvt_scalef32_pk_fp4"):
        return True
    selects_high_half = instruction.modifiers.get("op_sel", (0,))[-1]
    return bool(selects_high_half) or instruction.modifiers.get("dst_sel", "DWORD") != "DWORD"


def _after_scalar_result(first: Instruction, second: Instruction) -> Iterator[Rule]:
    result = first.writes & SCALAR_MASK
    lane_access = second.opcode in ("v_readlane_b32", "v_readfirstlane_b32", "v_writelane_b32")
    if result & EXEC_MASK:
        if second.encoding == "dpp":
            yield 5, "DPP under a new EXEC"
        if lane_access or second.unit is Unit.MATRIX or second.opcode.startswith("v_permlane"):
            yield 4, "a cross-lane or matrix instruction under a new EXEC"
    if not result & second.reads:
        return
    if second.unit is Unit.VMEM:
        yield 5, "a scalar register from the vector ALU in an address"
    if second.unit is not Unit.VALU:
        return
    if lane_access and second.operands[-1].mask & result:
        yield 4, "a lane index from the vector ALU"
    if second.opcode.startswith("v_div_fmas") and result & VCC_MASK:
        yield 4, "v_div_fmas under a new VCC"
    takes_carry = second.opcode.startswith(("v_cndmask", "v_addc", "v_subb"))
    if any(source.mask & result for source in second.sources[: -1 if takes_carry else None]):
        yield 2, "a scalar register from the vector ALU as a constant"


def _after_store(first: Instruction, second: Instruction) -> Iterator[Rule]:
    if not first.opcode.endswith(("store_dwordx3", "store_dwordx4")):
        return
    is_buffer = first.opcode.startswith("buffer")
    # The manuals exempt a store with a scalar offset, but hardware needs 1 (LLVM PR 197267).
    delayed = is_buffer and first.operands[3].kind is Kind.SCALAR
    if second.writes & first.operands[0 if is_buffer else 1].mask:
        is_alu = second.unit in (Unit.VALU, Unit.MATRIX)
        yield (2 if is_alu else 1) - delayed, "overwriting a wide store's data"
