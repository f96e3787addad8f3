"""Fast forward attention for AMD Instinct GPUs."""

from wavepair.api.interface import explain, flash_attn_func, flash_attn_varlen_func
from wavepair.core.stats import stats
from wavepair.dispatch.dispatcher import Explanation, UnsupportedCallError

__all__ = [
    "Explanation",
    "UnsupportedCallError",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "stats",
]
