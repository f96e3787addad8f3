"""The arguments of a public call, gathered in the order of the custom operator's schema."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from wavepair.core import devices
from wavepair.core.call import FP8_DTYPES, Call, Operands
from wavepair.core.memory import fresh_copy
from wavepair.core.precision import preset

TENSOR_NAMES = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "block_table", "alibi_slopes"),
    *("q_descale", "k_descale", "v_descale"),
)
_tensors = attrgetter(*TENSOR_NAMES)


class Request(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Sequence[int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    layout: str = "bshd"
    precision: str = "native"
    rounding: str = "rtne"
    return_lse: bool = False
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    block_table: Tensor | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of `TENSOR_NAMES`."""
        return _tensors(self)

    def token_major(self, x: Tensor) -> Tensor:
        """Views the caller's layout as [B, S, H, D], or the reverse."""
        return x.transpose(1, 2) if self.layout == "bhsd" else x

    def describe(self) -> Call:
        """For a request as `validation.check` returns it."""
        q_shape, k_shape = self.q.shape, self.k.shape
        tokens, heads = (2, 1) if self.layout == "bhsd" else (1, -2)
        if self.cu_seqlens_q is None:
            batch, seqlen_q, seqlen_k = q_shape[0], q_shape[tokens], k_shape[tokens]
        else:
            batch = self.cu_seqlens_q.shape[0] - 1
            seqlen_q, seqlen_k = self.max_seqlen_q, self.max_seqlen_k
        left, right = self.window_size
        causal = self.causal or right == 0  # the same mask, under the name that more paths know
        return Call(
            chip=devices.chip_of(self.q.device),
            dtype=self.q.dtype,
            kv_dtype=self.k.dtype,
            layout=self.layout,
            batch=batch,
            seqlen_q=seqlen_q,
            seqlen_k=seqlen_k,
            heads=q_shape[heads],
            kv_heads=k_shape[heads],
            head_dim=q_shape[-1],
            head_dim_v=self.v.shape[-1],
            varlen=self.cu_seqlens_q is not None,
            page_size=0 if self.block_table is None else k_shape[1],
            scale=q_shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale,
            causal=causal,
            window=(left, -1 if causal else right),
            softcap=self.softcap,
            dropout_p=self.dropout_p,
            alibi=self.alibi_slopes is not None,
            deterministic=self.deterministic,
            precision=preset(self.precision, self.k.dtype in FP8_DTYPES),
            rounding=self.rounding,
            return_lse=self.return_lse,
            packed_queries=0 if self.cu_seqlens_q is None else q_shape[0],
        )

    def operands(self, call: Call, out: Tensor | None) -> Operands:
        q, k, v = _dense_rows(self.q), _dense_rows(self.k), _dense_rows(self.v)
        if self.layout == "bhsd":
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if out is not None:
            out = self.token_major(out) if out.stride()[-1] == 1 and not out.is_neg() else None
        if not (call.varlen or call.alibi) and self.k_descale is None:
            return Operands(q, k, v, out)  # the commonest case, for host time
        return Operands(
            q,
            k,
            v,
            out,
            None if self.cu_seqlens_q is None else _dense_rows(self.cu_seqlens_q),
            None if self.cu_seqlens_k is None else _dense_rows(self.cu_seqlens_k),
            None if self.block_table is None else _dense_rows(self.block_table),
            None if self.alibi_slopes is None else _dense_rows(self.alibi_slopes),
            _per_head(self.q_descale, call.batch, call.heads),
            _per_head(self.k_descale, call.batch, call.kv_heads),
            _per_head(self.v_descale, call.batch, call.kv_heads),
        )


def _dense_rows(x: Tensor) -> Tensor:
    """A negated view is copied too, since its memory has the other sign."""
    return x if x.stride()[-1] == 1 and not x.is_neg() else fresh_copy(x)


def _per_head(descale: Tensor | None, batch: int, heads: int) -> Tensor | None:
    if descale is None:
        return None
    if descale.numel() == 1:
        return descale.reshape(1, 1).expand(batch, heads)
    if descale.shape[-1] != heads:  # one value for all the query heads of a KV head
        descale = descale.repeat_interleave(heads // descale.shape[-1], dim=-1)
    return descale.expand(batch, heads)
