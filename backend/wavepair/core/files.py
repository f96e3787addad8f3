"""Writes files for processes that may be killed at any moment."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def replace(path: Path, contents: bytes) -> None:
    """Whole or not at all. Only its owner may read it."""
    descriptor, partial = tempfile.mkstemp(".partial", ".", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
