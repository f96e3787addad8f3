"""The files of a recording: JSON and safetensors, so reading one runs no code.

calls-*.json           one for each process: its shapes, and how often each layer called each
sample-*.safetensors   one for each layer and stage of denoising, shared by the processes
"""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_origin, get_type_hints

import torch
from torch import Tensor

from wavepair.core import files
from wavepair.core.call import FP8_DTYPES, ROUNDINGS, TOKEN_LIMIT, dtype_name

FORMAT = 1
STAGES = ("", "first", "middle", "last")  # none, and the first fifth of the steps to the last
DTYPES = {dtype_name(x): x for x in (torch.bfloat16, torch.float16, torch.float32, *FP8_DTYPES)}
_MAGIC = "wavepair recording"
_CALLS_BYTES = 1 << 28  # a process lists its calls in a few MiB at most

T = TypeVar("T", bound=tuple[Any, ...])


class Place(NamedTuple):
    layer: str
    cross: bool
    stage: str


class Kind(NamedTuple):
    """What a call asks for, apart from its lengths, precision and density."""

    dtype: str
    kv_dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    varlen: bool
    page_size: int
    scale: float
    causal: bool
    window_left: int
    window_right: int
    softcap: float
    sinks: bool
    key_mask: bool
    return_lse: bool
    stock: str  # the rounding that the framework asks of AITER, or "" if it has another kernel


class Shape(NamedTuple):
    kind: Kind
    seqlens_q: tuple[int, ...]
    seqlens_k: tuple[int, ...]

    @property
    def work(self) -> int:
        """Scores for each head, masked ones included."""
        return sum(q * k for q, k in zip(self.seqlens_q, self.seqlens_k, strict=True))

    def bucket(self, per_octave: float) -> tuple[Any, ...]:
        """Equal for shapes of one kind and nearly one size."""
        sizes = len(self.seqlens_q), sum(self.seqlens_q), self.work
        return self.kind, per_octave, *(round(math.log2(x) * per_octave) for x in sizes)


class Sample(NamedTuple):
    """What a sample's tensors were cut from. They are q, k, v, and any sinks and key_mask."""

    place: Place
    kind: Kind
    seqlen_q: int
    seqlen_k: int


# For each shape, the calls of each place. A count is scaled by its calls' work over the shape's.
Traffic = dict[Shape, dict[Place, float]]


class Recording(NamedTuple):
    traffic: Traffic
    calls: int
    samples: dict[Path, Sample]


def stage_of(step: tuple[int, int] | None) -> str:
    if step is None:
        return ""
    number, total = step
    edge = -(-total // 5)  # as `first_steps=20%` rounds
    return "first" if number < edge else "last" if number >= total - edge else "middle"


def sample_path(folder: Path, place: Place) -> Path:
    return folder / f"sample-{hashlib.sha256(repr(place).encode()).hexdigest()[:16]}.safetensors"


def write_calls(path: Path, traffic: Traffic, calls: int) -> None:
    places = {place: None for counts in traffic.values() for place in counts}
    numbers = {place: number for number, place in enumerate(places)}
    shapes = [
        {"shape": _plain(shape), "counts": [[numbers[x], round(n, 4)] for x, n in counts.items()]}
        for shape, counts in traffic.items()
    ]
    body = {"calls": calls, "places": list(map(_plain, places)), "shapes": shapes}
    files.replace(path, json.dumps({_MAGIC: FORMAT, **body}).encode())


def write_sample(folder: Path, sample: Sample, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import save

    header = {_MAGIC: FORMAT, "sample": _plain(sample), "crc32": _checksum(sample, tensors)}
    files.replace(
        sample_path(folder, sample.place), save(tensors, {"wavepair": json.dumps(header)})
    )


def read(folder: Path) -> Recording:
    """Every process's calls, and the samples' headers."""
    if not (found := sorted(folder.glob("calls-*.json"))):
        raise ValueError(f"{folder} has no calls-*.json, so WAVEPAIR_RECORD recorded nothing there")
    traffic: Traffic = {}
    calls = 0
    for path in found:
        with _reading(path):
            _require(path.stat().st_size < _CALLS_BYTES, "it is too large")
            body = _versioned(json.loads(path.read_bytes()))
            calls += _natural(body["calls"])
            places = [_typed(Place, each) for each in body["places"]]
            for entry in body["shapes"]:
                counts = traffic.setdefault(_typed(Shape, entry["shape"]), {})
                for number, count in entry["counts"]:
                    _require(0 < count < math.inf, f"a count is {count}")
                    place = places[_natural(number)]
                    counts[place] = counts.get(place, 0) + count
                _require(bool(counts), "a shape has no count")
            _require(bool(body["shapes"]), "it has no shape")
    samples = {path: read_header(path) for path in sorted(folder.glob("sample-*.safetensors"))}
    return Recording(traffic, calls, samples)


def read_header(path: Path) -> Sample:
    with _opened(path) as (_, header):
        return _typed(Sample, header["sample"])


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _opened(path) as (file, header):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        found = _checksum(_typed(Sample, header["sample"]), tensors)
        _require(found == header["crc32"], "its checksum does not match")
        _require({*"qkv"} <= {*tensors} <= {*"qkv", "sinks", "key_mask"}, f"it has {[*tensors]}")
        return tensors


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        from safetensors import safe_open
    except ImportError:
        raise ValueError("a recording needs safetensors, which is not installed") from None
    with _reading(path), safe_open(path, "pt") as file:
        yield file, _versioned(json.loads((file.metadata() or {}).get("wavepair", "{}")))


class _ForeignError(Exception):
    pass


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (_ForeignError, OSError) as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # a damaged file fails in many ways
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged ({cause}); remove it, or record again") from None


def _versioned(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict) or _MAGIC not in body:
        raise _ForeignError("it is not part of a wavepair recording")
    if body[_MAGIC] != FORMAT:
        raise _ForeignError(f"it has format {body[_MAGIC]!r}, and this wavepair reads {FORMAT}")
    return body


def _plain(value: Any) -> Any:
    named = getattr(value, "_asdict", None)
    return {name: _plain(x) for name, x in named().items()} if named else value


def _typed(record: type[T], given: Any) -> T:
    """The inverse of `_plain`, which holds each field to its type and range."""
    hints, values = get_type_hints(record), []
    _require(isinstance(given, dict), f"a {record.__name__.lower()} is {given!r}")
    _require(given.keys() <= hints.keys(), f"{sorted(given.keys() - hints.keys())} is not known")
    for name, hint in hints.items():
        value = given[name]
        if hasattr(hint, "_fields"):
            value = _typed(hint, value)
        elif get_origin(hint) is tuple:
            value = tuple(map(_natural, value))
        else:
            value = float(value) if hint is float and type(value) is int else value
            _require(type(value) is hint and _RANGES.get(name, _any)(value), f"{name} is {value!r}")
        values.append(value)
    result: Any = record(*values)
    if record is Kind:
        _require(result.heads % result.kv_heads == 0, "the KV heads do not divide the heads")
    if record is Shape:
        _require(len(result.seqlens_q) == len(result.seqlens_k), "its lengths are not in pairs")
        _require(result.work > 0, "a shape is empty")
    return result


def _any(value: Any) -> bool:
    return True


_RANGES: dict[str, Callable[[Any], bool]] = {
    "layer": str.isprintable,  # it is printed above lines that are meant to be pasted
    "stage": STAGES.__contains__,
    "stock": ("", *ROUNDINGS).__contains__,
    "scale": math.isfinite,
    "softcap": lambda cap: 0 <= cap < math.inf,
    **dict.fromkeys(("window_left", "window_right"), range(-1, TOKEN_LIMIT).__contains__),
    "page_size": range(TOKEN_LIMIT).__contains__,
    **dict.fromkeys(("dtype", "kv_dtype"), DTYPES.__contains__),
    **dict.fromkeys(
        ("heads", "kv_heads", "head_dim", "head_dim_v", "seqlen_q", "seqlen_k"),
        range(1, TOKEN_LIMIT).__contains__,
    ),
}


def _natural(value: Any) -> int:
    _require(type(value) is int and value >= 0, f"{value!r} stands for a whole number")
    return value


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _checksum(sample: Sample, tensors: dict[str, Tensor]) -> int:
    crc = zlib.crc32(json.dumps(sample).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, crc)
    return crc
