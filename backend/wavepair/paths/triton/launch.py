"""Compiles a kernel once for each variant, and launches it without Triton's per-call binding.

Triton's own launcher specialises on the values of integers and on the sizes of tensors, so a new
length can cost a compile. Here the types of the arguments alone make the signature.
"""

import tempfile
from collections.abc import Iterator
from contextvars import Context
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from wavepair.core import stats
from wavepair.core.memory import ALIGNMENT
from wavepair.paths.triton.numerics import INTERPRETED, TRITON_DTYPES, interpret

SCRATCH_BYTES = 1 << 17  # for the tensor descriptors of 256 programs, at four each

Strides = tuple[int, ...]
_Loaded = tuple[Any, Any, Any]  # Triton's launcher, the function's handle and its metadata
_NO_HOOKS = None, None, None


class Rows(NamedTuple):
    """A tensor whose rows are aligned, with its strides in elements."""

    base: Any
    batch: Any  # for a paged cache, from one page to the next
    token: Any
    head: Any
    tokens: Any  # a size, not a stride


class Table(NamedTuple):
    """A small tensor of up to three axes, with any alignment."""

    base: Any
    batch: Any
    head: Any
    entry: Any


class Pages(NamedTuple):
    """A block table."""

    base: Any
    stride: Any
    keys: Any  # that one of its rows can name
    pool: Any  # pages in the cache


class CompileError(RuntimeError):
    """This Triton cannot build the kernel. Nothing was launched."""


class Constants:
    """The base of a frozen dataclass that a kernel takes as one constexpr."""

    def __post_init__(self) -> None:
        if not INTERPRETED:  # the compiler cannot pass a bare value on to a function
            for name, value in vars(self).items():
                object.__setattr__(self, name, tl.constexpr(value))


def rows(x: Tensor) -> Rows:
    """Of an aligned [B, S, H, D] or [T, H, D] tensor."""
    strides = x.stride()
    return Rows(x, strides[0] if len(strides) == 4 else 0, strides[-3], strides[-2], x.shape[-3])


class Kernel:
    """A jitted function whose last parameter, its only constexpr, is `variant`.

    The variant must determine the type of every argument, and which of them are None.
    """

    def __init__(self, function: Any, variant: Constants, **options: Any) -> None:
        self.function, self.variant, self.options = function, variant, options
        self._loaded: dict[int, _Loaded] = {}
        self._modules: list[CompiledKernel] = []  # a dropped one may be unloaded

    def launch(
        self, device: torch.device, programs: int, *arguments: Any, scratch: Tensor | None = None
    ) -> None:
        """A kernel that makes tensor descriptors puts them in `scratch[:SCRATCH_BYTES]`."""
        index = device.index
        if INTERPRETED:
            interpret(self.function, programs, (*arguments, self.variant))
        elif index != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self.launch(device, programs, *arguments, scratch=scratch)
        else:
            run, function, metadata = self._loaded.get(index) or self._load(index, arguments)
            stream = torch._C._cuda_getCurrentRawStream(index)
            launch = (
                programs,
                1,
                1,
                stream,
                function,
                metadata,
                *_NO_HOOKS,
                *arguments,
                self.variant,
            )
            if scratch is None:
                run(*launch)
            else:  # in a context of its own, so that the caller's allocator stays as it is
                Context().run(_run_with_scratch, run, launch, scratch)

    def compile(self, target: GPUTarget, arguments: tuple[Any, ...]) -> CompiledKernel:
        """Needs no GPU; the arguments give only their types."""
        types = [*map(_type_of, arguments), "constexpr"]
        constants: dict[tuple[int, ...], Any] = {(len(arguments),): self.variant}
        constants.update({(at,): None for at, x in enumerate(arguments) if x is None})
        source = _source_class(self.function)(
            self.function,
            dict(zip(self.function.arg_names, types, strict=True)),
            constants,
            {path: [["tt.divisibility", n]] for path, n in _divisors(arguments)},
        )
        try:
            return triton.compile(source, target, self.options)
        except (triton.TritonError, RuntimeError) as error:
            name = f"{self.function.__module__} for {target.arch}"
            raise CompileError(f"Triton {triton.__version__} cannot compile {name}") from error

    def _load(self, index: int, arguments: tuple[Any, ...]) -> _Loaded:
        def build() -> _Loaded:
            compiled = self.compile(triton.runtime.driver.active.get_current_target(), arguments)
            self._modules.append(compiled)
            run = compiled.run  # builds the launcher, through the cache too, and loads the module
            return run, compiled.function, compiled.packed_metadata

        try:
            self._loaded[index] = build()
        except OSError as error:
            stats.warn_once(f"Triton's cache failed ({error.strerror}); using a temporary one")
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = _spare_cache().name
                self._loaded[index] = build()
        return self._loaded[index]


def _run_with_scratch(run: Any, launch: tuple[Any, ...], scratch: Tensor) -> None:
    def allocate(size: int, alignment: int, stream: int) -> int:
        assert size <= SCRATCH_BYTES
        return scratch.data_ptr()

    triton.set_allocator(allocate)
    run(*launch)


@cache
def _spare_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="wavepair-")


def _source_class(function: Any) -> type[ASTSource]:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


def _type_of(x: Any) -> Any:
    if x is None:
        return "constexpr"
    if isinstance(x, Tensor):
        return f"*{TRITON_DTYPES[x.dtype].name}".replace("int32", "i32")
    if isinstance(x, Rows):
        return Rows(_type_of(x.base), "i64", "i64", "i64", "i32")
    if isinstance(x, Table):
        return Table(_type_of(x.base), "i64", "i64", "i64")
    if isinstance(x, Pages):
        return Pages(_type_of(x.base), "i64", "i32", "i32")
    return "i32" if isinstance(x, int) else "fp32"


def _divisors(arguments: tuple[Any, ...]) -> Iterator[tuple[tuple[int, int], int]]:
    for at, x in enumerate(arguments):
        if isinstance(x, Rows):
            yield (at, 0), ALIGNMENT
            yield from (((at, field), ALIGNMENT // x.base.itemsize) for field in (1, 2, 3))
