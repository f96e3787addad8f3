"""The compiled kernels, as the build describes them. kernels/common/manifest.h has the fields."""

import json
from functools import cache
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parents[2] / "code_objects"


@cache
def _entries(code_object: str) -> list[dict[str, Any]]:
    return json.loads((_FOLDER / f"{code_object}.json").read_text())["kernels"]


def name_of(code_object: str, role: str, dtype: str, **attributes: Any) -> str:
    return next(
        entry["name"]
        for entry in _entries(code_object)
        if entry["role"] == role
        and dtype in entry["dtypes"]
        and attributes.items() <= entry.items()
    )
