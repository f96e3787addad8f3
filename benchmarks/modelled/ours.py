"""wavepair's compiled kernels as a contender, launched by the plan that production uses."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch

import cdnasim
from modelled import jobs
from modelled.problem import EMPTY, WHOLE, Inputs, Job, Problem, Step, Tile
from modelled.problem import inputs as make_inputs
from wavepair import paths
from wavepair.api.request import Request
from wavepair.core.call import Call
from wavepair.core.devices import Chip
from wavepair.core.memory import span_bytes
from wavepair.core.precision import PRECISIONS
from wavepair.dispatch import routing
from wavepair.paths import hip
from wavepair.paths.hip import aiter_cost, params, simulated
from wavepair.paths.hip.manifest import Kernel
from wavepair.paths.hip.planner import HipPlan
from wavepair.paths.hip.runtime import Launch

name = "wavepair"


def why_not(problem: Problem) -> str | None:
    if problem.precision not in PRECISIONS:
        return f"wavepair has no precision {problem.precision!r}"
    answer = paths.plan("hip", call_of(problem))
    return answer if isinstance(answer, str) else None


@cache
def call_of(problem: Problem) -> Call:
    return _describe(problem, make_inputs(problem, filled=False))[0]


def plan_of(call: Call) -> HipPlan:
    plan = hip.plan(call)
    assert isinstance(plan, HipPlan), plan
    return plan


def default_path(problem: Problem) -> str:
    """Where the shipped routing table sends this call, if AITER is installed."""
    call = call_of(problem)
    return next((rule.to for rule in routing.yields("hip", call, plan_of(call))), "hip")


def forecast_ratio(problem: Problem) -> float | None:
    """What routing expects of AITER v3's cycles over ours."""
    theirs = aiter_cost.cycles(call_of(problem))
    return theirs and theirs / plan_of(call_of(problem)).cycles


def tile(problem: Problem) -> Tile:
    kernel = plan_of(call_of(problem)).kernels.attention
    heads = math.gcd(problem.heads // problem.kv_heads, kernel.waves)
    return Tile(kernel.tile_rows, kernel.block_keys, heads * kernel.wave_rows, heads)


def steps(problem: Problem, inputs: Inputs, **precision: Any) -> list[Step]:
    """`precision` replaces fields of the call's."""
    plan, planned = launches(problem, inputs, **precision)
    attention = plan.kernels.attention
    return [_with_jobs(attention, x) if x.role == "attention" else step_of(x) for x in planned]


def launches(problem: Problem, inputs: Inputs, **precision: Any) -> tuple[HipPlan, list[Launch]]:
    call, request = _describe(problem, inputs)
    plan = plan_of(call._replace(precision=call.precision._replace(**precision)))
    return plan, plan.launches(request.operands(call, None))[0]


def step_of(launch: Launch) -> Step:
    kernel = simulated.load(launch.code_object).kernel(launch.kernel)
    buffers = [cdnasim.Buffer(x.data_ptr(), span_bytes(x)) for x in (*launch.reads, *launch.writes)]
    return Step(kernel, launch.arguments, [launch.workgroups], [launch.threads], buffers, launch)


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
    if problem.window:
        options["window_size"] = problem.window - 1, 0
    modes = {
        name: getattr(problem, name) for name in ("causal", "rounding", "precision", "density")
    }
    request = Request(q, k, v, **modes, **options)
    return request.describe()._replace(chip=Chip(problem.arch, problem.units, True)), request


def _scattered_pages(problem: Problem) -> torch.Tensor:
    """The sequences must fill whole pages."""
    counts = [keys // problem.page_size for _, keys in problem.lengths]
    random = torch.Generator().manual_seed(0)
    pages = torch.randperm(sum(counts), generator=random, dtype=torch.int32)
    return torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True)


def _with_jobs(attention: Kernel, launch: Launch) -> Step:
    step, fields = step_of(launch), params.unpack(attention.code_object, launch.arguments)
    streamed = [x for x in step.buffers if x.address in (fields["k.base"], fields["v.base"])]
    count, xcds = fields["jobs"], fields["schedule.xcds.value"]
    queues = _queues(count, launch.workgroups, xcds) if attention.persistent else ()
    return replace(step, jobs=_jobs(attention, launch, count), streamed=streamed, queues=queues)


def _queues(count: int, workgroups: int, xcds: int) -> list[list[int]]:
    """As the kernels' job queue deals them."""
    queues = []
    for own in range(workgroups):
        places = own, workgroups - xcds - own + 2 * (own % xcds)
        numbers = (n * workgroups + places[n % 2] for n in range(-(-count // workgroups)))
        queues.append([number for number in numbers if number < count])
    return queues


def _jobs(kernel: Kernel, launch: Launch, count: int) -> list[Job]:
    def priced(waves: list[jobs.Work]) -> Job:
        work = waves[0]
        if not work.queries:
            return Job(EMPTY, 0, 0, None)
        blocks = work.end_block - work.first_block
        stream = work.sequence, work.kv_head, work.first_block
        queries = sum(wave.queries for wave in waves)
        padding = sum(-wave.queries % kernel.wave_rows for wave in waves)
        return Job("part" if work.is_split else WHOLE, queries, blocks, stream, padding)

    return [priced(waves) for waves in jobs.of(launch, count, kernel)]
