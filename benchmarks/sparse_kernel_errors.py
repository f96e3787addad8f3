"""The error of the sparse HIP kernels on V-JEPA 2's activations, measured in the simulator.

The passes run whole. Attention would take hours, so its error is found in two parts, which are
taken to add in quadrature. See docs/reference/sparse-kernels.md.

choice      every row, computed in fp32 with the order and the lists that the passes chose
arithmetic  one tile of each head, computed by the kernel, against that fp32 result. In 16 bits
            it is left out: the tests hold it under 0.003, which adds under 0.001
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

sys.path.insert(1, str(Path(__file__).parents[1]))  # for examples/

import cdnasim
import real_inputs
import sparse_errors
from examples.activations import Activations
from sparse_launches import Workspace
from wavepair.cli import display
from wavepair.core.devices import Chip
from wavepair.core.sparse_method import Selection, Tiling, ordered
from wavepair.dispatch.accuracy import relative_error
from wavepair.paths.hip import simulated

# The model's head dim is 64, and zeros pad it to 128.
_ON_BOTH = (("native", 64), ("native", 128), ("int8", 128), ("fp8", 128))
KERNELS = {"gfx942": _ON_BOTH, "gfx950": (*_ON_BOTH, ("mxfp6", 128))}
DENSITY = 0.25


def in_fp32(layer: Activations, selection: Selection, tiling: Tiling) -> Tensor:
    """`sparse_method.attend` in the selection's order, but skipping what is not listed."""
    orders = selection.q_order, selection.k_order, selection.k_order
    q, k, v = map(ordered, sparse_errors.by_head(layer), orders)
    k, v = (x.unflatten(1, (-1, tiling.keys)) for x in (k, v))
    means, tiles = (k.mean(2), v.mean(2)), []
    for head, lists in enumerate(selection.exact):
        for rows, exact in zip(q[head].split(tiling.rows), lists, strict=True):
            keys, values = (
                torch.cat([mean[head, ~exact], x[head, exact].flatten(0, 1)])[None, None]
                for x, mean in zip((k, v), means, strict=True)
            )
            bias = math.log(tiling.keys) * (torch.arange(keys.shape[2]) < (~exact).sum())
            operands = rows[None, None], keys, values, bias[None]
            tiles.append(scaled_dot_product_attention(*operands, scale=layer.scale)[0, 0])
    return torch.cat(tiles).view(len(q), q.shape[1], -1)


def errors_on(arch: str, layer: Activations, dense: Tensor, seed: int) -> Iterator[float]:
    """For each kernel. Those with the same tiles share the passes up to the errors."""
    shared: dict[tuple[Tiling, int], Tensor] = {}
    references: dict[tuple[Tiling, int], Tensor] = {}
    for precision, dim in KERNELS[arch]:
        q, k, v, scale = layer.padded() if dim == 128 else layer
        options = {"softmax_scale": scale, "density": DENSITY, "precision": precision}
        space = Workspace(Chip(arch, 8, simulated=True), q, k, v, **options)
        tiling, names = space.geometry.tiling, [launch.kernel for launch in space.launches]
        estimated = 1 + next(n for n, name in enumerate(names) if name.startswith("errors"))
        if (tiling, dim) not in shared:
            space.run(space.launches[:estimated], checks=cdnasim.Check.NONE)
            shared[tiling, dim] = space.words.clone()
        common = space.geometry.offsets["hidden"] // 4  # the layouts differ only after it
        space.words[:common] = shared[tiling, dim][:common]
        space.run(space.launches[estimated:-2], checks=cdnasim.Check.NONE)
        (selection,) = space.selections()
        if (tiling, dim) not in references:
            references[tiling, dim] = in_fp32(layer, selection, tiling)
        reference = references[tiling, dim]
        choice = relative_error(reference, ordered(dense, selection.q_order))
        yield math.hypot(choice, 0 if precision == "native" else arithmetic(space, reference, seed))


def arithmetic(space: Workspace, reference: Tensor, seed: int) -> float:
    (heads, tokens, channels), tile_rows = reference.shape, space.geometry.tiling.rows
    tiles = torch.randint(tokens // tile_rows, (heads,), generator=torch.manual_seed(seed))
    _, head, tile = space.jobs().T[:3]
    sampled = (tile == tiles[head]).nonzero().flatten().tolist()
    simulated.simulate(space.launches[-2], checks=cdnasim.Check.NONE, workgroups=sampled)
    out = space.array("q_ordered", heads, tokens, space.call.head_dim // 2).view(space.call.dtype)
    rows = tiles[:, None] * tile_rows + torch.arange(tile_rows)
    return relative_error(ordered(out, rows)[..., :channels], ordered(reference, rows))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", nargs="+", choices=real_inputs.CLIPS, default=real_inputs.CLIPS)
    parser.add_argument("--archs", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--layers", nargs="+", type=int, default=range(1, 20, 3))
    options = parser.parse_args(argv)
    names = ["plain", *(f"{x} {name} {dim}" for x in options.archs for name, dim in KERNELS[x])]
    for clip in options.clips:
        layers, columns = {n: real_inputs.video(clip)[n] for n in options.layers}, []
        for number, layer in layers.items():
            dense = sparse_errors.dense(layer)
            columns.append([relative_error(sparse_errors.plain(layer, DENSITY), dense)])
            for arch in options.archs:
                columns[-1] += errors_on(arch, layer, dense, seed=number)
            print(f"layer {number}:", *(f"{x:.4f}" for x in columns[-1]), file=sys.stderr)
        plain = mean(column[0] for column in columns)
        rows = [
            [name, *(f"{x:.3f}" for x in row), f"{mean(row):.4f}", f"{mean(row) / plain:.2f}"]
            for name, *row in zip(names, *columns, strict=True)
        ]
        print(f"\n{clip} at density {DENSITY}: relative L2 error of each layer")
        print(display.table(["", *map(str, layers), "mean", "over plain"], rows), flush=True)


if __name__ == "__main__":
    main()
