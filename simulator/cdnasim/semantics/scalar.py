"""The scalar ALU."""

import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import Cohort
from cdnasim.instruction import EXEC, Instruction, Kind, Operand
from cdnasim.semantics import numbers
from cdnasim.semantics.numbers import TYPES
from cdnasim.semantics.registry import opcode

_EXEC = Operand(Kind.SCALAR, "exec", EXEC, 2)

Function = Callable[..., NDArray]


def _define(name: str, signature: str, function: Function, scc: Function | None = None) -> None:
    """`signature` gives the result's type, then the sources'. `scc` takes result and sources."""
    result_type, *source_types = (TYPES[word] for word in signature.split())

    @opcode(name)
    def execute(cohort: Cohort, instruction: Instruction) -> None:
        sources = list(map(cohort.read_scalar, instruction.sources, source_types))
        result = function(*sources).astype(result_type)
        if scc:
            cohort.scc[:] = scc(result, *sources)
        cohort.write_scalar(instruction.operands[0], result)


def _nonzero(result: NDArray, *sources: NDArray) -> NDArray:
    return result != 0


def _overflows(function: Function) -> Function:
    return lambda result, *sources: function(*(x.astype(np.int64) for x in sources)) != result


_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

for _t in ("b32", "b64"):
    for _name, _function in _LOGIC.items():
        _define(f"s_{_name}_{_t}", f"{_t} {_t} {_t}", _function, _nonzero)
    _define(f"s_mov_{_t}", f"{_t} {_t}", np.copy)
    _define(f"s_not_{_t}", f"{_t} {_t}", operator.invert, _nonzero)
    _define(f"s_brev_{_t}", f"{_t} {_t}", numbers.reverse_bits)
    _define(f"s_lshl_{_t}", f"{_t} {_t} u32", numbers.shift_left, _nonzero)
    _define(f"s_lshr_{_t}", f"{_t} {_t} u32", numbers.shift_right, _nonzero)
    _define(f"s_bcnt1_i32_{_t}", f"i32 {_t}", numbers.count_ones, _nonzero)
    _define(f"s_ff1_i32_{_t}", f"i32 {_t}", numbers.trailing_zeros)
    _define(f"s_flbit_i32_{_t}", f"i32 {_t}", numbers.leading_zeros)

for _t in ("u32", "i32"):
    _three = f"{_t} {_t} {_t}"
    _define(f"s_add_{_t}", _three, operator.add, _overflows(operator.add))
    _define(f"s_sub_{_t}", _three, operator.sub, _overflows(operator.sub))
    _define(f"s_min_{_t}", _three, np.minimum, lambda _, a, b: a < b)
    _define(f"s_max_{_t}", _three, np.maximum, lambda _, a, b: a >= b)
    _define(f"s_mul_hi_{_t}", _three, numbers.multiply_high)

for _t in ("u32", "i32", "u64", "i64"):
    _define(
        f"s_bfe_{_t}",
        f"{_t} {_t} u32",
        lambda a, b: numbers.bit_field(a, b, b >> 16 & 0x7F),
        _nonzero,
    )

for _n in range(1, 5):
    _shift_add = lambda a, b, n=_n: (a << n) + b  # noqa: E731
    _define(f"s_lshl{_n}_add_u32", "u32 u32 u32", _shift_add, _overflows(_shift_add))

_define("s_mul_i32", "i32 i32 i32", operator.mul)
_define("s_ashr_i32", "i32 i32 u32", numbers.shift_right, _nonzero)
_define("s_ashr_i64", "i64 i64 u32", numbers.shift_right, _nonzero)
_define("s_abs_i32", "i32 i32", np.abs, _nonzero)
_define("s_absdiff_i32", "i32 i32 i32", lambda a, b: np.abs(a - b), _nonzero)
_define("s_flbit_i32", "i32 i32", numbers.leading_sign_bits)
_define("s_flbit_i32_i64", "i32 i64", numbers.leading_sign_bits)
_define("s_bfm_b32", "b32 u32 u32", numbers.bit_mask)
_define("s_bfm_b64", "b64 u32 u32", lambda a, b: numbers.bit_mask(a.astype(np.uint64), b))
_define("s_movk_i32", "i32 i16", np.copy)
_define("s_sext_i32_i16", "i32 i16", np.copy)
_define("s_sext_i32_i8", "i32 i32", lambda a: a.astype(np.int8))
_define("s_pack_ll_b32_b16", "b32 b32 b32", lambda a, b: a & 0xFFFF | b << 16)
_define("s_pack_lh_b32_b16", "b32 b32 b32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
_define("s_pack_hh_b32_b16", "b32 b32 b32", lambda a, b: a >> 16 | b & 0xFFFF0000)


def _define_test(name: str, signature: str, test: Function) -> None:
    source_types = [TYPES[word] for word in signature.split()]

    @opcode(name)
    def execute(cohort: Cohort, instruction: Instruction) -> None:
        cohort.scc[:] = test(*map(cohort.read_scalar, instruction.operands, source_types))


for _name, _function in {**numbers.INTEGER_RELATIONS, "lg": operator.ne}.items():
    for _sign in "iu":
        _define_test(f"s_cmp_{_name}_{_sign}32", f"{_sign}32 {_sign}32", _function)
        _define_test(f"s_cmpk_{_name}_{_sign}32", f"{_sign}32 {_sign}16", _function)
_define_test("s_cmp_eq_u64", "u64 u64", operator.eq)
_define_test("s_cmp_lg_u64", "u64 u64", operator.ne)
for _t in ("b32", "b64"):
    _define_test(f"s_bitcmp0_{_t}", f"{_t} u32", lambda a, b: numbers.shift_right(a, b) % 2 == 0)
    _define_test(f"s_bitcmp1_{_t}", f"{_t} u32", lambda a, b: numbers.shift_right(a, b) % 2 == 1)


@opcode("s_addc_u32", "s_subb_u32")
def _with_carry(cohort: Cohort, instruction: Instruction) -> None:
    a, b = (cohort.read_scalar(x, np.uint32).astype(np.int64) for x in instruction.sources)
    exact = a + b + cohort.scc if instruction.opcode == "s_addc_u32" else a - b - cohort.scc
    cohort.scc[:] = exact >> 32 != 0
    cohort.write_scalar(instruction.operands[0], exact.astype(np.uint32))


@opcode("s_addk_i32", "s_mulk_i32")
def _with_immediate(cohort: Cohort, instruction: Instruction) -> None:
    register, immediate = instruction.operands
    a = cohort.read_scalar(register, np.int32).astype(np.int64)
    b = cohort.read_scalar(immediate, np.int16)
    if instruction.opcode == "s_addk_i32":
        cohort.scc[:] = a + b != (a + b).astype(np.int32)
    exact = a + b if instruction.opcode == "s_addk_i32" else a * b
    cohort.write_scalar(register, exact.astype(np.int32))


@opcode("s_cselect_b32", "s_cselect_b64")
def _select(cohort: Cohort, instruction: Instruction) -> None:
    a, b = (cohort.read_scalar(x, TYPES[instruction.opcode[-3:]]) for x in instruction.sources)
    cohort.write_scalar(instruction.operands[0], np.where(cohort.scc, a, b))


@opcode("s_bitset0_b32", "s_bitset1_b32")
def _set_bit(cohort: Cohort, instruction: Instruction) -> None:
    old, index = (cohort.read_scalar(x, np.uint32) for x in instruction.operands)
    bit = numbers.shift_left(np.ones_like(old), index)
    new = old | bit if instruction.opcode == "s_bitset1_b32" else old & ~bit
    cohort.write_scalar(instruction.operands[0], new)


@opcode(*(f"s_{name}_saveexec_b64" for name in _LOGIC))
def _save_exec(cohort: Cohort, instruction: Instruction) -> None:
    old = cohort.read_scalar(_EXEC, np.uint64)
    source = cohort.read_scalar(instruction.operands[1], np.uint64)
    new = _LOGIC[instruction.opcode.split("_")[1]](source, old)
    cohort.write_scalar(instruction.operands[0], old)
    cohort.write_scalar(_EXEC, new)
    cohort.scc[:] = new != 0


@opcode("s_getpc_b64")
def _get_pc(cohort: Cohort, instruction: Instruction) -> None:
    address = cohort.machine.image_address + cohort.pc
    cohort.write_scalar(instruction.operands[0], np.array([address], np.uint64))
