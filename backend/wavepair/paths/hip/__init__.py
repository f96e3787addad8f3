"""The compiled HIP kernels, on an AMD GPU or in the simulator."""

from dataclasses import replace
from functools import partial

from wavepair.core.call import Call, Feature, Operands, Result
from wavepair.core.devices import Chip
from wavepair.core.plan import FunctionPlan, Plan, Refusal
from wavepair.paths.hip import catalog, launches, library, simulated

features = frozenset(Feature(name) for kernel in catalog.kernels() for name in kernel.features)


def check_chip(chip: Chip) -> Refusal | None:
    known = any(kernel.arch == chip.arch for kernel in catalog.kernels())
    return None if known else f"no kernel for {chip.arch}"


def plan(call: Call) -> Plan | Refusal:
    kernel = catalog.find(call)
    if isinstance(kernel, str):
        return kernel
    refusal = launches.why_not(kernel, call) or _runtime(call).why_not()
    return refusal or FunctionPlan(kernel.code_object, partial(run, call))


def run(call: Call, operands: Operands) -> Result:
    ordered, result = launches.make(call, operands)
    runtime = _runtime(call)
    for launch in ordered:
        runtime.launch(launch)
    return result


def kernel_name(call: Call) -> str:
    kernel = catalog.find(call)
    assert not isinstance(kernel, str), kernel
    return kernel.code_object


def trials(sample: Call) -> list[Call]:
    """One compute unit takes every tile whole. Many split long rows, which are then merged."""
    one, many = (replace(sample.chip, compute_units=units) for units in (1, 64))
    return [sample._replace(chip=one), sample._replace(chip=many, seqlen_q=37, seqlen_k=2099)]


def _runtime(call: Call) -> launches.Runtime:
    return simulated if call.chip.simulated else library
