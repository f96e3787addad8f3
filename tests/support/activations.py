"""Real activations for tests."""

import real_inputs
from examples.activations import LAYERS

CACHE = real_inputs.CACHE


def real_activations(layer=LAYERS[2], tokens=2048):
    """(q, k, v, scale) of one of `LAYERS`, at head dim 128, with 9 query and 3 KV heads.

    `.ungrouped()` keeps 3 query heads. The first use downloads SmolLM2 (270 MB).
    """
    return real_inputs.text()[layer].first(tokens).padded()
