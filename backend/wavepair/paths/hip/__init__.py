"""The compiled HIP kernels, on an AMD GPU or in the simulator.

manifest    which kernels serve a call      planner    the plan that runs them
tiles       the call's tiles of queries     program    its launches, for one layout of the tensors
schedule    their order and KV splits       params     a launch's argument
cost        modelled cycles; aiter_cost     runtime    the HIP calls; simulated stands in for them
sparse      the same for a density below 1
"""

from dataclasses import replace

from wavepair.core.call import Call
from wavepair.core.devices import Chip
from wavepair.core.plan import Refusal
from wavepair.paths.hip import manifest, planner, runtime, simulated, sparse

features = manifest.all_features()


def check_chip(chip: Chip) -> Refusal | None:
    if not manifest.kernels():
        return "the code objects are missing; reinstall wavepair to build them"
    return None if manifest.kernels(chip.arch) else f"no kernel for {chip.arch}"


def plan(call: Call) -> planner.HipPlan | Refusal:
    kernels = manifest.select(call)
    if isinstance(kernels, Refusal):
        return kernels
    refusal = planner.check(kernels, call)
    if call.sparse:
        refusal = refusal or sparse.check(kernels, call)
    refusal = refusal or (simulated if call.chip.simulated else runtime).why_not()
    return refusal or (sparse.SparsePlan if call.sparse else planner.HipPlan)(kernels, call)


def kernel_name(call: Call) -> str:
    kernels = manifest.select(call)
    assert not isinstance(kernels, Refusal), kernels
    return kernels.attention.code_object.name


def trials(sample: Call) -> list[Call]:
    """One compute unit takes every tile whole. Many split long rows, which are then combined."""
    one, many = (replace(sample.chip, compute_units=units) for units in (1, 64))
    if sample.sparse:  # it splits no tile, but needs so many keys to reach each ordering kernel
        return [sample._replace(chip=one, batch=1, seqlen_k=1699)]
    long_rows = sample._replace(chip=many, batch=1, seqlen_q=29, seqlen_k=2099)
    return [sample._replace(chip=one), long_rows]
