"""Reads and writes the file of measured routes. docs/reference/tuning-file.md has the format.

Users keep these files, so format 1 is frozen: no key or value may be removed or change its
meaning, and a new key needs a default that means what its absence means today.
"""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from wavepair.core import config, spelling
from wavepair.core.call import ROUNDINGS
from wavepair.core.precision import PRECISIONS

FORMAT = 1
CHOICES = {
    "packing": ("dense", "varlen", "paged"),
    "dtype": ("bfloat16", "float16"),
    "precision": PRECISIONS,
    "rounding": ROUNDINGS,
}
_HEADER = """\
# Written by `wavepair tune`, and safe to edit. A call follows the nearest route of its kind: the
# first path in `order` that accepts it runs. `notes` and `microseconds` steer nothing."""


class TuningFileError(ValueError):
    pass


class NewerFormatError(TuningFileError):
    pass


@dataclass(frozen=True)
class Gpu:
    arch: str
    compute_units: int

    def __str__(self) -> str:
        return f"{self.arch} with {self.compute_units} compute units"


@dataclass(frozen=True, kw_only=True)
class Route:
    """Routes are equal if they were measured on the same call."""

    batch: int
    heads: int
    len_q: int
    len_k: int
    head_dim: int
    head_dim_v: int
    causal: bool = False
    grouped: bool = False  # fewer KV heads than query heads
    packing: str = "dense"
    dtype: str = "bfloat16"
    precision: str = "native"
    rounding: str = "rtne"
    order: list[str] = field(compare=False)  # fastest first
    microseconds: dict[str, float] = field(compare=False, default_factory=dict)


class Tuning(NamedTuple):
    gpu: Gpu
    notes: Mapping[str, Any]
    routes: list[Route]


def read(path: Path) -> Tuning | None:
    """None for a file with nothing in it."""
    try:
        # Every key and every value is lower-case, so this is all that letter case needs.
        document = config.tomllib.loads(_decode(path.read_bytes()).lower())
        return _parse(document) if document else None
    except OSError as error:
        raise TuningFileError(f"tuning file {path}: {error.strerror}") from None
    except ValueError as error:
        kind = type(error) if isinstance(error, TuningFileError) else TuningFileError
        raise kind(f"tuning file {path}: {error}") from None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers out. It creates the file, empty, if there is none."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The writer that we waited for has put a new file in this one's place.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return


def write(path: Path, tuning: Tuning) -> None:
    """Under `locked`. A reader sees the old file or the new one, whole, even after a crash."""
    tables = [("[gpu]", vars(tuning.gpu)), ("[notes]", tuning.notes)]
    tables += [("[[route]]", vars(route)) for route in tuning.routes]
    lines = [_HEADER, f"format = {FORMAT}"]
    for heading, table in tables:
        lines += ["", heading, *(f"{key} = {_toml(value)}" for key, value in table.items())]

    path = path.resolve()  # a link keeps pointing at the file
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # a killed writer's
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    partial.replace(path)  # from here on, that name may be the next writer's


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(x)}" for key, x in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only comments and notes can hold anything but ASCII, so a legacy encoding loses nothing.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def _parse(document: dict[str, Any]) -> Tuning:
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise NewerFormatError(f"it has format {version}, and this release reads up to {FORMAT}")
    _check_keys("the top level", document, ("format", "gpu"), ("notes", "route"))
    _check_value("the top level", "format", version, int)
    notes, entries = document.get("notes", {}), document.get("route", [])
    if not isinstance(notes, dict):
        raise ValueError("notes must be a [notes] table")
    if not isinstance(entries, list):
        raise ValueError("each route must start with [[route]], in double brackets")
    numbers: dict[Route, int] = {}
    for number, entry in enumerate(entries, 1):
        route = _record(Route, entry, f"route {number}")
        if numbers.setdefault(route, number) != number:
            raise ValueError(f"routes {numbers[route]} and {number} describe the same call")
    return Tuning(_record(Gpu, document["gpu"], "[gpu]"), notes, list(numbers))


def _record(kind: Any, table: Any, where: str) -> Any:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table, not {table!r}")
    types = {each.name: each.type for each in fields(kind)}
    required = [f.name for f in fields(kind) if f.default is f.default_factory is MISSING]
    _check_keys(where, table, required, types)
    table = {key: _trimmed(value) for key, value in table.items()}
    for key, value in table.items():
        _check_value(where, key, value, types[key])
    return kind(**table)


def _trimmed(value: Any) -> Any:
    if isinstance(value, list):
        return [_trimmed(item) for item in value]
    return value.strip() if isinstance(value, str) else value


def _check_keys(
    where: str, table: dict[str, Any], required: Collection[str], optional: Collection[str]
) -> None:
    known = list(dict.fromkeys([*required, *optional]))
    for key in table:
        if key not in known:
            raise ValueError(f"{where} has an unknown key {key!r}; {spelling.hint(key, known)}")
    for key in required:
        if key not in table:
            raise ValueError(f"{where} lacks the key {key!r}")


def _check_value(where: str, key: str, value: Any, kind: Any) -> None:
    if key in CHOICES:
        right, expected = value in CHOICES[key], f"one of: {', '.join(CHOICES[key])}"
    elif key == "order":
        names = config.table("routing")["order"]
        right = isinstance(value, list) and bool(value) and all(name in names for name in value)
        expected = f"a list of paths from: {', '.join(names)}"
    elif key == "microseconds":
        right = isinstance(value, dict) and all(type(x) in (int, float) for x in value.values())
        expected = "a table of numbers"
    else:
        right = type(value) is kind and (kind is not int or value > 0)
        expected = {int: "a whole number above 0", bool: "true or false", str: "a string"}[kind]
    if not right:
        raise ValueError(f"{where} has {key} = {value!r}; expected {expected}")
