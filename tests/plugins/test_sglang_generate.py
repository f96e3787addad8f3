"""`sglang generate` from the official wheel, on a small Wan2.1 pipeline."""

import os
from functools import cache
from typing import NamedTuple

import numpy
import pytest
import torch

from tests.plugins import frameworks
from tests.support import models
from tests.support.reference import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sglang_generate")]

STEPS = 2
# Two blocks, each with self- and cross-attention, with and without the prompt.
CALLS = STEPS * 2 * 2 * 2
# Rounding to 8-bit YUV alone puts nearly equal videos one grey level apart, which is 0.04.
BF16_DISTANCE = 0.06
INT8_DISTANCE = 0.12
# Random weights give attention no structure, so this says nothing of a real video's quality.
SPARSE_DISTANCE = 0.4
DECODE = "import imageio, numpy, sys; numpy.save(sys.argv[2], imageio.mimread(sys.argv[1]))"


class Video(NamedTuple):
    pixels: torch.Tensor
    run: frameworks.Run

    def distance(self, other):
        """Relative L2, of the frames less their mean: a flat grey video is at distance 1."""
        mean = other.pixels.mean((0, 1, 2))
        return relative_error(self.pixels - mean, other.pixels - mean)


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    def run(backend, *flags, prompts=("a ferry",), **settings):
        folder = tmp_path_factory.mktemp("video")
        finished = frameworks.run(
            "sglang",
            *["sglang", "generate", "--model-path", models.wan_pipeline(), "--prompt", *prompts],
            *["--attention-backend", backend, "--num-inference-steps", STEPS, *flags],
            *["--height", 160, "--width", 160, "--num-frames", 9, "--vae-decode-precision", "fp32"],
            *["--save-output", "--output-path", folder, "--output-compression", 100],
            settings=settings | frameworks.workers(2 if "--num-gpus" in flags else 1),
        )
        files = sorted(folder.glob("*.mp4"), key=os.path.getmtime)
        return [Video(pixels(file), finished) for file in files]

    return run


def pixels(file):
    frameworks.run("sglang", "python", "-c", DECODE, file, file.with_suffix(".npy"))
    frames = torch.from_numpy(numpy.load(file.with_suffix(".npy"))).double()
    assert frames.shape == (9, 160, 160, 3)
    return frames


@pytest.fixture(scope="module")
def stock_then_faulty(generate):
    """The same request twice in one launch, the second time with a planted fault."""
    prompts = "a ferry", "a  ferry"  # the same tokens, in two files
    settings = {"PLANT_FAULT_AFTER_CALLS": str(CALLS), "WAVEPAIR_SIMULATE": "gfx942"}
    return generate("torch_sdpa", prompts=prompts, **settings)


@pytest.fixture(scope="module")
def stock(stock_then_faulty):
    return stock_then_faulty[0]


@pytest.fixture(scope="module")
def ours_on(generate):
    return cache(
        lambda arch: generate("wavepair", WAVEPAIR_SIMULATE=arch, WAVEPAIR_SELF_CHECK="on")[0]
    )


def test_installing_changes_nothing(stock):
    assert "wavepair: " not in stock.run.log


def test_a_wrong_attention_would_be_noticed(stock_then_faulty):
    stock, faulty = stock_then_faulty
    print(f"distance with the last keys dropped: {faulty.distance(stock):.4f}")
    assert faulty.distance(stock) > 2 * BF16_DISTANCE


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_video_matches_the_stock_backends(stock, ours_on, arch):
    ours = ours_on(arch)
    assert "rank 0 is wavepair 0" in ours.run.log and f"simulated {arch}" in ours.run.log
    assert ours.run.calls == {0: {"hip": CALLS}}
    print(f"distance from the stock video: {ours.distance(stock):.4f}")
    assert ours.distance(stock) < BF16_DISTANCE


def test_two_ulysses_ranks_match_one(generate, ours_on):
    ours = ours_on("gfx942")
    flags = "--num-gpus", 2, "--sp-degree", 2, "--ulysses-degree", 2
    [video] = generate("wavepair", *flags, WAVEPAIR_SIMULATE="gfx942")
    assert video.run.calls == {0: {"hip": CALLS}, 1: {"hip": CALLS}}
    print(f"distance from one rank's video: {video.distance(ours):.4f}")
    assert video.distance(ours) < BF16_DISTANCE


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_int8_video_is_close_to_the_16_bit_one(generate, ours_on, arch):
    ours = ours_on(arch)
    [video] = generate("wavepair_int8", WAVEPAIR_SIMULATE=arch, WAVEPAIR_PATH="hip")
    assert video.run.calls == {0: {"hip": CALLS}}  # forced, so in the precision asked for
    print(f"distance from the 16-bit video: {video.distance(ours):.4f}")
    assert video.distance(ours) < INT8_DISTANCE


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_the_second_step_is_sparse_in_the_second_layer(generate, ours_on, arch):
    """Forced, since so short a video would otherwise stay dense."""
    ours = ours_on(arch)
    settings = {"WAVEPAIR_SIMULATE": arch, "WAVEPAIR_PATH": "hip", "WAVEPAIR_DENSITY": "0.5"}
    [video] = generate("wavepair", **settings)
    assert video.run.calls == {0: {"hip": CALLS, "sparse": 2}}  # with and without the prompt
    print(f"distance from the dense video: {video.distance(ours):.4f}")
    assert BF16_DISTANCE < video.distance(ours) < SPARSE_DISTANCE
