"""The error of sparse attention on V-JEPA 2's activations, beside two simpler methods.

See docs/reference/sparse.md. The method runs in PyTorch with each kernel's tiles. `--precisions`
adds public calls to the Hopper kernel.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import real_inputs
import wavepair
from examples.activations import Activations
from wavepair.cli import display
from wavepair.cli.ours import setting
from wavepair.core import sparse_method
from wavepair.core.sparse_method import Selection, Tiling, ordered
from wavepair.dispatch.accuracy import relative_error

Method = Callable[[Activations, float], Tensor]  # gives [heads, tokens, channels] at a density

_PLAIN = Tiling(64, 64)


def by_head(layer: Activations) -> list[Tensor]:
    return [x[0].transpose(0, 1).float() for x in layer[:3]]


def dense(layer: Activations) -> Tensor:
    q, k, v = (x[None] for x in by_head(layer))
    return scaled_dot_product_attention(q, k, v, scale=layer.scale)[0]


def ours(layer: Activations, density: float, tiling: Tiling) -> Tensor:
    q, k, v = by_head(layer)
    selection = sparse_method.select(q, k, v, layer.scale, density, tiling)
    return sparse_method.attend(q, k, v, layer.scale, selection, tiling)[0]


def public(layer: Activations, density: float, precision: str) -> Tensor:
    """The path is forced, since routing would run so small a call dense."""
    q, k, v, scale = layer.padded()
    before = Counter(wavepair.stats())
    with setting("WAVEPAIR_PATH", "triton"):
        out = wavepair.flash_attn_func(q, k, v, 0.0, scale, precision=precision, density=density)
    if "sparse" not in Counter(wavepair.stats()) - before:
        raise SystemExit(f"a {precision} call at density {density} ran dense on {q.device}")
    return out[0, ..., : layer.v.shape[-1]].transpose(0, 1)


def plain(layer: Activations, density: float, drops: bool = False) -> Tensor:
    """Morton order, and for every tile the same number of blocks, by pooled scores."""
    q, k, v = by_head(layer)
    order = _morton_order().to(q.device).expand(len(q), -1)
    tiles, blocks = (ordered(x, order).unflatten(1, (-1, _PLAIN.keys)) for x in (q, k))
    pooled = tiles.mean(2) @ blocks.mean(2).mT
    best = pooled.topk(math.ceil(density * pooled.shape[2])).indices
    if not drops:
        exact = torch.zeros_like(pooled, dtype=torch.bool).scatter(2, best, True)
        return sparse_method.attend(q, k, v, layer.scale, Selection(order, order, exact), _PLAIN)[0]
    head = torch.arange(len(q), device=q.device)[:, None, None]
    keys, values = (
        x[head, best].flatten(2, 3) for x in (blocks, ordered(v, order).view_as(blocks))
    )
    out = scaled_dot_product_attention(tiles, keys, values, scale=layer.scale)
    return ordered(out.flatten(1, 2), order.argsort(1))


def _morton_order() -> Tensor:
    places = torch.cartesian_prod(*map(torch.arange, real_inputs.VIDEO_GRID))
    bit, axis = torch.arange(8)[:, None], torch.tensor([2, 1, 0])
    return ((places[:, None] >> bit & 1) << 3 * bit + axis).sum((1, 2)).argsort()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--clips", nargs="+", choices=real_inputs.CLIPS, default=list(real_inputs.CLIPS))
    add("--densities", nargs="+", type=float, default=[0.25])
    add("--tiles", nargs="*", default=["256x64/4"], metavar="ROWSxKEYS/STEP[/FEATURES]")
    add("--precisions", nargs="*", default=[])
    options = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    methods: dict[str, Method] = {"plain": plain, "dropping": partial(plain, drops=True)}
    for name in options.tiles:
        tiling = Tiling(*map(int, name.replace("/", "x").split("x")))
        methods[name] = partial(ours, tiling=tiling)
    methods |= {x: partial(public, precision=x) for x in options.precisions}
    for clip in options.clips:
        captured = real_inputs.video(clip)
        layers = [
            Activations(q.to(device), k.to(device), v.to(device), scale)
            for q, k, v, scale in captured.values()
        ]
        exact = list(map(dense, layers))
        for density in options.densities:
            errors = {
                name: [
                    relative_error(method(x, density), y)
                    for x, y in zip(layers, exact, strict=True)
                ]
                for name, method in methods.items()
            }
            rows = [
                [
                    name,
                    *(f"{x:.3f}" for x in row),
                    f"{mean(row):.4f}",
                    f"{mean(row) / mean(errors['plain']):.2f}",
                ]
                for name, row in errors.items()
            ]
            print(f"\n{clip} at density {density}: relative L2 error of each layer")
            print(display.table(["", *map(str, captured), "mean", "over plain"], rows), flush=True)


if __name__ == "__main__":
    main()
