"""Fast forward attention for AMD Instinct GPUs."""

from wavepair.api.interface import explain, flash_attn_func, flash_attn_varlen_func
from wavepair.api.kvcache import flash_attn_with_kvcache
from wavepair.api.packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from wavepair.api.sdpa import scaled_dot_product_attention, sdpa_override
from wavepair.core.stats import stats
from wavepair.dispatch.dispatcher import Explanation, UnsupportedCallError

__version__ = "0.1.0"
__all__ = [
    "Explanation",
    "UnsupportedCallError",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
    "sdpa_override",
    "stats",
]
