"""A call's tiles of queries, numbered as the kernels number them.

They are listed as a bounded number of runs, so that a call of any size is as quick to plan as a
small one. Up to that bound the list is exact; past it, neighbours are averaged.
"""

from collections import Counter
from itertools import pairwise
from math import prod
from typing import NamedTuple

from wavepair.core.call import TOKEN_LIMIT, Call
from wavepair.paths.hip.manifest import Kernel

_MAX_RUNS = 24
_FEW_ROUNDS = 6
_SAMPLED_SEQUENCES = 32


class Run(NamedTuple):
    """Consecutive tiles, or jobs, that are alike."""

    tiles: int
    rows: int  # of queries, in whole wave tiles; 0 for spare tiles
    blocks: float  # of keys
    is_split: bool = False


class Sequences(NamedTuple):
    batch: int
    queries: int  # of each
    keys: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def numbering(kernel: Kernel, call: Call) -> tuple[int, int]:
    """KV heads, counted over a dense batch, and the tiles of each, spare ones included."""
    if call.varlen:
        return call.kv_heads, _first_tile(kernel, call, call.batch, call.all_queries)
    return call.batch * call.kv_heads, ceil_div(
        _wave_tiles(kernel, call, call.seqlen_q), kernel.waves
    )


def likely_lengths(call: Call) -> list[Sequences]:
    """cu_seqlens stays on the device, so the host knows only the longest and the total of queries.

    The longest is put in the middle. The others get equal shares, and as long a cached prefix.
    """
    longest = min(call.seqlen_q, call.all_queries)
    queries = min(longest, (call.all_queries - longest) // max(1, call.batch - 1))
    if queries == longest:
        return [Sequences(call.batch, longest, call.seqlen_k)]
    keys = call.seqlen_k - (longest - queries if call.seqlen_k >= longest else 0)
    before, after = (Sequences(n, queries, keys) for n in (call.batch // 2, (call.batch - 1) // 2))
    return [each for each in (before, Sequences(1, longest, call.seqlen_k), after) if each.batch]


def of_head(kernel: Kernel, call: Call) -> list[Run]:
    """One KV head's tiles in order, for the likely lengths."""
    if not call.varlen:
        return _of_sequence(kernel, call, call.seqlen_q, call.seqlen_k, _MAX_RUNS)
    runs: list[Run] = []
    sequence = row = tile = 0
    classes = likely_lengths(call)
    # In a grid of a few rounds, the order of long and short tiles counts for more.
    few_rounds = prod(numbering(kernel, call)) <= _FEW_ROUNDS * call.chip.compute_units
    detail = 3 if few_rounds else 1
    for batch, queries, keys in classes:
        most = _MAX_RUNS // len(classes)
        own = _of_sequence(kernel, call, queries, keys, _MAX_RUNS if batch == 1 else most)
        for share in _shares(batch, detail * most // (len(own) + 1)):
            sequence, row = sequence + share, row + share * queries
            start, tile = tile, _first_tile(kernel, call, sequence, row)
            runs += scaled(own, share)
            runs.append(Run(tile - start - share * count(own), 0, 0))
    return runs


def reach(call: Call) -> tuple[int, int]:
    """The keys that a query sees before and after its diagonal."""
    left, right = (TOKEN_LIMIT if side < 0 else side for side in call.window)
    return left, 0 if call.causal else right


def are_nearly_equal(call: Call) -> bool:
    """Whether most tiles see about as many keys: after a long prefix, or in a narrow band."""
    return call.seqlen_k >= 2 * call.seqlen_q or 4 * sum(reach(call)) < call.seqlen_q


def blocks_seen(kernel: Kernel, call: Call, keys: int, tile: int) -> int:
    """A sequence's tiles count back from its last query, so under a causal mask they shorten."""
    left, right = reach(call)
    latest, earliest = (
        n // call.group for n in (tile * kernel.waves, (tile + 1) * kernel.waves - 1)
    )
    end = min(keys, keys - latest * kernel.wave_rows + right)
    first = max(0, keys - (earliest + 1) * kernel.wave_rows - left)
    return max(1, ceil_div(end, kernel.block_keys) - first // kernel.block_keys)


def reached_units(kernel: Kernel, call: Call) -> int:
    """How many CUs the working tiles keep busy, in effect.

    Tiles go to the XCDs in turn. With fewer KV heads than XCDs, the spare tiles between packed
    sequences can fall to the same XCDs every time.
    """
    units, xcds, heads = call.chip.compute_units, call.chip.xcds, call.kv_heads
    if not call.varlen or heads % xcds == 0 or call.batch < xcds:
        return units
    queries = likely_lengths(call)[0].queries
    rounds, extra = divmod(heads * ceil_div(_wave_tiles(kernel, call, queries), kernel.waves), xcds)
    sequences = range(min(call.batch, _SAMPLED_SEQUENCES))
    starts = Counter(heads * _first_tile(kernel, call, n, n * queries) % xcds for n in sequences)
    load = [rounds * len(sequences)] * xcds
    for start, times in starts.items():
        for xcd in range(start, start + extra):
            load[xcd % xcds] += times
    return units * sum(load) // (xcds * max(load)) if any(load) else units


def count(runs: list[Run]) -> int:
    return sum([run.tiles for run in runs])


def scaled(runs: list[Run], times: int) -> list[Run]:
    return [Run(tiles * times, rows, blocks, split) for tiles, rows, blocks, split in runs]


def repeated(runs: list[Run], times: int) -> list[Run]:
    pieces = _shares(times, _MAX_RUNS // len(runs) if len(runs) > 1 else 1)
    return [run for share in pieces for run in scaled(runs, share)]


def cut(runs: list[Run], tiles: int) -> tuple[list[Run], list[Run]]:
    """The first so many tiles, and the rest."""
    for place, run in enumerate(runs):
        if tiles < run.tiles:
            head = [Run(tiles, *run[1:])] if tiles else []
            return runs[:place] + head, [Run(run.tiles - tiles, *run[1:]), *runs[place + 1 :]]
        tiles -= run.tiles
    return runs, []


def _shares(repeats: int, most: int) -> list[int]:
    """At most `most` groups of repeats. The last stay single, since they decide how a grid ends."""
    singles = max(0, min(repeats, most) - 1)
    return [repeats - singles, *[1] * singles]


def _of_sequence(kernel: Kernel, call: Call, queries: int, keys: int, most: int) -> list[Run]:
    full, left = divmod(_wave_tiles(kernel, call, queries), kernel.waves)
    levels = min(full, most if call.causal or call.windowed else 1)
    runs = []
    for first, end in pairwise(full * n // max(1, levels) for n in range(levels + 1)):
        blocks = blocks_seen(kernel, call, keys, first) + blocks_seen(kernel, call, keys, end - 1)
        runs.append(Run(end - first, kernel.tile_rows, blocks / 2))
    if left:
        runs.append(Run(1, left * kernel.wave_rows, blocks_seen(kernel, call, keys, full)))
    return runs


def _wave_tiles(kernel: Kernel, call: Call, queries: int) -> int:
    return ceil_div(queries, kernel.wave_rows) * call.group


def _first_tile(kernel: Kernel, call: Call, sequence: int, first_row: int) -> int:
    """Each packed sequence is allowed the most padding that it could need."""
    padding = (kernel.wave_rows - 1) * call.group + (kernel.waves - 1) * kernel.wave_rows
    return (first_row * call.group + sequence * padding) // kernel.tile_rows
