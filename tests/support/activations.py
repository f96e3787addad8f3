"""Real activations for tests, captured once and kept under `.cache`."""

import hashlib
from functools import cache
from pathlib import Path

from filelock import FileLock

from examples import activations
from examples.activations import LAYERS

CACHE = Path(__file__).parents[2] / ".cache"


def real_activations(layer=LAYERS[2], tokens=2048):
    """(q, k, v, scale) of one of `LAYERS`, at head dim 128, with 9 query and 3 KV heads.

    `.ungrouped()` keeps 3 query heads. The first use downloads SmolLM2 (270 MB).
    """
    return _captured()[layer].first(tokens).padded()


@cache
def _captured():
    recipe = activations.PASSAGE.read_bytes() + Path(activations.__file__).read_bytes()
    path = CACHE / f"activations-{hashlib.sha256(recipe).hexdigest()[:12]}.safetensors"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "activations.lock"):
        if not path.exists():
            activations.save(activations.capture(), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return activations.load(path)
