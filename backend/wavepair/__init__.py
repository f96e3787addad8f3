"""Fast forward attention for AMD Instinct GPUs."""

from wavepair.dispatcher import Explanation, UnsupportedCallError
from wavepair.interface import explain, flash_attn_func, flash_attn_varlen_func
from wavepair.ledger import stats

__all__ = [
    "Explanation",
    "UnsupportedCallError",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "stats",
]
