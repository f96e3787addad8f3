"""Compiles a kernel once for each variant, and launches it without Triton's per-call binding.

Triton's public launcher specialises on the values of integers, so a new length can cost a compile,
and it takes tens of microseconds. Here the types of the arguments alone make the signature. That
needs interfaces that are private to Triton; where they have moved, the public launcher takes over.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wavepair.core import stats
from wavepair.core.memory import ALIGNMENT
from wavepair.paths.triton.arguments import Pages, Rows, Table
from wavepair.paths.triton.numerics import INTERPRETED, TRITON_DTYPES, interpret

MAX_PROGRAMS = 256  # of a kernel that makes tensor descriptors: four each, of 128 bytes
SCRATCH_BYTES = MAX_PROGRAMS * 4 * 128

_NO_HOOKS = None, None, None
# What a private interface raises once it has been moved, renamed or given other parameters.
_MOVED = ImportError, AttributeError, TypeError, ValueError, LookupError

_private_works = True


class CompileError(RuntimeError):
    """This Triton cannot build the kernel. Nothing was launched."""


class Constants:
    """The base of a frozen dataclass that a kernel takes as one constexpr."""

    def __post_init__(self) -> None:
        if not INTERPRETED:  # the compiler cannot pass a bare value on to a function
            for name, value in vars(self).items():
                object.__setattr__(self, name, tl.constexpr(value))


class Kernel:
    """A jitted function whose last parameter, its only constexpr, is `variant`.

    The variant must determine the type of every argument, and which of them are None. A tensor
    that is an argument by itself must be aligned, as a new one is.
    """

    def __init__(self, function: Any, variant: Constants | None, **options: Any) -> None:
        self.function, self.variant, self.options = function, variant, options
        self._launchers: dict[int, Callable[..., None]] = {}  # by device

    def launch(
        self, device: torch.device, programs: int, *arguments: Any, scratch: Tensor | None = None
    ) -> None:
        """A kernel that makes tensor descriptors puts them in `scratch[:SCRATCH_BYTES]`."""
        if INTERPRETED:
            interpret(self.function, programs, (*arguments, self.variant))
        elif device.index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self.launch(device, programs, *arguments, scratch=scratch)
        elif scratch is None:
            self._launch(device.index, programs, arguments)
        else:  # in a context of its own, so that the caller's allocator stays as it is
            Context().run(self._launch_with_scratch, device.index, programs, arguments, scratch)

    def compile(self, target: Any, arguments: tuple[Any, ...]) -> Any:
        """Needs no GPU; the arguments give only their types."""
        if self.function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as Source
        else:
            from triton.compiler import ASTSource as Source

        types = [*map(_type_of, arguments), "constexpr"]
        constants: dict[tuple[int, ...], Any] = {(len(arguments),): self.variant}
        constants.update({path: None for path, x in _leaves(arguments) if x is None})
        source = Source(
            self.function,
            dict(zip(self.function.arg_names, types, strict=True)),
            constants,
            {path: [["tt.divisibility", n]] for path, n in _divisors(arguments)},
        )
        with self._compiling():
            return triton.compile(source, target, self.options)

    def _launch_with_scratch(
        self, index: int, programs: int, arguments: tuple[Any, ...], scratch: Tensor
    ) -> None:
        def allocate(size: int, alignment: int, stream: int) -> int:
            assert size <= SCRATCH_BYTES
            return scratch.data_ptr()

        triton.set_allocator(allocate)
        self._launch(index, programs, arguments)

    def _launch(self, index: int, programs: int, arguments: tuple[Any, ...]) -> None:
        if launcher := self._launchers.get(index):
            if programs:
                launcher(programs, arguments)
            return
        try:
            self._launch_first(index, programs, arguments)
        except OSError as error:
            stats.warn_once(f"Triton's cache failed ({error.strerror}); using a temporary one")
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = _spare_cache().name
                self._launch_first(index, programs, arguments)

    def _launch_first(self, index: int, programs: int, arguments: tuple[Any, ...]) -> None:
        global _private_works
        if _private_works:
            try:
                launcher = self._private_launcher(index, arguments)
                launcher(programs, arguments)
            except _MOVED as error:
                _private_works = False
                stats.warn_once(
                    f"Triton {triton.__version__} has changed its private launcher ({error!r}); "
                    "using the public one, which takes more host time and may compile for a length"
                )
            else:
                self._launchers[index] = launcher
                return
        with self._compiling():  # never kept in `_launchers`, since any call may compile
            self.function[(programs,)](*arguments, self.variant, **self.options)

    def _private_launcher(self, index: int, arguments: tuple[Any, ...]) -> Callable[..., None]:
        compiled = self.compile(triton.runtime.driver.active.get_current_target(), arguments)
        run = compiled.run  # builds the launcher, through the cache too, and loads the module
        metadata, variant = compiled.packed_metadata, self.variant
        stream_of = torch._C._cuda_getCurrentRawStream

        def launch(programs: int, arguments: tuple[Any, ...]) -> None:
            # `compiled` is named here to keep it alive: a dropped one may be unloaded.
            stream, function = stream_of(index), compiled.function
            run(programs, 1, 1, stream, function, metadata, *_NO_HOOKS, *arguments, variant)

        return launch

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            yield
        except (triton.TritonError, RuntimeError) as error:
            name = self.function.__module__
            raise CompileError(f"Triton {triton.__version__} cannot compile {name}") from error


@cache
def _spare_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="wavepair-")


def _type_of(x: Any) -> Any:
    if x is None:
        return "constexpr"
    if isinstance(x, Tensor):
        return f"*{TRITON_DTYPES[x.dtype].name}".replace("uint", "u").replace("int", "i")
    if isinstance(x, Rows | Table):
        return type(x)(_type_of(x.base), "i64", "i64", "i64")
    if isinstance(x, Pages):
        return Pages(_type_of(x.base), "i64", "i32", "i32")
    if isinstance(x, tuple):
        return type(x)(*map(_type_of, x))
    return "i32" if isinstance(x, int) else "fp32"


def _leaves(arguments: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    for at, x in enumerate(arguments):
        if isinstance(x, tuple):
            yield from (((at, field), each) for field, each in enumerate(x))
        else:
            yield (at,), x


def _divisors(arguments: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    for at, x in enumerate(arguments):
        if isinstance(x, Tensor):
            yield (at,), ALIGNMENT
        elif isinstance(x, Rows):
            yield (at, 0), ALIGNMENT
            yield from (((at, field), ALIGNMENT // x.base.itemsize) for field in (1, 2, 3))
