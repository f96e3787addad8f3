"""Times whole sparse calls beside dense ones, and beside peers that are given our mask for free.

Run from the repository's root: `python -m benchmarks.gpu.sparse`.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import wavepair
from wavepair.cli import display, peers, timing, workloads
from wavepair.cli.timing import Contender
from wavepair.core import devices, sparse_method
from wavepair.core.call import Call, Operands
from wavepair.dispatch import samples
from wavepair.dispatch.accuracy import relative_error
from wavepair.paths.triton import arguments
from wavepair.paths.triton.sparse import Selector

from .speed import DEVICE, machine

_TOPICS, _BLOCK = 512, 128


def operands_of(call: Call, kind: str) -> Operands:
    """If uneven, tokens lie near topics, and heads differ in how much they favour their own."""
    operands = samples.operands(call, DEVICE)
    if kind == "uneven":
        generator = torch.Generator(DEVICE).manual_seed(1)
        draw = partial(torch.randn, generator=generator, device=DEVICE)
        topics = draw(_TOPICS, 16) @ draw(16, call.head_dim) / 4
        for x in operands[:3]:
            nearest = torch.randint(_TOPICS, x.shape[:3], generator=generator, device=DEVICE)
            x.div_(2).add_(topics.to(x.dtype)[nearest])
        sharpness = torch.logspace(-1.3, 0, call.heads, device=DEVICE)
        order = torch.randperm(call.heads, generator=generator, device=DEVICE)
        operands.q.mul_(sharpness[order, None])
    return operands


def selection_of(call: Call, operands: Operands) -> sparse_method.Selection:
    selected = Selector(call, copies=True)(arguments.problem(call, operands), *operands[:3])
    return selected.lists.selection(call, 0)


def given_our_mask(call: Call, operands: Operands) -> Iterator[Contender]:
    """On tensors in our order. They drop the other blocks, and do no ordering or selection."""
    q_order, k_order, exact = selection_of(call, operands)
    q, k, v = (
        sparse_method.ordered(x[0].transpose(0, 1), order)[None].contiguous()
        for x, order in zip(operands[:3], (q_order, k_order, k_order), strict=True)
    )
    partial_block = torch.zeros_like(exact)
    partial_block[..., -1] = call.seqlen_k % _BLOCK > 0

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        return chosen.sum(2).int()[None], (~chosen).argsort(dim=2, stable=True).int()[None]

    lists = *listed(partial_block), *listed(exact & ~partial_block)
    mask = BlockMask.from_kv_blocks(*lists, seq_lengths=(call.seqlen_q, call.seqlen_k))
    flex = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    flexed = partial(flex, q, k, v, block_mask=mask, enable_gqa=True)
    yield Contender("FlexAttention", flexed)
    if peers.has_flash_attention_4():
        blocks = import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
        attend = partial(
            import_module("flash_attn.cute").flash_attn_func,
            *(x.transpose(1, 2) for x in (q, k, v)),
            block_sparse_tensors=blocks(*lists, block_size=(_BLOCK, _BLOCK)),
        )
        distance = relative_error(attend()[0].transpose(1, 2), flexed())
        if not distance < 0.01:  # two bf16 results differ by about 0.003
            raise SystemExit(f"the peers read our mask differently: {distance:.3f} apart")
        yield Contender("FlashAttention-4", attend)


def passes(contender: Contender) -> str:
    """Microseconds by which each kernel lengthens one call. They overlap, so this goes by ends."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda._sleep(10**7)  # so that the host gets ahead
        contender.call()
        torch.cuda.synchronize()
    kernels = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda x: x.time_range.end)
    spent, now = Counter[str](), kernels[0].time_range.end
    for kernel in kernels[1:]:
        spent[kernel.name[:20]] += round(kernel.time_range.end - now)
        now = kernel.time_range.end
    return ", ".join(f"{name} {time}" for name, time in spent.most_common())


def extra_mebibytes(contender: Contender) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = contender.call()
    return (torch.cuda.max_memory_allocated() - before - out.nbytes) / 2**20


def measure(call: Call, operands: Operands, options: argparse.Namespace) -> None:
    def ours(name: str, precision: str, density: float) -> Contender:
        attend = partial(wavepair.flash_attn_func, precision=precision, density=density)
        return Contender(name, partial(attend, *operands[:3]))

    sparse = [ours(f"sparse, {x}", x, call.density) for x in options.precisions]
    contenders = [ours("dense, native", "native", 1), *sparse]
    if options.peers:
        installed = (x.contender for x in peers.installed(call, operands))
        contenders += [x for x in installed if x.name == "sdpa cudnn"]
        contenders += given_our_mask(call, operands)
    times = timing.interleaved(contenders, options.seconds, torch.cuda.synchronize)
    bases = [name for name in ("dense, native", "sdpa cudnn") if name in times]
    rows = [
        [
            *(x.name, f"{times[x.name].microseconds / 1e3:.3f}", f"{times[x.name].spread:.1%}"),
            *(f"{times[base].microseconds / times[x.name].microseconds:.2f}x" for base in bases),
            f"{extra_mebibytes(x):.0f}" if x in sparse else "",
        ]
        for x in contenders
    ]
    lengths = selection_of(call, operands).exact.sum(2)
    print(f"lists of {lengths.min()} to {lengths.max()} blocks; Q, K and V take", end=" ")
    print(f"{sum(x.nbytes for x in operands[:3]) / 2**20:.0f} MiB")
    print(display.table(["", "ms", "spread", *(f"over {x}" for x in bases), "extra MiB"], rows))
    for each in sparse if options.passes else ():
        print(f"{each.name}: {passes(each)}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", default=["1x12x32760", "1x40x75600"], help=workloads.SYNTAX)
    add("--density", type=float, default=0.25)
    add("--inputs", nargs="+", choices=["normal", "uneven"], default=["normal", "uneven"])
    add("--precisions", nargs="+", default=["native", "int8", "fp8"])
    add("--peers", action="store_true", help="cuDNN, FlexAttention and FlashAttention-4")
    add("--passes", action="store_true", help="the time of each kernel")
    add("--seconds", type=float, default=1.2, help="for each contender and shape")
    options = parser.parse_args(argv)
    os.environ["WAVEPAIR_PATH"] = "triton"
    print(machine())
    for shape in options.shapes:
        call = workloads.parse(shape, devices.chip_of(DEVICE)).call
        for kind in options.inputs:
            print(f"\n{shape}, {kind} inputs:", end=" ")
            measure(call._replace(density=options.density), operands_of(call, kind), options)


if __name__ == "__main__":
    main()
