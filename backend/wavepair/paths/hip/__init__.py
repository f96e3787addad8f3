"""The compiled HIP kernels, on an AMD GPU or in the simulator."""

from wavepair.call import Call, Operands, Result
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


def _runtime(call: Call) -> plan.Runtime:
    return simulated if call.chip.simulated else library
