import pytest
import torch

from tests.cases.conftest import Target
from wavepair.paths.triton import kernels


@pytest.fixture
def interpreted(monkeypatch, served_by):
    if torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile Triton; the GPU runs this")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")
    return Target("triton", "cpu", served_by)


@pytest.fixture(
    params=[
        "interpreted",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("portable", "lean", "exact")),
    ]
)
def target(request, monkeypatch, served_by):
    """The portable kernel, interpreted and compiled; then the GPU's best, with either form of P."""
    if request.param == "interpreted":
        yield request.getfixturevalue("interpreted")
        return
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")
    monkeypatch.setenv("WAVEPAIR_FP8_P", "exact" if request.param == "exact" else "lean")
    monkeypatch.setattr(kernels, "_hopper_failed", request.param == "portable")
    kernels._plan.cache_clear()
    yield Target("triton", "cuda", served_by)
    assert kernels._hopper_failed == (request.param == "portable")
    kernels._plan.cache_clear()
