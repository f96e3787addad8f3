"""Every number in the cycle model: one table per chip, each entry with its source.

The sources' keys are spelled out at the end of docs/reference/cycle-model.md.
"""

from dataclasses import dataclass
from typing import NamedTuple

ASSUMED = "assumed"
FITTED = "fitted"  # to the published cycles of other people's attention loops


@dataclass(frozen=True)
class Parameters:
    """Times are in shader cycles and rates in bytes per cycle."""

    # The vector port, which the waves of a SIMD share: how long an instruction holds it.
    vector_cycles: float
    transcendental_cycles: float
    integer_multiply_cycles: float  # 32-bit factors
    narrow_convert_cycles: float  # for two values, to or from floats of 8 bits or fewer
    norm_convert_cycles: float  # v_cvt_pknorm_*
    lane_swap_cycles: float
    matrix_port_cycles: float
    wide_matrix_port_cycles: float  # f8f6f4 with an 8-bit operand
    scale_port_cycles: float  # more for a scaled matrix instruction, whose prefix reads the scales
    packed_gap_cycles: float  # from the end of a matrix instruction to a packed one
    register_return_cycles: float  # lost to vector instructions for each register that is loaded

    # One wave's instruction stream.
    scale_prefix_cycles: float  # a scaled matrix instruction is issued as two
    vector_to_scalar_cycles: float  # until the scalar unit sees a vector instruction's result
    taken_branch_cycles: float  # from the branch to its target
    fetch_bytes: float
    straddle_cycles: float  # an instruction that spans two fetches, in a run of 8-byte ones
    barrier_cycles: float  # from the last wave's arrival to the next instruction
    register_send_cycles: float  # per data register of an LDS write or a store

    # LDS.
    lds_bytes: float
    lds_read_banks: float
    lds_write_banks: float
    lds_return_rate: float  # to each pair of SIMDs
    lds_queue_entries: float  # for each pair of SIMDs
    lds_latency: float

    # The way to memory.
    memory_issue_cycles: float
    memory_queue_entries: float
    line_bytes: float
    l1_bytes: float
    l1_rate: float
    l1_line_cycles: float  # for each line that an instruction touches
    l1_latency: float
    l2_bytes: float  # per XCD, as are the next two
    l2_read_rate: float
    l2_write_rate: float
    l2_port_rate: float  # one CU's link
    l2_latency: float
    memory_rate: float  # for the whole chip
    memory_latency: float
    scalar_hit_latency: float
    scalar_miss_latency: float

    # The chip.
    compute_units: float
    xcds: float
    workgroup_start_cycles: float  # from a free slot to the first instruction
    launch_cycles: float  # between dependent kernels of a stream
    cold_code_cycles: float  # per 64 bytes of code, once per launch


class Entry(NamedTuple):
    value: float
    source: str


_GFX942 = {
    "vector_cycles": Entry(4, "PCO"),
    "transcendental_cycles": Entry(16, "PCO"),
    "integer_multiply_cycles": Entry(16, ASSUMED),
    "narrow_convert_cycles": Entry(4, ASSUMED),
    "norm_convert_cycles": Entry(4, ASSUMED),
    "lane_swap_cycles": Entry(4, "no such instruction"),
    "matrix_port_cycles": Entry(4, "PCO"),
    "wide_matrix_port_cycles": Entry(4, "no such instruction"),
    "scale_port_cycles": Entry(0, "no such instruction"),
    "packed_gap_cycles": Entry(8, "PCO"),
    "register_return_cycles": Entry(3, FITTED),
    "scale_prefix_cycles": Entry(0, "no such instruction"),
    "vector_to_scalar_cycles": Entry(16, ASSUMED),
    "taken_branch_cycles": Entry(24, ASSUMED),  # as on gfx950
    "fetch_bytes": Entry(32, "PCO"),
    "straddle_cycles": Entry(4, "PCO"),
    "barrier_cycles": Entry(8, ASSUMED),  # G942's 8-wave loop has no room for more than 12
    "register_send_cycles": Entry(4, "G942"),
    "lds_bytes": Entry(64 << 10, "G942"),
    "lds_read_banks": Entry(32, "G942"),
    "lds_write_banks": Entry(32, "G942"),
    "lds_return_rate": Entry(64, ASSUMED),  # half the banks' rate, as on gfx950
    "lds_queue_entries": Entry(8, ASSUMED),  # as on gfx950
    "lds_latency": Entry(52, ASSUMED),  # as on gfx950
    "memory_issue_cycles": Entry(4, ASSUMED),
    "memory_queue_entries": Entry(12, ASSUMED),  # as on gfx950
    "line_bytes": Entry(128, "G942"),
    "l1_bytes": Entry(32 << 10, "SH"),
    "l1_rate": Entry(64, ASSUMED),
    "l1_line_cycles": Entry(1, ASSUMED),
    "l1_latency": Entry(120, ASSUMED),
    "l2_bytes": Entry(4 << 20, "SH"),
    "l2_read_rate": Entry(2048, ASSUMED),
    "l2_write_rate": Entry(1024, ASSUMED),
    "l2_port_rate": Entry(64, ASSUMED),
    "l2_latency": Entry(300, ASSUMED),
    "memory_rate": Entry(3000, ASSUMED),  # 80% of 5.3 TB/s at 1.4 GHz
    "memory_latency": Entry(730, ASSUMED),  # as on gfx950
    "scalar_hit_latency": Entry(40, ASSUMED),
    "scalar_miss_latency": Entry(400, ASSUMED),
    "compute_units": Entry(304, "G942"),
    "xcds": Entry(8, "G942"),
    "workgroup_start_cycles": Entry(529, "PSTALL"),
    "launch_cycles": Entry(4000, ASSUMED),
    "cold_code_cycles": Entry(32, ASSUMED),
}

_GFX950 = {
    "vector_cycles": Entry(4, "GATT"),
    "transcendental_cycles": Entry(8, "GATT"),
    "integer_multiply_cycles": Entry(16, ASSUMED),
    "narrow_convert_cycles": Entry(8, FITTED),
    "norm_convert_cycles": Entry(4, ASSUMED),
    "lane_swap_cycles": Entry(8, ASSUMED),
    "matrix_port_cycles": Entry(8, "GCO"),
    "wide_matrix_port_cycles": Entry(12, ASSUMED),  # LLVM's rule, which it calls approximate
    "scale_port_cycles": Entry(4, FITTED),
    "packed_gap_cycles": Entry(12, "GCO"),
    "register_return_cycles": Entry(1, FITTED),
    "scale_prefix_cycles": Entry(4, ASSUMED),
    "vector_to_scalar_cycles": Entry(16, ASSUMED),
    "taken_branch_cycles": Entry(24, "ALN"),
    "fetch_bytes": Entry(32, "ALN"),
    "straddle_cycles": Entry(4, "ALN"),
    "barrier_cycles": Entry(8, ASSUMED),  # as on gfx942
    "register_send_cycles": Entry(4, ASSUMED),  # as on gfx942
    "lds_bytes": Entry(160 << 10, "GTCP"),
    "lds_read_banks": Entry(64, "GLDS"),
    "lds_write_banks": Entry(32, "HK"),
    "lds_return_rate": Entry(128, "GLDS"),
    "lds_queue_entries": Entry(8, "GLDS"),
    "lds_latency": Entry(52, "GLDS"),  # with 8 on the bus, the middle of its 50 to 70
    "memory_issue_cycles": Entry(4, ASSUMED),
    "memory_queue_entries": Entry(12, "GTCP"),
    "line_bytes": Entry(128, "SH"),
    "l1_bytes": Entry(32 << 10, "GTCP"),
    "l1_rate": Entry(64, ASSUMED),
    "l1_line_cycles": Entry(1, ASSUMED),
    "l1_latency": Entry(120, ASSUMED),
    "l2_bytes": Entry(4 << 20, "SH"),
    "l2_read_rate": Entry(2048, ASSUMED),
    "l2_write_rate": Entry(1024, ASSUMED),
    "l2_port_rate": Entry(64, ASSUMED),
    "l2_latency": Entry(300, ASSUMED),
    "memory_rate": Entry(3800, ASSUMED),  # 80% of 8 TB/s at 1.7 GHz
    "memory_latency": Entry(730, "GTCP"),  # 44 KB per 1000 cycles, 32 KB of it past the queue
    "scalar_hit_latency": Entry(40, ASSUMED),
    "scalar_miss_latency": Entry(400, ASSUMED),
    "compute_units": Entry(256, "GTCP"),
    "xcds": Entry(8, "G942"),
    "workgroup_start_cycles": Entry(529, ASSUMED),  # as on gfx942
    "launch_cycles": Entry(4000, ASSUMED),
    "cold_code_cycles": Entry(32, ASSUMED),
}

TABLES = {"gfx942": _GFX942, "gfx950": _GFX950}


# Where the cautious table differs from the best fit: of the values that still fit the published
# traces, those under which wavepair's loops do worst.
CAUTIOUS: dict[str, dict[str, float]] = {
    "gfx942": {
        "register_return_cycles": 2.25,
        "vector_to_scalar_cycles": 32,
        "barrier_cycles": 12,
        "l1_line_cycles": 2,
    },
    "gfx950": {"wide_matrix_port_cycles": 16, "scale_port_cycles": 0, "norm_convert_cycles": 8},
}


def parameters(arch: str, cautious: bool = False, **overrides: float) -> Parameters:
    """A chip's best fit or its cautious table, with some values replaced."""
    if arch not in TABLES:
        raise ValueError(f"no timing table for {arch!r}; there are: {', '.join(TABLES)}")
    if unknown := overrides.keys() - TABLES[arch].keys():
        raise ValueError(f"no such timing parameter: {', '.join(sorted(unknown))}")
    values = {name: entry.value for name, entry in TABLES[arch].items()}
    return Parameters(**values | (CAUTIOUS[arch] if cautious else {}) | overrides)


def assumed(arch: str) -> dict[str, float]:
    """The entries that nobody has measured directly."""
    entries = TABLES[arch].items()
    return {name: value for name, (value, source) in entries if source in (ASSUMED, FITTED)}
