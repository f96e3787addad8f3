"""Imports run downwards only."""

import ast
from pathlib import Path

import pytest

import wavepair

PACKAGE = Path(wavepair.__file__).parent
# From the bottom up. "wavepair" is the package's own `__init__`, which holds the public names.
LAYERS = ["core", "paths", "dispatch", "api", "wavepair", "plugins", "cli", "__main__"]


def layer_of(module):
    part = [*module.split("."), ""][1]
    return part if part in LAYERS else "wavepair"


def imports(file):
    """Every wavepair name that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import, which would escape this test"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name for name in names if name.partition(".")[0] == "wavepair")


def edges(layer):
    own = {"wavepair": "__init__.py", "__main__": "__main__.py"}.get(layer, f"{layer}/**/*.py")
    files = list(PACKAGE.glob(own))
    assert files
    return [(file.relative_to(PACKAGE), name) for file in files for name in imports(file)]


def test_every_module_is_in_a_layer():
    tops = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in tops} == {*LAYERS, "__init__"} - {"wavepair"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(layer):
    above = LAYERS[LAYERS.index(layer) + 1 :]
    assert [edge for edge in edges(layer) if layer_of(edge[1]) in above] == []


def test_no_path_imports_another():
    crossing = [
        (file, name)
        for file, name in edges("paths")
        if layer_of(name) == "paths" and name.split(".")[2] != Path(file.parts[1]).stem
    ]
    assert crossing == []
