"""The HIP path's plan for a call, for tests that look inside it."""

from cdnasim.instruction import Unit
from wavepair.api.request import Request
from wavepair.paths import hip


def planned(q, k, v, **options):
    """The launches, and the result that running them would fill."""
    request = Request(q, k, v, **options)
    call = request.describe()
    return hip.plan(call).launches(request.operands(call, None))


def never_run(kernels, executed):
    """Batched calls have scalar code of their own, which needs no wait states and is left out."""
    listing = (instruction for kernel in kernels for instruction in kernel.instructions())
    scalar = Unit.CONTROL, Unit.SALU, Unit.SMEM
    return [f"{i.address}: {i.text}" for i in listing if i not in executed and i.unit not in scalar]
