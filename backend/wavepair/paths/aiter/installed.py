"""Finds the installed AITER, and tells whether this process can use it."""

import inspect
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

# Each function that we call, and the argument that its older releases lack.
FUNCTIONS = {
    "flash_attn_func": "how_v3_bf16_cvt",
    "flash_attn_varlen_func": "how_v3_bf16_cvt",
    "flash_attn_fp8_pertensor_func": "q_descale",
    "flash_attn_varlen_fp8_pertensor_func": "q_descale",
    "mha_batch_prefill_func": "out",
}


def why_absent() -> str | None:
    """Why AMD's AITER is not installed, if it is not. Imports nothing, so touches no GPU."""
    spec = find_spec("aiter")
    if spec is None:
        return "AITER is not installed"
    folders = spec.submodule_search_locations or []
    if not any(Path(folder, "ops", "mha.py").is_file() for folder in folders):
        return "the installed `aiter` is an unrelated package of the same name"
    return None


def version() -> str | None:
    """None for a checkout that was never installed. Imports nothing."""
    return next((each.version for each in metadata.distributions(name="amd-aiter")), None)


@cache
def why_unavailable() -> str | None:
    """Why this process cannot use AITER's attention functions, or None if it can."""
    if reason := why_absent():
        return reason
    try:
        mha = functions()
    except (Exception, SystemExit) as error:  # its import builds extensions, and fails in many ways
        return f"importing AITER failed: {error!r}"
    if not getattr(mha, "ENABLE_CK", True):
        return "AITER was built without CK, and then drops the soft cap and the rounding"
    for name, argument in FUNCTIONS.items():
        function = getattr(mha, name, None)
        if function is None or argument not in inspect.signature(function).parameters:
            return f"the installed AITER is too old: it has no {name}({argument}=...)"
    return None


def functions() -> ModuleType:
    return import_module("aiter.ops.mha")
