"""The host's schedule, decoded by the kernels' own code in the simulator."""

import ctypes
from collections import defaultdict

import pytest
import torch

from modelled import jobs
from tests.support.launches import planned
from tests.support.ragged import starts
from wavepair.core import devices
from wavepair.paths.hip import arguments, catalog

STRIP, KEYS = 48, 64


def decode(launch):
    return jobs.of(launch, launch.workgroups, catalog.kernels()[0])


def empty(*shape):
    return torch.empty(*shape, 128, dtype=torch.bfloat16)


def assert_covered_once(work, heads, group, lengths, causal):
    blocks = defaultdict(list)
    for job in work:
        assert len({(x.sequence, x.kv_head, x.first_block, x.end_block) for x in job}) == 1
        for strip in filter(lambda strip: strip.queries, job):
            assert strip.kv_head == strip.head // group
            seen = range(strip.first_block, min(strip.end_block, strip.blocks_seen))
            blocks[strip.sequence, strip.head, strip.first_query, strip.queries] += seen
    expected = {}
    for sequence, (len_q, len_k) in enumerate(lengths):
        for end_query in range(len_q, 0, -STRIP):
            queries = min(STRIP, end_query)
            first_query = end_query - queries
            keys = max(0, first_query + queries + len_k - len_q) if causal else len_k
            for head in range(heads):
                expected[sequence, head, first_query, queries] = list(range(-(-keys // KEYS)))
    assert {strip: sorted(seen) for strip, seen in blocks.items()} == expected


@pytest.mark.parametrize("units", [304, 256, 228, 152, 80, 38, 32, 20])
@pytest.mark.parametrize("causal", [False, True])
def test_every_block_of_every_tile_is_scheduled_once(compute_units, units, causal):
    compute_units(units)
    shapes = (
        (2, 16, 1, 4700, 5000),
        (1, 3, 1, 500, 9000),
        (1, 16, 4, 8000, 8000),
        (2, 14, 7, 99, 999),
    )
    for batch, heads, group, len_q, len_k in shapes:
        k = empty(batch, len_k, heads // group)
        launches, _ = planned(empty(batch, len_q, heads), k, k, causal=causal)
        assert_covered_once(decode(launches[0]), heads, group, [(len_q, len_k)] * batch, causal)


@pytest.mark.parametrize("units", [304, 20])
@pytest.mark.parametrize("group", [1, 3, 8, 20])
def test_packed_sequences_are_scheduled_once(compute_units, units, group):
    compute_units(units)
    q_lengths, k_lengths = [384, 0, 1, 383, 770, 0, 0, 385, 5], [384, 9, 4000, 0, 900, 0, 1, 20, 5]
    k = empty(sum(k_lengths), 2)
    launches, _ = planned(
        *(empty(sum(q_lengths), 2 * group), k, k),
        cu_seqlens_q=starts(q_lengths),
        cu_seqlens_k=starts(k_lengths),
        max_seqlen_q=770,
        max_seqlen_k=4000,
        causal=True,
    )
    lengths = list(zip(q_lengths, k_lengths, strict=True))
    assert_covered_once(decode(launches[0]), 2 * group, group, lengths, True)


def test_rows_before_the_first_sequence_are_not_scheduled():
    """As when a large batch is served in several launches."""
    lengths, k = [400, 9], empty(409, 1)
    launches, _ = planned(
        *(empty(2409, 1), k, k),
        cu_seqlens_q=starts(lengths) + 2000,
        cu_seqlens_k=starts(lengths),
        max_seqlen_q=400,
        max_seqlen_k=400,
        causal=True,
    )
    assert_covered_once(decode(launches[0]), 1, 1, [(n, n) for n in lengths], True)


@pytest.mark.parametrize("causal", [False, True])
def test_a_kv_head_stays_on_one_xcd(causal):
    k = empty(2, 152 * STRIP, 8)
    (launch,), _ = planned(empty(2, 152 * STRIP, 32), k, k, causal=causal)
    xcds = defaultdict(set)
    for workgroup, (job, *_) in enumerate(decode(launch)):
        xcds[job.sequence, job.kv_head].add(workgroup % 8)
    assert {len(used) for used in xcds.values()} == {1}


def test_grouped_heads_share_a_tile():
    k = empty(38, 4096, 8)
    (launch,), _ = planned(empty(38, 2 * STRIP, 32), k, k, causal=True)
    assert [strip.queries for job in decode(launch) for strip in job] == [STRIP] * 8 * 304


def test_causal_tiles_start_longest_first():
    q = empty(1, 8192, 32)
    (launch,), _ = planned(q, q, q, causal=True)
    ends = [job[0].end_block for job in decode(launch)]
    assert ends == sorted(ends, reverse=True)


@pytest.mark.parametrize(
    ("arch", "units", "xcds"),
    [
        *(("gfx942", *pair) for pair in ((304, 8), (228, 6), (152, 4), (80, 4), (38, 1), (20, 1))),
        *(("gfx950", 256, 8), ("gfx950", 32, 1), ("gfx942", 77, 1)),
    ],
)
def test_xcds_follow_from_the_cu_count(arch, units, xcds):
    assert devices.Chip(arch, units).xcds == xcds


def test_division_by_reciprocal_is_exact_below_2_to_the_31():
    for value in [*range(1, 400), 65535, 65537, 2**30, 2**31 - 1]:
        divisor = arguments.divisor(value)
        top = (2**31 - 1) // value * value
        for n in (0, value - 1, value, top - 1, top, 2**31 - 1):
            high_word = ctypes.c_uint32(2 * n).value * divisor.multiplier >> 32
            assert high_word >> divisor.shift == n // value
