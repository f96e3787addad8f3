"""Kernels are picked by what the manifest says of them."""

import json
import shutil

import pytest
import torch

from tests.hip.calls import ATTENTION, MI300X, MI355X, asking_for, call, dtype_of, each
from wavepair import paths
from wavepair.core import config
from wavepair.core.call import Feature
from wavepair.core.devices import Chip
from wavepair.paths.hip import cost, manifest

FP8 = torch.float8_e4m3fn


def selections(kernel):
    """What is selected for every kind of call that asks for this attention kernel."""
    for format in kernel.dtypes:
        asked = call(Chip(kernel.code_object.arch, 8), 1, 1, 9, **asking_for(kernel, format))
        precision = asked.precision._replace(p=kernel.p_form, smooth_k=asked.precision.reduced)
        asked = asked._replace(precision=precision)
        yield manifest.select(asked)
        if kernel.paged:
            listed = {"varlen": False, "page_size": 0, "extras": frozenset({Feature.KEY_MASK})}
            yield manifest.select(asked._replace(**listed))
        elif kernel.qk != "fp8":  # a pass converts an FP8 cache
            yield manifest.select(asked._replace(kv_dtype=dtype_of(kernel, "fp8")))


@each(ATTENTION)
def test_a_call_that_asks_for_a_kernels_attributes_gets_it(kernel):
    assert {kernels.attention for kernels in selections(kernel)} == {kernel}


def test_no_compiled_kernel_is_out_of_reach():
    reached = {x for kernel in ATTENTION for kernels in selections(kernel) for x in kernels if x}
    unreached = [kernel for kernel in manifest.kernels() if kernel not in reached]
    assert [x.name for x in unreached if x.role != "sparse"] == []  # test_sparse.py has those


@pytest.mark.parametrize("rounding", ["rtna", "rtz"])
def test_every_rounding_means_nearest_even_on_gfx950(rounding):
    for precision in ("native", "fp8"):
        asked = call(MI355X, 1, 1, 9, precision=precision)
        assert manifest.select(asked._replace(rounding=rounding)) == manifest.select(asked)


FP8_AT_64 = {"kv_dtype": FP8, "precision": "fp8", "head_dim": 64, "head_dim_v": 64}


@pytest.mark.parametrize(
    ("chip", "fields", "reason"),
    [
        (MI300X, {"dtype": torch.float32, "kv_dtype": torch.float32}, "kernel for float32"),
        (MI300X, {"precision": "mxfp6"}, "no support for precision='mxfp6'"),
        (MI300X, {"kv_dtype": FP8}, "no gfx942 kernel for float8_e4m3fn"),
        (MI300X, {"head_dim": 68, "head_dim_v": 68}, "kernel for head dims 68/68"),
        (MI300X, {"head_dim": 264, "head_dim_v": 264}, "kernel for head dims 264/264"),
        (MI355X, {"head_dim": 96, "head_dim_v": 96, "precision": "fp8"}, "head dims 96/96"),
        (MI355X, {"kv_dtype": FP8, "seqlen_k": 9000}, "too few queries"),
        (MI355X, {"kv_dtype": torch.float8_e4m3fnuz, "precision": "fp8"}, "for float8_e4m3fnuz"),
        (MI355X, {"extras": frozenset({Feature.ALIBI})}, "alibi_slopes"),
        (MI355X, {"precision": "fp8", "softcap": 5.0}, "softcap"),
        (MI355X, {**FP8_AT_64, "extras": frozenset({Feature.KEY_MASK})}, "for a key_mask"),
        (Chip("gfx90a", 104), {}, "no kernel for gfx90a"),
    ],
    ids=str,
)
def test_a_refusal_names_what_is_missing(chip, fields, reason):
    assert reason in paths.plan("hip", call(chip, 1, 1, 9, **fields))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the code objects, which is read when a kernel is next looked for."""
    monkeypatch.setattr(manifest, "FOLDER", shutil.copytree(manifest.FOLDER, tmp_path / "copy"))
    manifest.kernels.cache_clear()
    yield manifest.FOLDER
    manifest.kernels.cache_clear()


def test_a_new_variant_is_planned_with_no_recorded_costs(folder):
    shipped = next(x for x in ATTENTION if (x.code_object.arch, x.qk) == ("gfx942", "bf16"))
    listed = json.loads(shipped.code_object.path.with_suffix(".json").read_text())
    (entry,) = (entry for entry in listed["kernels"] if entry["name"] == shipped.name)
    listed["kernels"] = [entry | {"name": "new", "head_dim": 96, "block_keys": 32, "max_jobs": 4}]
    (folder / "gfx942-new.json").write_text(json.dumps(listed))
    (folder / "gfx942-new.hsaco").touch()

    asked = call(MI300X, 1, 13, 9216, **asking_for(shipped, "bf16") | {"head_dim": 96})
    plan = paths.plan("hip", asked)
    assert plan.kernel == "new" and cost.variant(plan.kernels.attention) not in config.table(
        "costs"
    )
    ideal = 2 * 13 * 9216**2 * (96 + 128) / 2048 / 304
    assert ideal < plan.cycles < 1.5 * ideal


def test_missing_code_objects_are_named(folder):
    for file in folder.glob("*.hsaco"):
        file.unlink()
    assert ".hsaco is missing; reinstall" in paths.plan("hip", call(MI300X, 1, 1, 9))
    shutil.rmtree(folder)
    manifest.kernels.cache_clear()
    assert "missing; reinstall" in paths.plan("hip", call(MI300X, 1, 1, 9))
