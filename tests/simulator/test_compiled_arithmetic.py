"""clang's code for C expressions, against NumPy, bit for bit.

Each expression is compiled twice: on values that differ by lane, for the vector ALU, and on values
that differ only by workgroup, for the scalar ALU.
"""

from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from tests.support.assembly import from_hip, run

COUNT = 2048
TYPES = {
    **{f"{s}{bits}": np.dtype(f"{s}{bits // 8}") for s in "iu" for bits in (8, 16, 32, 64)},
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}
PRELUDE = """
using i8 = signed char; using i16 = short; using i32 = int; using i64 = long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned;
using u64 = unsigned long; using f16 = _Float16; using bf16 = __bf16; using f32 = float;
template <class T> using pair = T __attribute__((ext_vector_type(2)));
#define max __builtin_elementwise_max
#define min __builtin_elementwise_min
#define fma __builtin_elementwise_fma
"""


def each(function):
    """Applies a function of Python's unbounded integers, and wraps the result to 64 bits."""
    return lambda *arrays: np.array(
        [function(*xs) % 2**64 for xs in zip(*(x.tolist() for x in arrays), strict=True)], np.uint64
    )


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def exact_fma(a, b, c):
    """Picks, by exact distance, among the neighbours of the twice-rounded result."""
    rough = (a.astype(float) * b.astype(float) + c.astype(float)).astype(a.dtype)
    for n in np.flatnonzero(np.isfinite(rough) & (rough != 0)):
        exact = Fraction(float(a[n])) * Fraction(float(b[n])) + Fraction(float(c[n]))
        near = [rough[n], *(np.nextafter(rough[n], a.dtype.type(s * np.inf)) for s in (1, -1))]
        rough[n] = min(filter(np.isfinite, near), key=lambda x: abs(Fraction(float(x)) - exact))
    return rough


def extreme(pick):
    """IEEE's minimumNumber or maximumNumber, given Python's min or max."""

    def one(*values):
        numbers = [x for x in values if x == x] or [np.nan]
        return pick(numbers, key=lambda x: (x, np.copysign(1, x)))

    return lambda *arrays: np.array(list(map(one, *arrays)))


def integer_cases(name):
    bits, signed = int(name[1:]), name[0] == "i"
    u, top, limits = f"u{bits}", bits - 1, np.iinfo(TYPES[name])
    wide = "u64" if bits == 64 else "u32"  # so that nothing overflows a signed type

    def clip(x):
        return min(max(x, int(limits.min)), int(limits.max))

    def divisor(b):
        return 3 if b in (0, -1) else b

    safe_b = f"(b == 0 || {'b == -1' if signed else 'false'} ? 3 : b)"
    cases = {
        f"{wide}(a) + b - c": lambda a, b, c: a + b - c,
        f"{wide}(a) * b + c": lambda a, b, c: a * b + c,
        f"{wide}(a) * 1000003 - 77": lambda a, b, c: a * 1000003 - 77,
        f"a / {safe_b}": lambda a, b, c: quotient(a, divisor(b)),
        f"a % {safe_b}": lambda a, b, c: a - quotient(a, divisor(b)) * divisor(b),
        "a / 7": lambda a, b, c: quotient(a, 7),
        f"{wide}(a) << (b & {top})": lambda a, b, c: a << (b & top),
        f"a >> (b & {top})": lambda a, b, c: a >> (b & top),
        f"({wide}(a) << 3) + b": lambda a, b, c: (a << 3) + b,
        "a >> 3 & 0x1f": lambda a, b, c: a >> 3 & 0x1F,
        "(a & b) | (~a & c)": lambda a, b, c: a & b | ~a & c,
        "~(a ^ b) | (c & ~a)": lambda a, b, c: ~(a ^ b) | c & ~a,
        "max(a, max(b, c))": max,
        "min(a, min(b, c))": min,
        "max(min(a, b), min(max(a, b), c))": lambda *xs: sorted(xs)[1],
        "a < b ? c : b >= c ? a : 5": lambda a, b, c: c if a < b else a if b >= c else 5,
        "(a <= b) + 2 * (a == c) + 4 * (b > 90) + 8 * (b != c)": (
            lambda a, b, c: (a <= b) + 2 * (a == c) + 4 * (b > 90) + 8 * (b != c)
        ),
        f"__builtin_popcountg({u}(a))": lambda a, b, c: (a % 2**bits).bit_count(),
        f"__builtin_clzg({u}(a), {bits})": lambda a, b, c: bits - (a % 2**bits).bit_length(),
        f"__builtin_ctzg({u}(a), {bits})": lambda a, b, c: (a & -a).bit_length() - 1 if a else bits,
        f"__builtin_bitreverse{bits}(a)": lambda a, b, c: int(f"{a % 2**bits:0{bits}b}"[::-1], 2),
        f"__builtin_rotateright{bits}(a, b)": (
            lambda a, b, c: (a % 2**bits * (2**bits + 1)) >> (b & top)
        ),
        "__builtin_elementwise_add_sat(a, b)": lambda a, b, c: clip(a + b),
        "__builtin_elementwise_sub_sat(a, b)": lambda a, b, c: clip(a - b),
    }
    return [(name, name, text, each(function)) for text, function in cases.items()]


def float_cases(name):
    cases = {
        "a + b": lambda a, b, c: a + b,
        "-a * __builtin_elementwise_abs(b)": lambda a, b, c: -a * abs(b),
        "2 - a": lambda a, b, c: 2 - a,
        "fma(a, b, c)": exact_fma,
        f"fma(a, {name}(3.25), -c)": lambda a, b, c: exact_fma(a, np.full_like(a, 3.25), -c),
        "a < b ? -c : a": lambda a, b, c: np.where(a < b, -c, a),
        "!(a >= b) + 2 * (a != c) + 4 * __builtin_isunordered(b, c)": (
            lambda a, b, c: ~(a >= b) + 2 * (a != c) + 4 * (np.isnan(b) | np.isnan(c))
        ),
        "__builtin_elementwise_maximumnum(a, b)": lambda a, b, c: extreme(max)(a, b),
        "__builtin_elementwise_minimumnum(a, b)": lambda a, b, c: extreme(min)(a, b),
        "__builtin_elementwise_copysign(a, b)": lambda a, b, c: np.copysign(a, b),
    }
    return [(name, name, text, function) for text, function in cases.items()]


def swapped(x):
    return x.reshape(-1, 2)[:, ::-1].ravel()


def to_integer(source, target):
    """Out of range, C leaves the conversion undefined."""
    low, high = max(np.iinfo(TYPES[target]).min, -6e4 if source == "f16" else -np.inf), 0.4
    high = min(high * np.iinfo(TYPES[target]).max, 6e4 if source == "f16" else np.inf)
    low, high = TYPES[source].type(low), TYPES[source].type(high)
    text = f"a > {source}({float(low)}) && a < {source}({float(high)}) ? {target}(a) : 0"
    return source, target, text, lambda a, b, c: np.where((a > low) & (a < high), a, 0)


def convert(a, b, c):
    return a


def low24(x):
    return (x + 2**23) % 2**24 - 2**23


CASES = [
    *(case for name in TYPES if name[0] in "iu" for case in integer_cases(name)),
    *float_cases("f32"),
    *float_cases("f16"),
    *((name, "f32", "a", convert) for name in TYPES if name != "f32"),
    *((name, "i64", "a", convert) for name in ("i8", "u8", "i16", "u16", "i32", "u32")),
    *((name, "f16", "a", convert) for name in ("f32", "i16", "u16")),
    ("f32", "bf16", "a", convert),
    *(to_integer("f32", name) for name in ("i32", "u32", "i64", "u64")),
    *(to_integer("f16", name) for name in ("i16", "u16")),
    ("u32", "u64", "u64(a) * b + c", each(lambda a, b, c: a * b + c)),
    ("i32", "i64", "i64(a) * b + c", each(lambda a, b, c: a * b + c)),
    ("i32", "i32", "i64(a) * b >> 32", each(lambda a, b, c: a * b >> 32)),
    ("u64", "u64", "(unsigned __int128)(a) * b >> 64", each(lambda a, b, c: a * b >> 64)),
    (
        "u64",
        "u64",
        "a + 0x80000000ul ^ -0x7fff0001l",
        lambda a, b, c: a + 2**31 ^ 2**64 - 0x7FFF0001,
    ),
    (
        "u64",
        "u64",
        "b & 1 ? 0xfffffff0ul : a & 0x80000001ul",
        lambda a, b, c: np.where(b & 1, 2**32 - 16, a & 0x80000001),
    ),
    ("i64", "i64", "i64(u64(a) << 40) >> 44", lambda a, b, c: a << 40 >> 44),
    (
        "i32",
        "i64",
        "i64(i32(u32(a) << 8) >> 8) * (i32(u32(b) << 8) >> 8)",
        each(lambda a, b, c: low24(a) * low24(b)),
    ),
    ("u32", "u32", "(a & 0xffffff) * (b >> 8) + c", lambda a, b, c: (a & 0xFFFFFF) * (b >> 8) + c),
    ("u32", "u32", "__builtin_bswap32(a)", lambda a, b, c: a.byteswap()),
    ("u32", "u32", "a >> 16 | b & 0xffff0000", lambda a, b, c: a >> 16 | b & 0xFFFF0000),
    ("u32", "u32", "a & 0xffff | b << 16", lambda a, b, c: a & 0xFFFF | b << 16),
    (
        "u32",
        "u32",
        "(a >> 8 & 0xff) + i16(b >> 16)",
        lambda a, b, c: (a >> 8 & 0xFF) + (b.view("i4") >> 16),
    ),
    (
        "u32",
        "u32",
        "((1u << (a & 31)) - 1) << (b & 31)",
        each(lambda a, b, c: 2 ** (a & 31) - 1 << (b & 31)),
    ),
    ("u32", "f32", "a >> 16 & 0xff", lambda a, b, c: a >> 16 & 0xFF),
    ("f32", "f32", "a / b", lambda a, b, c: a / b),
    ("f32", "f32", "1 / a", lambda a, b, c: 1 / a),
    ("f32", "f32", "__builtin_sqrtf(a)", lambda a, b, c: np.sqrt(a)),
    (
        "f32",
        "f32",
        "__builtin_floorf(a) + __builtin_ceilf(b)",
        lambda a, b, c: np.floor(a) + np.ceil(b),
    ),
    (
        "f32",
        "f32",
        "__builtin_rintf(a) - __builtin_truncf(b)",
        lambda a, b, c: np.rint(a) - np.trunc(b),
    ),
    ("f32", "f32", "__builtin_ldexpf(a, -70)", lambda a, b, c: np.ldexp(a, -70)),
    (
        "f32",
        "f32",
        "__builtin_elementwise_maximum(a, b)",
        lambda a, b, c: np.where(np.isnan(a) | np.isnan(b), np.nan, extreme(max)(a, b)),
    ),
    ("f32", "f32", "__builtin_fmaxf(__builtin_fmaxf(a, b), c)", extreme(max)),
    (
        "f32",
        "f32",
        "__builtin_fminf(__builtin_fmaxf(a * b, 0), 1) + 1",
        lambda a, b, c: np.fmin(np.fmax(a * b, 0), 1) + 1,
    ),
    (
        "f32",
        "f32",
        "__builtin_fminf(__builtin_fmaxf(a + b, 2), 9)",
        lambda a, b, c: np.fmin(np.fmax(a + b, 2), 9),
    ),
    (
        "f32",
        "i32",
        "__builtin_isnormal(a) + 2 * __builtin_issubnormal(b)",
        lambda a, b, c: (
            (np.isfinite(a) & (abs(a) >= 2**-126)) + 2 * ((abs(b) < 2**-126) & (b != 0))
        ),
    ),
    (
        "f16",
        "f32",
        "fma(f32(a), -f32(b), f32(c))",
        lambda *xs: exact_fma(*(x.astype("f4") * s for x, s in zip(xs, (1, -1, 1), strict=True))),
    ),
    ("pair<f32>", "pair<f32>", "a.yx * b - c", lambda a, b, c: swapped(a) * b - c),
    (
        "pair<f32>",
        "pair<f32>",
        "fma(a, b.yx, pair<f32>{1, 1})",
        lambda a, b, c: exact_fma(a, swapped(b), np.ones_like(a)),
    ),
    ("pair<f32>", "pair<f16>", "__builtin_convertvector(a, pair<f16>)", convert),
    ("pair<f32>", "pair<bf16>", "__builtin_convertvector(a, pair<bf16>)", convert),
    ("pair<f16>", "pair<f16>", "a.yx * b - f16(2)", lambda a, b, c: swapped(a) * b - 2),
    ("pair<f16>", "pair<f16>", "fma(a, -b, c.yx)", lambda a, b, c: exact_fma(a, -b, swapped(c))),
    ("pair<f16>", "pair<f16>", "max(a, b)", lambda a, b, c: extreme(max)(a, b)),
    ("pair<u16>", "pair<u16>", "a * b.yx + c - u16(3)", lambda a, b, c: a * swapped(b) + c - 3),
    (
        "pair<u16>",
        "pair<u16>",
        "min(a << (b & 15), c >> 3)",
        lambda a, b, c: np.minimum(a << (b & 15), c >> 3),
    ),
    (
        "pair<i16>",
        "pair<i16>",
        "max(a >> (b & 15), c)",
        lambda a, b, c: np.maximum(a >> (b & 15), c),
    ),
]


@cache
def kernels(arch):
    source = PRELUDE
    for n, (given, result, text, _) in enumerate(CASES):
        for form, index in (("vector", "WORKGROUP * 64 + THREAD"), ("scalar", "WORKGROUP")):
            source += f"""
            KERNEL {form}{n}({result}* __restrict out, const {given}* __restrict in, u32 stride) {{
                u32 i = {index};
                {given} a = in[i], b = in[i + stride], c = in[i + 2 * stride];
                out[i] = {text};
            }}"""
    return from_hip(source, arch, ["-w", "-ffp-contract=off"])


def element_type(name):
    return TYPES[name.removeprefix("pair<").rstrip(">")]


def operands(dtype, seed):
    """[3, COUNT]: a mixture of random bits, ordinary values and the edges of the range."""
    random, shape = np.random.default_rng(seed), (3, COUNT)
    bits = np.frombuffer(random.bytes(3 * COUNT * dtype.itemsize), dtype).reshape(shape)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = np.array(
            [0, 1, 2, limits.min, limits.max, limits.max - 1, -(dtype.kind == "i")], dtype
        )
        ordinary = bits >> random.integers(0, 8 * dtype.itemsize, shape).astype(dtype)
    else:
        limits = ml_dtypes.finfo(dtype)
        sizes = [0, 0.5, 1, 2.5, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
        edges = np.array([*sizes, *(-x for x in sizes)], dtype)
        ordinary = (4 * random.standard_normal(shape)).astype(dtype)
        bits = np.where(bits != bits, dtype.type(np.nan), bits)  # C says little of signalling NaNs
    kind = random.integers(0, 5, shape)
    return np.where(kind == 0, random.choice(edges, shape), np.where(kind < 3, bits, ordinary))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("n", range(len(CASES)), ids=[f"{c[0]} {c[1]} {c[2]}" for c in CASES])
@np.errstate(all="ignore")
def test_expression(arch, n):
    given, result, _, expected = CASES[n]
    values = operands(element_type(given), seed=n)
    wanted = np.asarray(expected(*values)).astype(element_type(result))
    threads = COUNT // (2 if "pair" in given else 1)
    for form, grid, block in (("vector", threads // 64, 64), ("scalar", 128, 1)):
        out = np.zeros_like(wanted)
        run(
            kernels(arch)[f"{form}{n}"], out, values, np.uint32(threads), grid=[grid], block=[block]
        )
        bits = f"u{out.itemsize}"
        same = (out.view(bits) == wanted.view(bits)) | (out != out) & (wanted != wanted)
        wrong = np.flatnonzero(~same[: COUNT * grid * block // threads])[:3]
        assert not wrong.size, (form, values[:, wrong].T, out[wrong], wanted[wrong])
