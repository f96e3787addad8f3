"""`python -m toolchain`: what it rebuilds, and the manifest that it writes."""

import json
import shutil

import pytest

import cdnasim
from toolchain import build

STORE = """
#include "any/folder/outer.h"
#include "common/manifest.h"
using namespace wavepair;
constexpr KernelInfo kInfo = {.role = Role::kCombine, .threads = 64 * kValue,
                              .dtypes = set_of(Format::kBf16, Format::kFp8), .paged = true};
EXPORT_KERNEL(store, kInfo) { *(Global<u32>*)params.lse = kValue; }
"""


@pytest.fixture
def kernels(tmp_path):
    """The shipped headers, with one small kernel in place of the shipped ones."""
    folder = tmp_path / "a checkout" / "kernels"
    shutil.copytree(build.KERNELS, folder, ignore=shutil.ignore_patterns("*.hip"))
    (folder / "any/folder").mkdir(parents=True)
    (folder / "any/folder/outer.h").write_text('#include "any/inner.h"\n')
    (folder / "any/inner.h").write_text("constexpr int kValue = 1;\n")
    (folder / "gfx942/store.hip").write_text(STORE)
    return folder


def declared(code_object):
    return json.loads(code_object.with_suffix(".json").read_text())


def test_exactly_the_headers_that_a_kernel_includes_rebuild_it(kernels, tmp_path):
    (built,) = build.build(kernels, tmp_path / "built")
    before = built.read_bytes()

    (kernels / "common/unused.h").write_text("#error nothing includes this\n")
    moved = kernels.rename(tmp_path / "moved")
    assert build.build(moved, built.parent) == []

    (moved / "any/inner.h").write_text("constexpr int kValue = 2;\n")
    assert build.build(moved, built.parent) == [built]
    assert built.read_bytes() != before
    assert declared(built)["kernels"][0]["threads"] == 128

    (moved / "any/inner.h").rename(moved / "any/folder/outer.h")
    assert build.build(moved, built.parent) == [built]

    (moved / "gfx942/store.hip").unlink()
    assert build.build(moved, built.parent) == []
    assert list(built.parent.iterdir()) == []


def test_the_manifest_follows_the_headers(kernels, tmp_path):
    header = kernels / "common/params.h"
    header.write_text(header.read_text().replace("  Tensor q,", "  u32 added;\n  Tensor q,"))
    (built,) = build.build(kernels, tmp_path / "built")
    manifest = declared(built)

    (entry,) = manifest["kernels"]
    stated = {"name": "store", "role": "combine", "dtypes": ["bf16", "fp8"], "paged": True}
    assert stated.items() <= entry.items() and entry["features"] == []
    fields = [manifest["params"][name] for name in ("added", "q.base", "q.row_stride")]
    assert fields == [[0, "I"], [8, "Q"], [32, "I"]]
    compiled = cdnasim.CodeObject(built).kernel("store").metadata
    assert compiled[".args"][0][".size"] == manifest["params_bytes"]
