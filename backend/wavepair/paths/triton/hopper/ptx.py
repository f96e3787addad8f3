"""What the Hopper kernel needs and Gluon cannot say. All of its inline PTX is here.

A "word" is an int32 that holds two 16-bit values or four FP8 ones. P travels as words, because
Triton carries narrow values around a loop at one register each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _barrier(action: str, group: int) -> str:
    return f"bar.{action} {8 + group}, 256;"  # Triton's own named barriers end at 5


@gluon.jit
def await_turn(group: gl.constexpr) -> None:
    """Blocks a warp group until the other has called `give_turn(group)`."""
    gl.inline_asm_elementwise(_barrier("sync", group), "=r", [], gl.int32, False, 1)


@gluon.jit
def give_turn(group: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_barrier("arrive", group), "=r", [], gl.int32, False, 1)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Whether any of a warp's flags is set, at two flags a thread.

    Each warp gets its own answer, so a branch on it must hold no barrier. No one statement can take
    a tensor and give a scalar, so two share a scope.
    """
    gl.inline_asm_elementwise(
        """{ .reg .pred any;
        setp.ne.b32 any, $2, 0;
        setp.ne.or.b32 any, $3, 0, any;
        vote.sync.any.pred any, any, 0xffffffff;""",
        "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, False, 2,
    )  # fmt: skip
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, any; }", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def pack(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Words of two fp32 values, rounded to `dtype`."""
    code: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def pack_positive(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Words of two fp16, with 0 for a negative value."""
    code: gl.constexpr = "cvt.rn.relu.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def unpack(copies: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The values in words, given each word once for every value in it."""
    count: gl.constexpr = 32 // dtype.primitive_bitwidth
    operands: gl.constexpr = "=r,r,r,r,r" if count == 4 else "=r,r,r"
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", operands, [copies], dtype.value, True, count
    )


@gluon.jit
def max_of_words(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Of fp16 values, half by half."""
    return gl.inline_asm_elementwise("max.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def max_in_word(word: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        """{ .reg .f16 low, high;
        mov.b32 {low, high}, $1;
        max.f16 low, low, high;
        cvt.f32.f16 $0, low; }""",
        "=f,r", [word], gl.float32, True, 1,
    )  # fmt: skip


@gluon.jit
def mask_halves(word: gl.tensor, keep_low: gl.tensor, keep_high: gl.tensor) -> gl.tensor:
    """Each fp16 whose flag is 0 becomes -inf."""
    return gl.inline_asm_elementwise(
        """{ .reg .pred low, high;
        setp.eq.b32 low, $2, 0;
        setp.eq.b32 high, $3, 0;
        mov.b32 $0, $1;
        @low prmt.b32 $0, $0, 0xfc00, 0x3254;
        @high prmt.b32 $0, $0, 0xfc00, 0x5410; }""",
        "=r,r,r,r", [word, keep_low, keep_high], gl.int32, True, 1,
    )  # fmt: skip


@gluon.jit
def exp2(x: gl.tensor) -> gl.tensor:
    """Of words of fp16."""
    return gl.inline_asm_elementwise("ex2.approx.f16x2 $0, $1;", "=r,r", [x], gl.int32, True, 1)


@gluon.jit
def exp2_of_line(x: gl.tensor, slope: gl.tensor, bias: gl.tensor) -> gl.tensor:
    """2^(x * slope + bias), all in words of fp16."""
    return gl.inline_asm_elementwise(
        "fma.rn.f16x2 $0, $1, $2, $3; ex2.approx.f16x2 $0, $0;",
        "=r,r,r,r", [x, slope, bias], gl.int32, True, 1,
    )  # fmt: skip


@gluon.jit
def rounded_line(x: gl.tensor, slope: gl.tensor, bias: gl.tensor) -> gl.tensor:
    """max(round(x * slope + bias), 0) as 16-bit integers, from words of fp16. NaN gives 0x7fff.

    Times the smallest subnormal, an fp16's bits are its rounded value.
    """
    return gl.inline_asm_elementwise(
        "fma.rn.relu.f16x2 $0, $1, $2, $3; mul.rn.f16x2 $0, $0, $4;",
        "=&r,r,r,r,r", [x, slope, bias, 0x00010001], gl.int32, True, 1,
    )  # fmt: skip


@gluon.jit
def low_bytes(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Of the four halves of two words."""
    code: gl.constexpr = "prmt.b32 $0, $1, $2, 0x6420;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def to_fp8(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """One word from two of fp16."""
    return gl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f16x2 low, $1;
        cvt.rn.satfinite.e4m3x2.f16x2 high, $2;
        mov.b32 $0, {low, high}; }""",
        "=r,r,r", [a, b], gl.int32, True, 1,
    )  # fmt: skip


@gluon.jit
def low_bits(count: gl.tensor) -> gl.tensor:
    """A word with so many of its lowest bits set: all of them, from 32 on."""
    code: gl.constexpr = "bmsk.clamp.b32 $0, 0, $1;"
    return gl.inline_asm_elementwise(code, "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def even_then_odd_bytes(x: gl.tensor) -> gl.tensor:
    """Of every four 16-bit values that a thread holds."""
    code: gl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
    return gl.inline_asm_elementwise(code, "=&r,=r,r,r", [x], gl.int16, True, 4)


@gluon.jit
def lane_id() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@gluon.jit
def read_lane(x: gl.tensor, lane: gl.constexpr) -> gl.tensor:
    """Of a vector with one int32 in each lane."""
    index = gl.arange(0, x.shape[0], x.type.layout)
    return gl.max(gl.gather(x, gl.full([1], lane, gl.int32, index.type.layout), 0), 0)


@gluon.jit
def shuffle_in_eights(x: gl.tensor, lane: gl.constexpr) -> gl.tensor:
    """The int64 of that one among each eight lanes."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 low, high;
        mov.b64 {low, high}, $1;
        shfl.sync.idx.b32 low, low, $2, 0x181f, 0xffffffff;
        shfl.sync.idx.b32 high, high, $2, 0x181f, 0xffffffff;
        mov.b64 $0, {low, high}; }""",
        "=l,l,r", [x, lane], gl.int64, False, 1,
    )  # fmt: skip


@gluon.jit
def let_next_kernel_start() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)


@gluon.jit
def wait_for_previous_kernel() -> None:
    """A kernel with a programmatic dependent launch starts before the previous one has ended."""
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, False, 1)
