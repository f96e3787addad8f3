"""The compiled HIP kernels, on an AMD GPU or in the simulator."""

from dataclasses import replace

from wavepair.core.call import Call, Operands, Result
from wavepair.paths.hip import catalog, library, plan, simulated


def why_not(call: Call) -> str | None:
    kernel = catalog.find(call)
    if isinstance(kernel, str):
        return kernel
    return plan.why_not(kernel, call) or _runtime(call).why_not()


def run(call: Call, operands: Operands) -> Result:
    launches, result = plan.make(call, operands)
    runtime = _runtime(call)
    for launch in launches:
        runtime.launch(launch)
    return result


def kernel_name(call: Call) -> str:
    kernel = catalog.find(call)
    assert not isinstance(kernel, str), kernel
    return kernel.code_object


def trials(sample: Call) -> list[Call]:
    """One compute unit takes every tile whole. Many split long rows, which are then merged."""
    one, many = (replace(sample.chip, compute_units=units) for units in (1, 64))
    return [sample._replace(chip=one), sample._replace(chip=many, len_q=37, len_k=2099)]


def _runtime(call: Call) -> plan.Runtime:
    return simulated if call.chip.simulated else library
