"""Runs a launch in cdnasim, on CPU tensors, with every check on."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wavepair.core.memory import span_bytes
from wavepair.paths.hip.runtime import Launch

if TYPE_CHECKING:
    import cdnasim


def why_not() -> str | None:
    """Whoever asks for the simulator does not want a quiet fallback, so this raises."""
    if not all(map(find_spec, ("elftools", "ml_dtypes", "msgpack", "numpy", "rocm"))):
        raise ImportError("WAVEPAIR_SIMULATE needs wavepair installed with its `sim` extra")
    return None


def launch(launch: Launch) -> None:
    simulate(launch)


def simulate(launch: Launch, **options: Any) -> "cdnasim.Report":
    """`options` go to `cdnasim.launch`."""
    import cdnasim

    buffers = [
        cdnasim.Buffer(x.data_ptr(), span_bytes(x), writable)
        for tensors, writable in ((launch.reads, False), (launch.writes, True))
        for x in tensors
    ]
    kernel = load(launch.code_object).kernel(launch.kernel)
    grid, block = [launch.workgroups], [launch.threads]
    options = {"checks": cdnasim.Check.STRICT, **options}
    return cdnasim.launch(kernel, launch.arguments, grid, block, buffers, **options)


@cache
def load(path: Path) -> "cdnasim.CodeObject":
    import cdnasim

    return cdnasim.CodeObject(path)
