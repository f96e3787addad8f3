"""wavepair's compiled kernels as a contender, launched by the plan that production uses."""

import math
from functools import cache
from typing import Any

import torch

import cdnasim
from modelled import jobs
from modelled.problem import EMPTY, WHOLE, Inputs, Job, Problem, Step, Tile
from modelled.problem import inputs as make_inputs
from wavepair.api.request import Request
from wavepair.core.call import Call
from wavepair.core.devices import Chip
from wavepair.core.memory import span_bytes
from wavepair.dispatch import routing
from wavepair.paths import hip
from wavepair.paths.hip import catalog, cost, simulated
from wavepair.paths.hip import launches as hip_launches
from wavepair.paths.hip.arguments import Params

name = "wavepair"


def why_not(problem: Problem) -> str | None:
    call, _ = _describe(problem, make_inputs(problem, filled=False))
    kernel = catalog.find(call)
    return kernel if isinstance(kernel, str) else hip_launches.why_not(kernel, call)


def default_path(problem: Problem) -> str:
    """Where the shipped routing table sends this call, if AITER is installed."""
    call, _ = _describe(problem, make_inputs(problem, filled=False))
    plan = hip.plan(call)
    assert not isinstance(plan, str), plan
    return next((rule.to for rule in routing.yields("hip", call, plan)), "hip")


def forecast_ratio(problem: Problem) -> float:
    """What routing expects of AITER v3's cycles over ours, on gfx942."""
    return cost.lead_over_aiter(_describe(problem, make_inputs(problem, filled=False))[0])


def tile(problem: Problem) -> Tile:
    kernel = _kernel(problem)
    heads = math.gcd(problem.heads // problem.kv_heads, catalog.STRIPS)
    return Tile(kernel.tile_rows, kernel.block_keys, heads * kernel.strip_rows, heads)


def steps(problem: Problem, inputs: Inputs) -> list[Step]:
    call, request = _describe(problem, inputs)
    launches, _ = hip_launches.make(call, request.operands(call, None))
    return [_step(problem, launch) for launch in launches]


@cache
def _kernel(problem: Problem) -> catalog.Kernel:
    kernel = catalog.find(_describe(problem, make_inputs(problem, filled=False))[0])
    assert isinstance(kernel, catalog.Kernel), kernel
    return kernel


def _describe(problem: Problem, inputs: Inputs) -> tuple[Call, Request]:
    q, k, v = inputs[:3]
    options: dict[str, Any] = dict(
        zip(("q_descale", "k_descale", "v_descale"), inputs.descales, strict=False)
    )
    if problem.varlen:
        q, k, v = q[0], k[0], v[0]
        options["cu_seqlens_q"], options["cu_seqlens_k"] = inputs.cu_seqlens
        options["max_seqlen_q"], options["max_seqlen_k"] = problem.longest
    if problem.page_size:
        k, v = (x.unflatten(0, (-1, problem.page_size)) for x in (k, v))
        options["block_table"] = _scattered_pages(problem)
    modes = {name: getattr(problem, name) for name in ("causal", "rounding", "precision")}
    request = Request(q, k, v, **modes, **options)
    return request.describe()._replace(chip=Chip(problem.arch, problem.units, True)), request


def _scattered_pages(problem: Problem) -> torch.Tensor:
    """The sequences must fill whole pages."""
    counts = [keys // problem.page_size for _, keys in problem.lengths]
    random = torch.Generator().manual_seed(0)
    pages = torch.randperm(sum(counts), generator=random, dtype=torch.int32)
    return torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True)


def _step(problem: Problem, launch: hip_launches.Launch) -> Step:
    kernel = simulated.load(launch.code_object).kernel(launch.kernel)
    tensors = launch.reads + launch.writes
    buffers = [cdnasim.Buffer(x.data_ptr(), span_bytes(x)) for x in tensors]
    shared = kernel, launch.arguments, [launch.workgroups], [launch.threads], buffers, launch
    if "attention" not in launch.kernel:
        return Step(*shared)
    packed = Params.from_buffer_copy(launch.arguments)
    streamed = [x for x in buffers if x.address in (packed.k.base, packed.v.base)]
    if not problem.fp8:
        return Step(*shared, _jobs(problem, launch, launch.workgroups), streamed)
    count = packed.jobs
    queues = _queues(count, launch.workgroups, packed.schedule.xcds.value)
    return Step(*shared, _jobs(problem, launch, count), streamed, queues)


def _queues(count: int, workgroups: int, xcds: int) -> list[list[int]]:
    """As kernels/gfx950/queue.h deals them."""
    queues = []
    for own in range(workgroups):
        places = own, workgroups - xcds - own + 2 * (own % xcds)
        numbers = (n * workgroups + places[n % 2] for n in range(-(-count // workgroups)))
        queues.append([number for number in numbers if number < count])
    return queues


def _jobs(problem: Problem, launch: hip_launches.Launch, count: int) -> list[Job]:
    kernel = _kernel(problem)

    def priced(strips: list[jobs.Work]) -> Job:
        work = strips[0]
        if not work.queries:
            return Job(EMPTY, 0, 0, None)
        blocks = work.end_block - work.first_block
        stream = work.sequence, work.kv_head, work.first_block
        queries = sum(strip.queries for strip in strips)
        padding = sum(-strip.queries % kernel.strip_rows for strip in strips)
        return Job("part" if work.is_split else WHOLE, queries, blocks, stream, padding)

    return [priced(strips) for strips in jobs.of(launch, count, kernel)]
