"""Per-lane arithmetic, logic and comparisons."""

import operator

import numpy as np
from numpy.typing import NDArray

from cdnasim.cohort import LANE_IDS, Cohort
from cdnasim.instruction import EXEC, Instruction, Kind, Operand
from cdnasim.semantics import lanewise, numbers
from cdnasim.semantics.lanewise import Function, define
from cdnasim.semantics.numbers import TYPES, flush_denormals, fma, shift_left, shift_right
from cdnasim.semantics.registry import opcode


def _uniform(type_name: str, sources: int, **functions: Function) -> None:
    """Defines v_<name>_<type> for functions whose operands all have that type."""
    for name, function in functions.items():
        define(f"v_{name}_{type_name}", " ".join([type_name] * (sources + 1)), function)


def _transcendental(function: Function) -> Function:
    """Correctly rounded here; the hardware is within 1 ulp. Neither keeps denormals."""

    def compute(x: NDArray) -> NDArray:
        return flush_denormals(function(flush_denormals(x).astype(np.float64)).astype(np.float32))

    return compute


def _low24(x: NDArray) -> NDArray:
    return x << 8 >> 8


def _permute_bytes(high: NDArray, low: NDArray, selector: NDArray) -> NDArray:
    if (selector == selector.flat[0]).all():
        selector = selector[:1, :1]
    pool = high.astype(np.uint64) << np.uint64(32) | low
    result = np.uint32(0)
    for byte in range(4):
        pick = (selector >> 8 * byte & 0xFF).astype(np.uint64)
        value = pool >> 8 * (pick & 7) & 0xFF
        if (pick > 7).any():
            sign_of_half = (pool >> 16 * (pick & 3) + 15 & 1) * 0xFF
            value = np.where(pick < 8, value, np.where(pick < 12, sign_of_half, (pick > 12) * 0xFF))
        result = result | value.astype(np.uint32) << 8 * byte
    return np.asarray(result)


def _align_bits(high: NDArray, low: NDArray, count: NDArray) -> NDArray:
    return (high.astype(np.uint64) << np.uint64(32) | low) >> (count & 31)


def _shift_add_64(a: NDArray, count: NDArray, c: NDArray) -> NDArray:
    """Counts above 4 do not shift."""
    return shift_left(a, np.where(count & 7 > 4, 0, count & 7)) + c


_BELOW_LANE = (np.uint64(1) << LANE_IDS.astype(np.uint64)) - np.uint64(1)
_BELOW_LANE_LOW, _BELOW_LANE_HIGH = _BELOW_LANE.view(np.uint32).reshape(-1, 2).T

for _t in ("f32", "f16", "u32", "u16"):
    _uniform(_t, 2, add=operator.add, sub=operator.sub, subrev=lambda a, b: b - a)
for _t in ("u32", "i32", "u16", "i16"):
    _uniform(_t, 2, min=np.minimum, max=np.maximum)
for _t in ("u32", "i32"):
    _uniform(_t, 3, **numbers.PICKS_OF_THREE)
for _bits in (16, 32, 64):
    _count = "u16" if _bits == 16 else "u32"
    define(f"v_lshlrev_b{_bits}", f"b{_bits} {_count} b{_bits}", lambda n, x: shift_left(x, n))
    define(f"v_lshrrev_b{_bits}", f"b{_bits} {_count} b{_bits}", lambda n, x: shift_right(x, n))
    define(f"v_ashrrev_i{_bits}", f"i{_bits} {_count} i{_bits}", lambda n, x: shift_right(x, n))

_uniform("f16", 2, mul=operator.mul)
_uniform("f32", 2, mul=operator.mul)
_uniform("f32", 3, fma=fma, fmaak=fma, fmamk=fma)
_uniform("f32", 1, floor=np.floor, ceil=np.ceil, trunc=np.trunc, rndne=np.rint)
_uniform("f32", 1, exp=_transcendental(np.exp2), log=_transcendental(np.log2))
_uniform("f32", 1, rcp=_transcendental(np.reciprocal), rcp_iflag=_transcendental(np.reciprocal))
_uniform("f32", 1, sqrt=_transcendental(np.sqrt), rsq=_transcendental(lambda x: 1 / np.sqrt(x)))
_uniform("f32", 1, fract=lambda x: np.minimum(x - np.floor(x), np.float32(1 - 2**-24)))
define("v_ldexp_f32", "f32 f32 i32", np.ldexp)
define("v_frexp_mant_f32", "f32 f32", lambda x: np.frexp(x)[0])
define("v_frexp_exp_i32_f32", "i32 f32", lambda x: np.frexp(x)[1])

_uniform("b32", 1, mov=np.asarray, accvgpr_mov=np.asarray, bfrev=numbers.reverse_bits)
_uniform("b32", 1, accvgpr_read=np.asarray, accvgpr_write=np.asarray, ffbl=numbers.trailing_zeros)
_uniform("b32", 1, **{"not": operator.invert})
_uniform("b32", 2, **{"and": operator.and_, "or": operator.or_})
_uniform("b32", 2, xor=operator.xor, xnor=lambda a, b: ~(a ^ b), bfm=numbers.bit_mask)
_uniform("b32", 3, and_or=lambda a, b, c: a & b | c, or3=lambda a, b, c: a | b | c)
_uniform("b32", 3, lshl_or=lambda a, n, c: shift_left(a, n) | c, bfi=lambda m, a, b: m & a | ~m & b)
_uniform("b32", 3, perm=_permute_bytes, alignbit=_align_bits)
_uniform("b32", 3, alignbyte=lambda a, b, n: _align_bits(a, b, n << 3))
_uniform("b64", 1, mov=np.asarray)
_uniform("u16", 2, mul_lo=operator.mul)
_uniform("u16", 3, mad_legacy=lambda a, b, c: a * b + c)
_uniform("u32", 1, ffbh=numbers.leading_zeros)
_uniform("i32", 1, ffbh=numbers.leading_sign_bits)
_uniform("u32", 2, mul_lo=operator.mul, mul_hi=numbers.multiply_high)
_uniform("u32", 3, add3=lambda a, b, c: a + b + c, xad=lambda a, b, c: (a ^ b) + c)
_uniform("u32", 3, lshl_add=lambda a, n, c: shift_left(a, n) + c)
_uniform("u32", 3, add_lshl=lambda a, b, n: shift_left(a + b, n))
_uniform("i32", 2, add=operator.add, sub=operator.sub, mul_hi=numbers.multiply_high)
for _s in "ui":
    _two, _three = " ".join([f"{_s}32"] * 3), " ".join([f"{_s}32"] * 4)
    define(f"v_bfe_{_s}32", _three, lambda x, at, width: numbers.bit_field(x, at, width & 31))
    define(f"v_mul_{_s}32_{_s}24", _two, lambda a, b: _low24(a) * _low24(b))
    define(
        f"v_mul_hi_{_s}32_{_s}24", _two, lambda a, b: numbers.multiply_high(_low24(a), _low24(b))
    )
    define(f"v_mad_{_s}32_{_s}24", _three, lambda a, b, c: _low24(a) * _low24(b) + c)
define("v_lshl_add_u64", "u64 u64 u32 u64", _shift_add_64)
define("v_bcnt_u32_b32", "u32 b32 u32", lambda a, b: numbers.count_ones(a) + b)
define(
    "v_mbcnt_lo_u32_b32", "u32 b32 u32", lambda a, b: numbers.count_ones(a & _BELOW_LANE_LOW) + b
)
define(
    "v_mbcnt_hi_u32_b32", "u32 b32 u32", lambda a, b: numbers.count_ones(a & _BELOW_LANE_HIGH) + b
)


@opcode("v_bitop3_b32", modifiers=["bitop3"])
def _truth_table(cohort: Cohort, instruction: Instruction) -> None:
    a, b, c = lanewise.read_sources(cohort, instruction, [np.uint32] * 3)
    table = instruction.modifiers.get("bitop3", 0)
    cohort.write(instruction.operands[0], numbers.truth_table(table, a, b, c))


@opcode("v_fmac_f32", modifiers=lanewise.MODIFIERS)
def _multiply_accumulate(cohort: Cohort, instruction: Instruction) -> None:
    a, b = lanewise.read_sources(cohort, instruction, [np.float32] * 2)
    old = lanewise.in_float_mode(cohort, cohort.read(instruction.operands[0], np.float32))
    lanewise.write_result(cohort, instruction, fma(a, b, old))


@opcode("v_cndmask_b32", modifiers=lanewise.MODIFIERS)
def _select(cohort: Cohort, instruction: Instruction) -> None:
    if_clear, if_set = lanewise.read_sources(cohort, instruction, [np.uint32] * 2)
    chosen = np.where(cohort.read_mask(instruction.sources[2]), if_set, if_clear)
    lanewise.write_result(cohort, instruction, chosen)


@opcode(
    *(f"v_{name}_co_u32" for name in ("add", "sub", "subrev", "addc", "subb", "subbrev")),
    modifiers=lanewise.SDWA_MODIFIERS,
)
def _with_carry(cohort: Cohort, instruction: Instruction) -> None:
    a, b = (x.astype(np.int64) for x in lanewise.read_sources(cohort, instruction, [np.uint32] * 2))
    carry = cohort.read_mask(instruction.sources[2]) if len(instruction.sources) == 3 else 0
    a, b = (b, a) if "rev" in instruction.opcode else (a, b)
    exact = a + b + carry if "add" in instruction.opcode else a - b - carry
    lanewise.write_result(cohort, instruction, exact.astype(np.uint32))
    cohort.write_mask(instruction.operands[1], exact >> 32 != 0)


@opcode("v_mad_u64_u32", "v_mad_i64_i32")
def _wide_multiply_add(cohort: Cohort, instruction: Instruction) -> None:
    wide, narrow = (TYPES[name] for name in instruction.opcode.split("_")[2:])
    a, b, c = lanewise.read_sources(cohort, instruction, [narrow, narrow, wide])
    product = np.multiply(a, b, dtype=wide)
    total = product + c
    # Bit 64 of the exact result: the carry, or for signed operands the sign.
    top = total < c if wide is np.uint64 else (product & c | (product | c) & ~total) < 0
    cohort.write(instruction.operands[0], total)
    cohort.write_mask(instruction.operands[1], top)


def _define_comparison(relation: str, types: list[type], test: Function) -> None:
    @opcode(f"v_cmp_{relation}", f"v_cmpx_{relation}", modifiers=["src0_sel", "src1_sel"])
    def execute(cohort: Cohort, instruction: Instruction) -> None:
        lanes = test(*lanewise.read_sources(cohort, instruction, types))
        cohort.write_mask(instruction.operands[0], lanes)
        if instruction.opcode.startswith("v_cmpx"):
            cohort.write_mask(Operand(Kind.SCALAR, "exec", EXEC, 2), lanes)


def _negated(test: Function) -> Function:
    return lambda a, b: ~test(a, b)


def _in_classes(bits: NDArray, classes: NDArray) -> NDArray:
    """Classes, from bit 0: sNaN, qNaN, -inf, -normal, -denormal, -0, +0, ..., +inf."""
    magnitude = bits & 0x7FFFFFFF
    rank = np.searchsorted([1, 0x00800000, 0x7F800000], magnitude, side="right")
    number = np.where(bits >> 31, 5 - rank, 6 + rank)
    return classes >> np.where(magnitude > 0x7F800000, bits >> 22 & 1, number) & 1 == 1


_FLOAT_RELATIONS = {**numbers.INTEGER_RELATIONS, "lg": lambda a, b: (a < b) | (a > b)}
_FLOAT_RELATIONS |= {f"n{name}": _negated(test) for name, test in _FLOAT_RELATIONS.items()}
_FLOAT_RELATIONS |= {"u": lambda a, b: (a != a) | (b != b), "o": lambda a, b: (a == a) & (b == b)}

for _t in ("f32", "f16"):
    for _name, _test in _FLOAT_RELATIONS.items():
        _define_comparison(f"{_name}_{_t}", [TYPES[_t]] * 2, _test)
for _t in ("u16", "i16", "u32", "i32", "u64", "i64"):
    for _name, _test in {**numbers.INTEGER_RELATIONS, "ne": operator.ne}.items():
        _define_comparison(f"{_name}_{_t}", [TYPES[_t]] * 2, _test)
_define_comparison("class_f32", [np.uint32] * 2, _in_classes)
