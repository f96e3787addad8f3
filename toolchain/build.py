"""Turns each `kernels/<arch>/<name>.hip` into the package's `<arch>-<name>.hsaco`."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from toolchain import compiler

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "kernels"
CODE_OBJECTS = ROOT / "backend/wavepair/code_objects"


def build(kernels: Path = KERNELS, output: Path = CODE_OBJECTS) -> list[Path]:
    """Rebuilds what is out of date, and returns those code objects."""
    sources = {output / f"{s.parent.name}-{s.stem}.hsaco": s for s in kernels.glob("gfx*/*.hip")}
    output.mkdir(exist_ok=True)
    for orphan in set(output.glob("*.hsaco")) - sources.keys():
        orphan.unlink()

    def refresh(target: Path) -> bool:
        source, stamp = sources[target], target.with_suffix(".sha256")
        digest = _digest(kernels, source)
        if target.exists() and stamp.exists() and stamp.read_text() == digest:
            return False
        arch, flags = source.parent.name, (*compiler.KERNEL_FLAGS, f"-I{kernels}")
        partial = target.with_suffix(".partial")
        partial.write_bytes(compiler.assemble(compiler.compile_hip(source, arch, flags), arch))
        partial.replace(target)
        stamp.write_text(digest)
        return True

    with ThreadPoolExecutor() as pool:
        rebuilt = list(pool.map(refresh, sources))
    return [target for target, fresh in zip(sources, rebuilt, strict=True) if fresh]


def _digest(kernels: Path, source: Path) -> str:
    """Covers the compiler, its flags, and every header that the source could include."""
    headers = [*kernels.glob("common/*.h"), *source.parent.glob("*.h")]
    digest = hashlib.sha256(version("ziglang").encode())
    for path in (Path(compiler.__file__), source, *sorted(headers)):
        digest.update(path.read_bytes())
    return digest.hexdigest()
