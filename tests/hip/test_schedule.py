"""The host's schedule, decoded by the kernels' own code in the simulator."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from modelled import estimate, jobs, ours
from modelled.problem import Problem
from tests.hip.calls import asking_for, call, distinct, each
from tests.support.ragged import starts
from wavepair.core import devices
from wavepair.core.call import Operands
from wavepair.paths import hip
from wavepair.paths.hip import params, tiles

GEOMETRIES = distinct("waves", "wave_rows", "block_keys", "max_jobs")
GFX942 = next(kernel for kernel in GEOMETRIES if kernel.code_object.arch == "gfx942")
COMPUTE_UNITS = {"gfx942": [304, 228, 152, 80, 38, 20], "gfx950": [256, 32]}


def scheduled(kernel, lengths, heads, group=1, units=304, first_row=0, **fields):
    """The call, and each job's work for each wave. `lengths` are of queries and keys."""
    chip = devices.Chip(kernel.code_object.arch, units, simulated=True)
    q_lengths, k_lengths = zip(*lengths, strict=True)
    fields = asking_for(kernel, kernel.qk) | {"kv_heads": heads // group, "page_size": 0} | fields
    asked = call(chip, len(lengths), heads, max(q_lengths), max(k_lengths), **fields)
    rows, packing = [(asked.batch, asked.seqlen_q), (asked.batch, asked.seqlen_k)], {}
    if asked.varlen:
        asked = asked._replace(packed_queries=first_row + sum(q_lengths))
        rows = [(asked.packed_queries,), (sum(k_lengths),)]
        packing = {"cu_seqlens_q": starts(q_lengths) + first_row, "cu_seqlens_k": starts(k_lengths)}
    q = torch.empty(*rows[0], heads, kernel.head_dim, dtype=asked.dtype)
    k = torch.empty(*rows[1], asked.kv_heads, kernel.head_dim, dtype=asked.dtype)
    (launch, *_), _ = hip.plan(asked).launches(Operands(q, k, k, **packing))
    count = params.unpack(kernel.code_object, launch.arguments)["jobs"]
    return asked, jobs.of(launch, count, kernel)


def assert_covered_once(kernel, lengths, *sizes, **fields):
    asked, work = scheduled(kernel, lengths, *sizes, **fields)
    blocks = defaultdict(list)
    for job in work:
        assert len({(x.sequence, x.kv_head, x.first_block, x.end_block) for x in job}) == 1
        for wave in filter(lambda wave: wave.queries, job):
            assert wave.kv_head == wave.head // asked.group
            seen = range(wave.first_block, min(wave.end_block, wave.blocks_seen))
            blocks[wave.sequence, wave.head, wave.first_query, wave.queries] += seen
    expected = {}
    for sequence, (seqlen_q, seqlen_k) in enumerate(lengths):
        for end_query in range(seqlen_q, 0, -kernel.wave_rows):
            queries = min(kernel.wave_rows, end_query)
            keys = max(0, end_query + seqlen_k - seqlen_q) if asked.causal else seqlen_k
            seen = list(range(-(-keys // kernel.block_keys)))
            for head in range(asked.heads):
                expected[sequence, head, end_query - queries, queries] = seen
    assert {wave: sorted(seen) for wave, seen in blocks.items()} == expected


@each(GEOMETRIES)
@pytest.mark.parametrize("causal", [False, True])
def test_every_block_of_every_tile_is_scheduled_once(kernel, causal):
    shapes = (
        (2, 16, 1, 4700, 5000),
        (1, 3, 1, 500, 9000),
        (1, 16, 4, 8000, 8000),
        (2, 14, 7, 99, 999),
    )
    for units in COMPUTE_UNITS[kernel.code_object.arch]:
        for batch, heads, group, *lengths in shapes:
            assert_covered_once(kernel, [lengths] * batch, heads, group, units, causal=causal)


@each(GEOMETRIES)
@pytest.mark.parametrize("group", [1, 3, 8, 20])
def test_packed_sequences_are_scheduled_once(kernel, group):
    q_lengths, k_lengths = [384, 0, 1, 383, 770, 0, 0, 385, 5], [384, 9, 4000, 0, 900, 0, 1, 20, 5]
    lengths = list(zip(q_lengths, k_lengths, strict=True))
    most, *_, fewest = COMPUTE_UNITS[kernel.code_object.arch]
    for units in (most, fewest):
        assert_covered_once(kernel, lengths, 2 * group, group, units, causal=True, varlen=True)


def test_rows_before_the_first_sequence_are_not_scheduled():
    """As when a large batch is gathered a few sequences at a time."""
    assert_covered_once(GFX942, [(400, 400), (9, 9)], 1, first_row=2000, causal=True, varlen=True)


@each(GEOMETRIES)
@pytest.mark.parametrize(("batch", "queries"), [(3, 500), (300, 100), (1, 40000)])
def test_the_hosts_runs_add_up_to_the_kernels_tiles(kernel, batch, queries):
    """Exactly for the first call. The others have too many tiles to list one by one."""
    lengths = [(queries, queries + 500)] * batch
    asked, work = scheduled(kernel, lengths, 3, 3, units=1, causal=True, varlen=True)
    runs = tiles.of_head(kernel, asked)
    assert tiles.count(runs) == len(work) and len(runs) < 30
    listed = [run.blocks for run in runs for _ in range(run.tiles)]
    real = [job[0].blocks_seen for job in work]
    assert listed == real if batch == 3 else sum(listed) == pytest.approx(sum(real), rel=0.01)


@pytest.mark.parametrize("causal", [False, True])
def test_a_kv_head_stays_on_one_xcd(causal):
    tokens = 152 * GFX942.wave_rows
    _, work = scheduled(GFX942, [(tokens, tokens)] * 2, 32, 4, causal=causal)
    xcds = defaultdict(set)
    for workgroup, (job, *_) in enumerate(work):
        xcds[job.sequence, job.kv_head].add(workgroup % 8)
    assert {len(used) for used in xcds.values()} == {1}


def test_grouped_heads_share_a_tile():
    _, work = scheduled(GFX942, [(2 * GFX942.wave_rows, 4096)] * 38, 32, 4, causal=True)
    assert [wave.queries for job in work for wave in job] == [GFX942.wave_rows] * 8 * 304


def test_causal_tiles_start_longest_first():
    ends = [job[0].end_block for job in scheduled(GFX942, [(8192, 8192)], 32, causal=True)[1]]
    assert ends == sorted(ends, reverse=True)


@each([kernel for kernel in GEOMETRIES if kernel.persistent])
@pytest.mark.parametrize("units", [256, 32])
@pytest.mark.parametrize(("heads", "tokens"), [(32, 16384), (128, 2048), (40, 9000), (64, 4000)])
def test_persistent_workgroups_get_even_shares_of_causal_tiles(kernel, units, heads, tokens):
    arch, dtype = kernel.code_object.arch, asking_for(kernel, kernel.qk)["dtype"]
    problem = Problem(
        arch, ((tokens, tokens),), heads, heads, True, dtype=dtype, compute_units=units
    )
    problem = replace(problem, head_dims=(kernel.head_dim, kernel.head_dim_v))
    if kernel.paged:
        problem = replace(problem, varlen=True, page_size=8)
    step = estimate.attention_step(ours, problem)
    assert sorted(n for queue in step.queues for n in queue) == list(range(len(step.jobs)))
    assert max(map(len, step.queues)) <= kernel.max_jobs
    assert sum(job.queries for job in step.jobs) == heads * tokens
    work = [sum(step.jobs[n].blocks + 3 for n in queue) for queue in step.queues]
    assert max(work) < 1.05 * sum(work) / len(work)


@pytest.mark.parametrize(
    ("arch", "units", "xcds"),
    [
        *(("gfx942", *pair) for pair in ((304, 8), (228, 6), (152, 4), (80, 4), (38, 1), (20, 1))),
        *(("gfx950", 256, 8), ("gfx950", 32, 1), ("gfx942", 77, 1)),
    ],
)
def test_xcds_follow_from_the_cu_count(arch, units, xcds):
    assert devices.Chip(arch, units).xcds == xcds
