"""One attention call, as the paths see it: a hashable description, and its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from wavepair.core.devices import Chip

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LAYOUTS = ("bshd", "bhsd")
ROUNDINGS = ("rtne", "rtna", "rtz")
PRECISIONS = ("native", "fp8")
TOKEN_LIMIT = 1 << 30  # every length is below it, so kernels may add two in signed 32 bits


def dtype_name(dtype: torch.dtype) -> str:
    """As the tables and reports spell it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def output_dtype(input_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if input_dtype in FP8_DTYPES else input_dtype


class Call(NamedTuple):
    """Everything that decides which path runs. Only valid calls are ever described."""

    chip: Chip
    dtype: torch.dtype  # of q
    kv_dtype: torch.dtype  # differs from `dtype` only for an FP8 cache under 16-bit queries
    layout: str
    batch: int
    len_q: int  # varlen: the caller's upper bound, as is len_k
    len_k: int
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    varlen: bool
    page_size: int  # 0 without a block table
    scale: float
    causal: bool
    window: tuple[int, int]  # keys seen left and right of the diagonal; -1 is unbounded
    softcap: float
    dropout_p: float
    alibi: bool
    deterministic: bool
    precision: str
    rounding: str
    return_lse: bool
    packed_queries: int = 0  # varlen: the length of q's token axis

    @property
    def windowed(self) -> bool:
        return self.window != (-1, -1)

    @property
    def all_heads(self) -> int:
        return self.batch * self.heads

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.heads // self.kv_heads

    @property
    def all_queries(self) -> int:
        return self.packed_queries or self.batch * self.len_q

    @property
    def features(self) -> tuple[str, ...]:
        """What the call asks for beyond plain attention, in the words of a refusal."""
        asked = {
            "causal": self.causal,
            "grouped KV heads": self.kv_heads != self.heads,
            "varlen": self.varlen,
            "block_table": self.page_size > 0,
            "window_size": self.windowed,
            "softcap": self.softcap > 0,
            "dropout_p": self.dropout_p > 0,
            "alibi_slopes": self.alibi,
            "precision='fp8'": self.precision == "fp8",
            "FP8 inputs": self.kv_dtype in FP8_DTYPES,
            "softmax_scale <= 0": self.scale <= 0,
        }
        return tuple(name for name, wanted in asked.items() if wanted)

    def lacks(self, *supported: str) -> str | None:
        """The refusal of a path that has only the `supported` features, if it must refuse."""
        missing = [name for name in self.features if name not in supported]
        return f"no support for {', '.join(missing)}" if missing else None


class Operands(NamedTuple):
    """A call's tensors, all on one device, none empty, each with a last stride of 1.

    Whatever the caller's layout, q, k, v and out are [B, S, H, D] views. Varlen has [T, H, D], and
    paged K and V are [pages, page_size, Hkv, D]. Other strides and alignment are arbitrary.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None = None  # the caller's own, if any
    cu_seqlens_q: Tensor | None = None  # int32 [B + 1], as is cu_seqlens_k
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None  # int32 [B, pages per sequence]
    alibi_slopes: Tensor | None = None  # fp32 [H] or [B, H]
    # Given exactly for the FP8 tensors: fp32 [B, that tensor's heads], with any strides.
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


class Result(NamedTuple):
    out: Tensor  # shaped as Operands.out; copied there if it is another tensor
    lse: Tensor | None  # fp32 [B, H, Sq] or [H, T]; needed only if Call.return_lse


def empty_output(call: Call, operands: Operands) -> Tensor:
    """Where a path should write: the caller's `out`, or memory contiguous in their layout."""
    if operands.out is not None:
        return operands.out
    q, dtype = operands.q, output_dtype(call.dtype)
    if call.layout == "bhsd":
        shape = (call.batch, call.heads, call.len_q, call.head_dim_v)
        return q.new_empty(shape, dtype=dtype).transpose(1, 2)
    if call.head_dim_v == call.head_dim:  # the quickest way to allocate
        return torch.empty_like(q, dtype=dtype, memory_format=torch.contiguous_format)
    return q.new_empty((*q.shape[:-1], call.head_dim_v), dtype=dtype)


def empty_lse(q: Tensor) -> Tensor:
    """A contiguous LSE for q of [B, S, H, D] or [T, H, D]."""
    *batch, tokens, heads, _ = q.shape
    return q.new_empty((*batch, heads, tokens), dtype=torch.float32)
