"""Turns each `kernels/<arch>/<name>.hip` into three files of the package.

<arch>-<name>.hsaco   the code object
<arch>-<name>.json    its manifest
<arch>-<name>.stamp   digests of what both were made from; not shipped
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from toolchain import compiler, manifest

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "kernels"
CODE_OBJECTS = ROOT / "backend/wavepair/code_objects"
_SUFFIXES = ".hsaco", ".json", ".stamp"


def build(kernels: Path = KERNELS, output: Path = CODE_OBJECTS) -> list[Path]:
    """Rebuilds what is out of date, and returns those code objects."""
    sources = {output / f"{s.parent.name}-{s.stem}.hsaco": s for s in kernels.glob("gfx*/*.hip")}
    output.mkdir(exist_ok=True)
    wanted = {target.with_suffix(suffix) for target in sources for suffix in _SUFFIXES}
    for orphan in set(output.glob("gfx*")) - wanted:
        orphan.unlink()
    stale = [target for target in sources if not _is_current(kernels, target)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda target: _compile(kernels, sources[target], target), stale))
    return stale


def _is_current(kernels: Path, target: Path) -> bool:
    try:
        stamp = json.loads(target.with_suffix(".stamp").read_text())
        built = all(target.with_suffix(suffix).exists() for suffix in _SUFFIXES)
        return built and stamp == _stamp(kernels, list(stamp["sources"]))
    except FileNotFoundError:  # never built, or a header has gone
        return False


def _compile(kernels: Path, source: Path, target: Path) -> None:
    arch = source.parent.name
    ir, files = compiler.declarations(kernels, source.relative_to(kernels), arch)
    stamp = _stamp(kernels, files)  # now, so that an edit during the compilation is not missed
    declared = {"arch": arch, **manifest.of(ir)}
    assembly = compiler.compile_hip(source, arch, (*compiler.KERNEL_FLAGS, f"-I{kernels}"))
    contents = (
        compiler.assemble(assembly, arch),
        json.dumps(declared, indent=1).encode(),
        json.dumps(stamp, indent=1).encode(),
    )
    for suffix, content in zip(_SUFFIXES, contents, strict=True):
        partial = target.with_suffix(".partial")
        partial.write_bytes(content)
        partial.replace(target.with_suffix(suffix))


def _stamp(kernels: Path, files: list[str]) -> dict[str, object]:
    """Holds no absolute path, so a build stays current when the checkout is moved or copied."""

    def digest(path: Path) -> str:
        return hashlib.sha256(path.read_bytes()).hexdigest()

    return {
        "compiler": version("ziglang"),
        "toolchain": [digest(Path(str(module.__file__))) for module in (compiler, manifest)],
        "sources": {name: digest(kernels / name) for name in files},
    }
