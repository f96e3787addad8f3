"""What each opcode computes, after chapter 12 of the CDNA3 and CDNA4 manuals.

Importing a module here registers its opcodes.
"""

from cdnasim.semantics import (  # noqa: F401
    control,
    converts,
    cross_lane,
    division,
    dot_products,
    extremes,
    fp8,
    global_memory,
    halves,
    lds,
    matrix,
    microscaling,
    mode,
    packed,
    scalar,
    sparse,
    vector,
)
from cdnasim.semantics.registry import of

__all__ = ["of"]
