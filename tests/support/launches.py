"""The HIP path's plan for a call, for tests that look inside it."""

from wavepair.paths.hip import plan
from wavepair.request import Request


def planned(q, k, v, **options):
    """The launches, and the result that running them would fill."""
    request = Request(q, k, v, **options)
    call = request.describe()
    return plan.make(call, request.operands(call, None))
