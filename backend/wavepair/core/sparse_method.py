"""Sparse attention in PyTorch: the torch path's form of it, and the definition that kernels follow.

Tensors are one sequence's, as [heads, tokens, channels] in fp32 or wider. It computes every score
and then masks, so it saves no time. docs/reference/sparse.md gives the reasons for each step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

FEATURES = 64  # numbers that stand for a token while it is ordered
MOMENT_SAMPLES = 1024  # tokens of a head, for its mean and covariance
SPLIT_SAMPLES = 256  # tokens of a group, for the direction across which it is halved
SPLIT_ROUNDS = 5
RIDGE = 1e-5  # of the metric's trace: a direction that weighs less is rounding noise
MAX_GAP = 8.0  # on log(a block's mass / its mean key's), which s / 2 overstates for a large s
GOLDEN = 40503  # 2^16 / the golden ratio

_SCORES_PER_CHUNK = 1 << 24


class Tiling(NamedTuple):
    rows: int = 256  # queries that share a list
    keys: int = 64  # of a block
    row_step: int = 1  # a tile's blocks are ranked by every so many of its rows
    features: int = FEATURES  # the tree goes by the first so many


class Selection(NamedTuple):
    q_order: Tensor  # [heads, Sq]: the caller's index of each ordered query
    k_order: Tensor  # [kv heads, Sk]
    exact: Tensor  # [heads, tiles, blocks], bool


def budget(density: float, pairs: int) -> int:
    """How many of a sequence's (head, tile, block) are exact."""
    return math.ceil(density * pairs)


def floor(density: float, blocks: int) -> int:
    """How many blocks every tile gets, whatever the others need."""
    return min(1 + math.ceil(density * blocks / 16), blocks)


def select(
    q: Tensor, k: Tensor, v: Tensor, scale: float, density: float, tiling: Tiling
) -> Selection:
    q_features, k_features = features(q, k)
    q_order = order(q_features, tiling.rows, width=tiling.features)
    k_order = order(k_features, tiling.keys, outliers=True, width=tiling.features)
    q, k, v = ordered(q, q_order), ordered(k, k_order), ordered(v, k_order)
    return Selection(q_order, k_order, choose(expected_errors(q * scale, k, v, tiling), density))


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, selection: Selection, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, in the caller's order."""
    q_order, k_order, exact = selection
    q, k, v = ordered(q, q_order), ordered(k, k_order), ordered(v, k_order)
    keys, whole = k.shape[1], k.shape[1] // tiling.keys
    k, v = (torch.cat([x, _blocks(x, tiling.keys).mean(2)], 1) for x in (k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    step = max(1, _SCORES_PER_CHUNK // (len(q) * keys))
    out, lse = q.new_empty((*q.shape[:2], v.shape[2])), q.new_empty(q.shape[:2])
    for rows in torch.arange(q.shape[1], device=q.device).split(step):
        chosen = exact[:, rows // tiling.rows]
        scores = q[:, rows] @ k.mT * scale
        scores[..., :keys].masked_fill_(
            ~chosen.repeat_interleave(tiling.keys, 2)[..., :keys], -math.inf
        )
        scores[..., keys:].add_(math.log(tiling.keys)).masked_fill_(chosen[..., :whole], -math.inf)
        out[:, rows], lse[:, rows] = scores.softmax(2) @ v, scores.logsumexp(2)
    back = q_order.argsort(1)
    return ordered(out, back), lse.gather(1, back)


def ordered(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order[..., None], 1)


def features(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of each query and key. Two tokens' distance there is how much their scores differ."""
    (q_mean, q_moment), (k_mean, k_moment) = _moments(q), _moments(k)
    q_covariance, k_covariance = q_moment - q_mean.mT * q_mean, k_moment - k_mean.mT * k_mean
    # A softmax ignores the mean key, but the mean query tells keys apart.
    q_basis = _basis(q_covariance, k_covariance.repeat_interleave(len(q) // len(k), 0))
    k_basis = _basis(k_covariance, q_moment.unflatten(0, (len(k), -1)).sum(1))
    return (q - q_mean) @ q_basis, (k - k_mean) @ k_basis


def order(features: Tensor, unit: int, outliers: bool = False, width: int = FEATURES) -> Tensor:
    """Halves the tokens again and again, down to groups of `unit`. A partial group comes last.

    With `outliers` the first group is instead the tokens that lie farthest from the mean.
    """
    heads, tokens, _ = features.shape
    place = torch.arange(tokens, device=features.device)
    order, units, ends = place.expand(heads, -1), -(-tokens // unit), place[-1:] + 1
    if outliers and units > 1:
        order = _partition(order, -features.square().sum(2), 0 * place, unit + 0 * place)
        rest = _halve(features[..., :width], order[:, unit:], unit, ends - unit)
        return torch.cat([order[:, :unit], rest], 1)
    return _halve(features[..., :width], order, unit, ends)


def expected_errors(q: Tensor, k: Tensor, v: Tensor, tiling: Tiling) -> Tensor:
    """[heads, tiles, blocks]: about the squared error if a tile took a block's mean in its place.

    q, k and v are ordered, and q is scaled. The outliers' block and a partial one get infinity.
    """
    k_blocks, v_blocks = _blocks(k, tiling.keys), _blocks(v, tiling.keys)
    k_mean, k_variance, v_variance = (
        x.repeat_interleave(len(q) // len(k), 0)
        for x in (k_blocks.mean(2), _variance(k_blocks), _variance(v_blocks).sum(2))
    )
    tiles_per_chunk = max(1, _SCORES_PER_CHUNK // max(1, v_variance.numel() * tiling.rows))
    sampled, parts = tiling.rows // tiling.row_step, []
    for rows in q[:, :: tiling.row_step].split(tiles_per_chunk * sampled, 1):
        spread = rows.square() @ k_variance.mT  # the variance of a row's scores within a block
        spread[..., :1] = 0  # or the outliers' would leave the other blocks no weight
        weights = (rows @ k_mean.mT + (spread / 2).clamp(max=MAX_GAP)).softmax(2)
        errors = pad((weights.square() * spread).nan_to_num(0), (0, 0, 0, -rows.shape[1] % sampled))
        parts.append(errors.unflatten(1, (errors.shape[1] // sampled, sampled)).sum(2))
    errors = (torch.cat(parts, 1) * v_variance[:, None]).nan_to_num(0)
    errors = pad(errors, (0, int(k.shape[1] % tiling.keys > 0)), value=math.inf)
    errors[..., 0] = math.inf
    return errors


def choose(errors: Tensor, density: float) -> Tensor:
    """Each tile's `floor`, then the sequence's largest up to its `budget`. Ties go to the first."""
    errors = errors.scatter(2, _largest(errors, floor(density, errors.shape[2])), math.inf)
    best = _largest(errors.flatten(), budget(density, errors.numel()))
    return errors.flatten().scatter(0, best, math.inf).view_as(errors) == math.inf


def _largest(x: Tensor, count: int) -> Tensor:
    return x.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _blocks(x: Tensor, keys: int) -> Tensor:
    """The whole ones, as [heads, blocks, keys, channels]."""
    blocks = x.shape[1] // keys
    return x[:, : blocks * keys].unflatten(1, (blocks, keys))


def _variance(blocks: Tensor) -> Tensor:
    return (blocks - blocks.mean(2, keepdim=True)).square().mean(2)


def _sample(count: int, tokens: Tensor | int, device: torch.device) -> Tensor:
    """One of each run of tokens / count. Equal steps could keep to one column of a video."""
    run = torch.arange(count, device=device)
    return (run << 16 | run * GOLDEN & 0xFFFF) * tokens // (count << 16)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x[:, _sample(MOMENT_SAMPLES, x.shape[1], x.device)]
    return x.mean(1, keepdim=True), x.mT @ x / MOMENT_SAMPLES


def _basis(covariance: Tensor, metric: Tensor) -> Tensor:
    """W, such that W W^T is the metric, in those directions where the tokens differ most by it.

    Each column takes one power step from a row of signs, and is then removed from the metric.
    """
    covariance, metric = (
        x / (x.diagonal(0, 1, 2).sum(1).clamp(min=1e-30))[:, None, None]
        for x in (covariance, metric)
    )
    channel, columns = torch.arange(metric.shape[1], device=metric.device)[:, None], []
    for column in range(FEATURES):
        signs = 1 - ((column + 1) * (channel + 1) ** 2 * GOLDEN >> 14 & 2).to(metric.dtype)
        z = covariance @ (metric @ signs)
        w = metric @ z
        w = w * ((z.mT @ w).clamp(min=0) + RIDGE * z.mT @ z + 1e-30).rsqrt()
        metric = metric - w * w.mT
        columns.append(w)
    return torch.cat(columns, 2)


def _halve(features: Tensor, order: Tensor, unit: int, ends: Tensor) -> Tensor:
    """A level at a time. `ends` are those of its groups, of which some may be empty."""
    tokens = order.shape[1]
    place = torch.arange(tokens, device=order.device)
    for _ in range((-(-tokens // unit) - 1).bit_length()):
        starts = pad(ends[:-1], (1, 0))
        cuts = (starts + (ends - starts + 2 * unit - 1) // (2 * unit) * unit).minimum(ends)
        x, group = ordered(features, order), torch.searchsorted(ends, place, right=True)
        sample = starts[:, None] + _sample(SPLIT_SAMPLES, (ends - starts)[:, None], order.device)
        directions = _direction(x[:, sample.clamp(max=tokens - 1)])
        order = _partition(order, (x * directions[:, group]).sum(2), group, cuts[group])
        ends = torch.stack([cuts, ends], 1).flatten()
    return order


def _direction(sample: Tensor) -> Tensor:
    """2-means, starting from the earlier and the later half: so order in time is a first guess."""
    sample = sample - sample.mean(-2, keepdim=True)
    side = torch.arange(SPLIT_SAMPLES, device=sample.device)[:, None] >= SPLIT_SAMPLES // 2
    for _ in range(SPLIT_ROUNDS):
        side = sample @ (sample.mT @ side.to(sample.dtype)) > 0
    return (sample.mT @ side.to(sample.dtype))[..., 0]


def _partition(order: Tensor, values: Tensor, group: Tensor, cut: Tensor) -> Tensor:
    """Moves each group's lowest values before its cut. Each side keeps its order."""
    ranked = values.argsort(dim=1, stable=True)
    ranked = ranked.gather(1, group[ranked].argsort(dim=1, stable=True))
    later = ranked.argsort(1) >= cut
    return order.gather(1, (2 * group + later).argsort(dim=1, stable=True))
