"""Other people's loops, rebuilt from their published descriptions for the model to predict.

Only the order of instructions and their addresses matter, so the values computed are nonsense.
"""

from tests.timing.snippets import loop, lower_waves, times, upper_waves

_LANE = "v_and_b32 v1, 63, v0; "


def _ping_pong(setup, phases):
    """Waves 4 to 7 run one phase behind waves 0 to 3."""
    body = "; ".join(f"{phase}; s_barrier" for phase in phases)
    return f"{setup}; {upper_waves('s_barrier')}; {loop(body)}; {lower_waves('s_barrier')}"


def _spread(anchors, fillers):
    """The fillers in order, evenly after the anchors."""
    edges = [len(fillers) * n // len(anchors) for n in range(len(anchors) + 1)]
    groups = zip(anchors, edges, edges[1:], strict=False)
    return "; ".join("; ".join([anchor, *fillers[a:b]]) for anchor, a, b in groups)


# The gfx942 GEMMs of [G942]: 256 x 256 x 64 steps, rows of 128 bytes in LDS, K = 4160.
_MFMA_16 = "v_mfma_f32_16x16x16_f16 a[0:3], v[8:9], v[10:11], a[0:3]"
_ROW_BYTES = 2 * 4160
_READ, _WRITE = "ds_read_b128 v[12:15], v2", "ds_write_b128 v3, v[16:19]"


def _gemm_setup(rows_per_phase):
    """v2 and v3 address LDS through the XOR swizzle, and v4 a row of memory for every 8 lanes."""

    def swizzled(target):  # of row v5 and 16-byte chunk v6
        return (
            f"v_lshrrev_b32 v7, {rows_per_phase - 1}, v5; v_and_b32 v7, 7, v7; "
            f"v_xor_b32 v7, v7, v6; v_lshlrev_b32 v7, 4, v7; v_lshl_add_u32 {target}, v5, 7, v7; "
        )

    return (
        f"{_LANE} v_and_b32 v5, 15, v1; v_lshrrev_b32 v6, 4, v1; {swizzled('v2')}"
        f"v_lshrrev_b32 v5, 3, v0; v_and_b32 v6, 7, v0; {swizzled('v3')}"
        f"v_mul_u32_u24 v4, {_ROW_BYTES}, v5; v_lshl_add_u32 v4, v6, 4, v4; "
        "s_mov_b32 s20, s8; s_mov_b32 s21, s9; s_mov_b32 s22, -1; s_mov_b32 s23, 0x20000; "
        + "".join(f"s_mov_b32 s{32 + n}, {32 * n * _ROW_BYTES}; " for n in range(16))
    )


def _load(rows):
    return f"buffer_load_dwordx4 v[20:23], v4, s[20:23], s{32 + rows // 32} offen"


_NEXT_STEP = "s_add_u32 s20, s20, 128; s_addc_u32 s21, s21, 0"


def gemm_8_waves(rows_per_phase):
    loads = [_load(64 * n) for n in range(8)]
    memory_phases = (
        "; ".join(loads[:4]) + "; " + times(8, _READ),
        "; ".join(loads[4:]) + "; " + times(4, _READ) + _NEXT_STEP + "; ",
        times(8, _READ) + "s_waitcnt vmcnt(4); " + times(4, _WRITE),
        times(4, _READ) + "s_waitcnt vmcnt(0); " + times(4, _WRITE),
    )
    pairs = [(f"{x} s_waitcnt lgkmcnt(0)", times(32, _MFMA_16)) for x in memory_phases]
    return _ping_pong(_gemm_setup(rows_per_phase), [phase for pair in pairs for phase in pair])


def gemm_4_waves(rows_per_phase, writes=True):
    """Two matrix instructions cover each LDS access, and four each load."""
    body = ""
    for region in range(4):
        body += times(8, f"{_READ}; {times(2, _MFMA_16)}")
        body += times(4, f"s_waitcnt vmcnt(12); {_WRITE * writes}; {times(2, _MFMA_16)}")
        body += "".join(f"{_load(128 * region + 32 * n)}; {times(4, _MFMA_16)}" for n in range(4))
        body += times(24, _MFMA_16) + "s_waitcnt lgkmcnt(0); s_barrier; " * (region % 2)
    return _gemm_setup(rows_per_phase) + loop(body + _NEXT_STEP)


# The gfx950 loops. Their LDS layouts are free of conflicts, so lanes read consecutive addresses.
_GFX950_SETUP = (
    f"{_LANE} v_lshlrev_b32 v2, 4, v1; v_lshlrev_b32 v3, 3, v1; v_lshlrev_b32 v4, 4, v0; "
    "s_mov_b32 m0, 0; "
)
_FMA, _MAX3 = "v_fma_f32 v24, v25, v26, v27", "v_max3_f32 v24, v25, v26, v27"
_ADD, _EXP = "v_add_f32 v24, v25, v26", "v_exp_f32 v24, v25"


def _copy_to_lds(threads):
    step = f"s_add_u32 s8, s8, {16 * threads}; s_addc_u32 s9, s9, 0"
    return f"global_load_lds_dwordx4 v4, s[8:9]; {step}"


def memory_bound_gemm(tile_m, tile_n):
    """One step of 64 of [GTCP]'s four-wave GEMM, with buffers enough that only bandwidth binds."""
    mfma = "v_mfma_f32_16x16x32_f16 a[0:3], v[8:11], v[12:15], a[0:3]"
    copies = [_copy_to_lds(256)] * ((tile_m + tile_n) // 32)
    step = _spread([mfma] * (tile_m * tile_n // 512), copies)
    return _GFX950_SETUP + loop(f"{step}; s_waitcnt vmcnt({3 * len(copies)}); s_barrier")


def gluon_attention():
    """One 64-key tile of [GATT]'s kernel with lazy rescaling, by its section 5."""
    product = ["v_mfma_f32_32x32x16_f16 a[0:15], v[8:11], v[12:15], a[0:15]"] * 16
    convert = "v_cvt_pk_f16_f32 v24, v25, v26"
    beside_qk = [_ADD, _EXP] * 12 + [_ADD, _ADD, convert] * 16
    beside_pv = [_MAX3] * 17 + [_ADD, _EXP] * 20
    copies, wait = times(2, _copy_to_lds(512)), "s_waitcnt vmcnt(4) lgkmcnt(0)"
    phases = (
        _fill(product, beside_qk),
        times(32, "ds_read_b64_tr_b16 v[16:17], v3") + copies + wait,
        _fill(product, beside_pv),
        times(16, "ds_read_b128 v[16:19], v2") + copies + wait,
    )
    return _ping_pong(_GFX950_SETUP, phases)


def _fill(products, vector):
    """As many as fit in each product's 24 open cycles."""
    text, vector = "", list(vector)
    for product in products:
        text, room = f"{text}; {product}", 24
        while vector and (room := room - (8 if vector[0] == _EXP else 4)) >= 0:
            text += f"; {vector.pop(0)}"
    return "; ".join([text, *vector])


def zyfa():
    """One 128-key tile: a wave converts 64 probabilities while its partner multiplies."""
    operands = "v[8:15], v[16:23]"
    row_sum = f"v_mfma_f32_16x16x128_f8f6f4 a[16:19], {operands}, a[16:19]"
    qk = f"v_mfma_f32_32x32x64_f8f6f4 a[0:15], {operands}, a[0:15]"
    pv = f"v_mfma_scale_f32_32x32x64_f8f6f4 a[0:15], {operands}, a[0:15], v5, v6 op_sel_hi:[0,0,0]"
    read_k, read_v = times(2, "ds_read_b128 v[28:31], v2"), "ds_read_b64_tr_b8 v[28:29], v3"
    products = [qk] * 8 + [pv] * 8
    reads = [read_k] * 4 + [times(4, read_v)] * 8 + [read_k] * 4  # four products ahead
    steps = [f"s_waitcnt lgkmcnt(8); {x}; {y}" for x, y in zip(products, reads, strict=True)]
    # The statistics of the new scores cannot start before the first product that ends them.
    multiply = "; ".join([row_sum] * 2 + steps[:7] + [_spread(steps[7:], [_MAX3] * 67)])
    convert = times(64, f"{_FMA}; v_cvt_pk_u8_f32 v24, v25, 0, v24")
    copies = times(4, _copy_to_lds(512)) + "s_waitcnt vmcnt(8)"
    return _ping_pong(_GFX950_SETUP, (convert + copies, multiply))
