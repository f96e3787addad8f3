"""The scheduler warp: it chooses each program's next tile, and tells the other warps.

A tile is 128 rows: `tokens` queries of `pack` heads that share a KV head.

Batched tiles are dealt round-robin, head by head, so the programs share K and V in L2. A causal
head is ordered last, first, second last, second, and dealt two at a time, so that every deal costs
the same. Varlen tiles are drawn from `work_list` as programs fall idle, longest first. So
are sparse ones, from the queue of `sparse.lists`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from wavepair.paths.triton.arguments import Problem
from wavepair.paths.triton.hopper import ptx
from wavepair.paths.triton.hopper.layouts import KEYS, ROWS, lanes
from wavepair.paths.triton.hopper.quantize import first_block_of
from wavepair.paths.triton.hopper.shared import TILE_RING, TILE_WORDS, Shared, arrive_together
from wavepair.paths.triton.hopper.work_list import ENTRY_WORDS, SEQUENCES, SPLIT_TILES
from wavepair.paths.triton.sequences import Span, clamp, span_of
from wavepair.paths.triton.sparse.lists import Lists

_L2_KEYS = gl.constexpr(32768)  # 16 MiB of K and V in 16 bits


class Job(NamedTuple):
    exists: Any
    sequence: Any
    head: Any  # the first of the tile's
    first_token: Any  # in its sequence
    split: Any
    splits: Any
    partial: Any  # the index of its partial result, or -1 if it writes the output itself


class Tile(NamedTuple):
    """After a program's last tile comes one that does not exist, of one block with no keys."""

    exists: Any
    sequence: Any
    head: Any
    kv_head: Any
    partial: Any
    q_row: Any  # in q and in the output
    tokens: Any
    k_start: Any  # the sequence's first row in K and V; if quantized, its first block
    seqlen_k: Any
    # The first token sees keys [window_start, window_end), and each later one a key further on.
    window_start: Any
    window_end: Any
    # Block j begins at first_key + j * KEYS. Blocks are taken last to first, and there is at least
    # one. Those in [unmasked_start, unmasked_end) are seen whole by every row; the last never is.
    first_key: Any
    blocks: Any
    unmasked_start: Any
    unmasked_end: Any
    number: Any  # in a sparse call's lists


@gluon.jit
def wait_for_tile(shared: Shared, nth: gl.tensor) -> Tile:
    mbarrier.wait(shared.tile_full.index(nth & (TILE_RING - 1)), nth // TILE_RING & 1)
    return read_tile(shared, nth)


@gluon.jit
def read_tile(shared: Shared, nth: gl.tensor) -> Tile:
    fields = ()
    for at in gl.static_range(len(Tile._fields)):
        word = shared.tiles.index((nth & (TILE_RING - 1)) * TILE_WORDS + at)
        fields += (gl.max(word.load(lanes(gl.num_warps())), 0),)  # type: ignore[assignment]
    return Tile(*fields)  # type: ignore[call-arg]


@gluon.jit
def schedule(
    problem: Problem, shared: Shared, work: gl.tensor, lists: Lists, variant: gl.constexpr
) -> None:
    ptx.wait_for_previous_kernel()  # and the other warps wait for a tile
    nth, ticket, position, more = 0, gl.program_id(0), 0, gl.to_tensor(True)
    while more:
        if lists is not None:
            job, span = _draw_listed(problem, lists, ticket)
        elif work is None:
            job = _deal(problem, nth, variant.tiling)
            span = span_of(problem, job.sequence, variant.tiling.paged)
        else:
            position = _find(problem, work, ticket, position)
            job, span = _draw(problem, work, ticket, position, variant.tiling)
        tile = _tile_of(problem, job, span, lists, variant)
        for at in gl.static_range(len(Tile._fields)):
            word = shared.tiles.index((nth & (TILE_RING - 1)) * TILE_WORDS + at)
            word.store(gl.full([1], tile[at], gl.int32, lanes(1)))
        arrive_together(shared.tile_full.index(nth & (TILE_RING - 1)))
        more = job.exists
        mbarrier.wait(shared.tile_wanted.index(0), nth & 1, pred=more)
        if lists is not None:
            ticket = gl.num_programs(0) + gl.atomic_add(lists.counters, 1, sem="relaxed").to(
                gl.int32
            )
        if work is not None:
            if (job.partial >= 0) & (job.split == 0):
                entry = work + SPLIT_TILES + job.partial // 2 * ENTRY_WORDS
                gl.store(entry, job.splits << 16 | job.partial)
                gl.store(entry + 1, tile.head)
                gl.store(entry + 2, tile.q_row)
                gl.store(entry + 3, tile.tokens)
            if variant.tiling.dynamic:
                ticket = gl.num_programs(0) + gl.atomic_add(work, 1, sem="relaxed")
            else:
                ticket += gl.num_programs(0)
        nth += 1


@gluon.jit
def _deal(problem: Problem, nth: gl.tensor, tiling: gl.constexpr) -> Job:
    deal: gl.constexpr = 2 if tiling.right and not tiling.left else 1
    index = (nth // deal * gl.num_programs(0) + gl.program_id(0)) * deal + nth % deal
    per_head, packs = gl.cdiv(problem.seqlen_q, tiling.tokens), problem.heads // tiling.pack
    pack, place = index // per_head, index % per_head
    if deal == 2:
        place = gl.where(place % 2 == 1, place // 2, per_head - 1 - place // 2)
    exists = pack < problem.batch * packs
    sequence = gl.where(exists, pack // packs, 0)
    return Job(exists, sequence, pack % packs * tiling.pack, place * tiling.tokens, 0, 1, -1)


@gluon.jit
def _find(problem: Problem, work: gl.tensor, ticket: gl.tensor, position: gl.tensor) -> gl.tensor:
    """The entry that holds a ticket. Tickets only grow, so the search resumes at `position`."""
    passed = 32
    while passed == 32:
        at = position + gl.arange(0, 32, lanes(1))
        ends = gl.load(work + SEQUENCES + at * ENTRY_WORDS, at < problem.batch, 2**31 - 1)
        passed = gl.sum((ends <= ticket).to(gl.int32), 0)
        position += passed
    return position


@gluon.jit
def _draw(
    problem: Problem, work: gl.tensor, ticket: gl.tensor, position: gl.tensor, tiling: gl.constexpr
) -> gl.tuple:
    """A sequence is cut into sections of heads whose keys fit in L2, each taken last tile first."""
    entry = work + SEQUENCES + gl.minimum(position, problem.batch - 1) * ENTRY_WORDS
    sequence, splits = gl.load(entry + 1), gl.load(entry + 2)
    span = span_of(problem, sequence, tiling.paged)
    per_head, packs = gl.cdiv(span.seqlen_q, tiling.tokens), problem.heads // tiling.pack
    tickets = per_head * packs * splits
    local = ticket - (gl.load(entry) - tickets)
    exists = (position < problem.batch) & (local >= 0) & (local < tickets)
    local, per_head = gl.where(exists, local, 0), gl.maximum(per_head, 1)

    index = local // splits
    section = gl.maximum(_L2_KEYS // gl.maximum(span.seqlen_k, 1), 1)
    section = gl.minimum(section, problem.heads // problem.group) * (problem.group // tiling.pack)
    first_pack = index // (section * per_head) * section
    index -= first_pack * per_head
    section = gl.minimum(section, packs - first_pack)
    head, place = (first_pack + index % section) * tiling.pack, index // section
    if tiling.longest_first:
        place = per_head - 1 - place
    partial = gl.where(exists & (splits > 1), gl.load(entry + 3) + local, -1)
    job = Job(exists, sequence, head, place * tiling.tokens, local % splits, splits, partial)
    return job, span


@gluon.jit
def _draw_listed(problem: Problem, lists: Lists, ticket: gl.tensor) -> gl.tuple:
    """The keys are those of `listed`. A partial block is always exact, and so the last of them."""
    per_head = gl.cdiv(problem.seqlen_q, 2 * ROWS)
    exists = ticket < problem.batch * problem.heads * per_head
    number = gl.load(lists.queue + ticket, exists, 0)
    head, first_token = number // per_head, number % per_head * 2 * ROWS
    keys = (lists.mean_blocks + gl.load(lists.lengths + number)) * KEYS - (
        -problem.seqlen_k & (KEYS - 1)
    )
    job = Job(exists, head // problem.heads, head % problem.heads, first_token, 0, 1, -1)
    return job, Span(0, problem.seqlen_q, 0, keys)


@gluon.jit
def _tile_of(problem: Problem, job: Job, span: Span, lists: Lists, variant: gl.constexpr) -> Tile:
    tokens = gl.minimum(span.seqlen_q - job.first_token, variant.tiling.tokens)
    diagonal = job.first_token + span.seqlen_k - span.seqlen_q
    window_start, window_end, first_key = -variant.tiling.tokens, span.seqlen_k, 0
    if variant.tiling.right:
        window_end = diagonal + gl.minimum(problem.right, span.seqlen_q - job.first_token) + 1
    if variant.tiling.left:
        window_start = gl.maximum(diagonal - problem.left, window_start)
        first_key = gl.maximum(window_start, 0)
        if variant.quantized or variant.key_mask:  # their blocks are fixed
            first_key = first_key // KEYS * KEYS
    end = gl.minimum(window_end + tokens - 1, span.seqlen_k)
    blocks = gl.cdiv(gl.maximum(end - first_key, 0), KEYS)
    skipped = blocks * job.split // job.splits
    blocks = blocks * (job.split + 1) // job.splits - skipped

    sees_keys = job.exists & (blocks > 0)
    first_key = gl.where(sees_keys, first_key + skipped * KEYS, 0)
    seqlen_k, blocks = gl.where(sees_keys, span.seqlen_k, 0), gl.where(sees_keys, blocks, 1)
    unmasked_end = clamp((gl.minimum(window_end, seqlen_k) - first_key) // KEYS, 0, blocks - 1)
    unmasked_start = clamp(gl.cdiv(window_start + tokens - 1 - first_key, KEYS), 0, unmasked_end)
    k_start, number = span.start_k, 0
    if lists is not None:
        unmasked_start = gl.minimum(lists.mean_blocks, unmasked_end)
        number = (job.sequence * problem.heads + job.head) * gl.cdiv(span.seqlen_q, 2 * ROWS)
        number += job.first_token // (2 * ROWS)
    if variant.quantized:
        k_start = first_block_of(problem, job.sequence, span.start_k)
    return Tile(
        job.exists.to(gl.int32), job.sequence,  job.head, job.head // problem.group, job.partial,
        span.start_q + job.first_token, tokens, k_start, seqlen_k, window_start, window_end,
        first_key, blocks, unmasked_start, unmasked_end, number,
    )  # fmt: skip
