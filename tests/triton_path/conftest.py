import pytest
import torch

import wavepair


@pytest.fixture
def on_triton(monkeypatch, served_by):
    monkeypatch.setenv("WAVEPAIR_PATH", "triton")

    def attend(*tensors, **options):
        with served_by(triton=1):
            return wavepair.flash_attn_func(*tensors, **options)

    return attend


@pytest.fixture
def interpreted(monkeypatch, on_triton):
    """`flash_attn_func`, in Triton's interpreter."""
    if torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile Triton; the GPU runs this")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return on_triton


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where `on_triton` can run."""
    if request.param == "cpu":
        request.getfixturevalue("interpreted")
    return request.param
