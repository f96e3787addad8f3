"""The arguments of a public call, sorted into tensors and options, and what paths see of them."""

from typing import Any

import torch
from torch import Tensor

from wavepair.api.options import Options
from wavepair.core import devices, spelling
from wavepair.core.call import FP8_DTYPES, INPUTS, TOKEN_LIMIT, Call, Operands
from wavepair.core.memory import fresh_copy
from wavepair.core.precision import preset

_TENSORS = Operands._fields[3:]
_OPTIONS, _DEFAULTS = Options._fields, tuple(Options())
_NAMES = frozenset({*_TENSORS, *_OPTIONS})
# From here up a cap changes no fp32 score under 2^88, and a kernel's cap * log2(e) may overflow.
_NO_SOFTCAP = 2.0**100
_INT32_MAX = torch.iinfo(torch.int32).max


class Request:
    """`tensors` and `options` are as the caller gave them, in the caller's layout."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, **named: Any) -> None:
        for name in named:
            if name not in _NAMES:
                raise TypeError(f"unknown option {name!r}; {spelling.hint(name, sorted(_NAMES))}")
        if type(named.get("window_size")) is list:  # which has no hash
            named["window_size"] = tuple(named["window_size"])
        self.tensors = Operands(q, k, v, *map(named.get, _TENSORS))
        self.options = Options(*map(named.get, _OPTIONS, _DEFAULTS))

    def named(self) -> dict[str, Any]:
        values = *self.tensors, *self.options
        return dict(zip((*Operands._fields, *_OPTIONS), values, strict=True))

    def describe(self) -> Call:
        """For a request as `validation.check` returns it."""
        tensors, options = self.tensors, self.options
        q, k, cu_seqlens_q = tensors.q, tensors.k, tensors.cu_seqlens_q
        tokens, heads = (2, 1) if options.layout == "bhsd" else (1, -2)
        if cu_seqlens_q is None:
            batch, seqlen_q, seqlen_k = q.shape[0], q.shape[tokens], k.shape[tokens]
        else:
            batch = cu_seqlens_q.shape[0] - 1
            seqlen_q, seqlen_k = options.max_seqlen_q or 0, options.max_seqlen_k or 0
        left, right = (-1 if side >= TOKEN_LIMIT else side for side in options.window_size)
        causal = options.causal or right == 0  # the same mask, under the name that more paths know
        given = (spec for name, spec in INPUTS.items() if getattr(tensors, name) is not None)
        return Call(
            chip=devices.chip_of(q.device),
            dtype=q.dtype,
            kv_dtype=k.dtype,
            layout=options.layout,
            batch=batch,
            seqlen_q=seqlen_q,
            seqlen_k=seqlen_k,
            heads=q.shape[heads],
            kv_heads=k.shape[heads],
            head_dim=q.shape[-1],
            head_dim_v=tensors.v.shape[-1],
            varlen=cu_seqlens_q is not None,
            page_size=0 if tensors.block_table is None else k.shape[1],
            scale=q.shape[-1] ** -0.5 if options.softmax_scale is None else options.softmax_scale,
            causal=causal,
            window=(left, -1 if causal else right),
            softcap=options.softcap if options.softcap < _NO_SOFTCAP else 0.0,
            dropout_p=options.dropout_p,
            deterministic=options.deterministic,
            precision=preset(options.precision, k.dtype in FP8_DTYPES),
            rounding=options.rounding,
            return_lse=options.return_lse,
            packed_queries=0 if cu_seqlens_q is None else q.shape[0],
            extras=frozenset(spec.feature for spec in given if spec.is_extra),
            density=options.density,
        )

    def operands(self, call: Call, out: Tensor | None) -> Operands:
        """Every tensor of the request, in the form that `Operands` promises to a path."""
        tensors = self.tensors
        if tensors.out is not out:
            tensors = tensors._replace(out=out)
        if tensors.k_descale is not None:
            tensors = tensors._replace(
                q_descale=_per_head(tensors.q_descale, call.batch, call.heads),
                k_descale=_per_head(tensors.k_descale, call.batch, call.kv_heads),
                v_descale=_per_head(tensors.v_descale, call.batch, call.kv_heads),
            )
        for place, x in enumerate(tensors):
            if x is not None and x.dtype is torch.int64:  # clamped, so that none wraps into range
                x = x.clamp(-1, _INT32_MAX).int()
                tensors = Operands._make((*tensors[:place], x, *tensors[place + 1 :]))
            # A negated view is replaced too, since its memory has the other sign.
            if x is not None and (x.stride()[-1] != 1 or x.is_neg()):
                tensors = _with_dense_rows(tensors, Operands._fields[place], x)
        if call.layout == "bhsd":
            views = (None if x is None else x.transpose(1, 2) for x in tensors[:4])
            return Operands._make((*views, *tensors[4:]))
        return tensors


def _with_dense_rows(tensors: Operands, name: str, x: Tensor) -> Operands:
    if name.endswith("_descale") and not x.is_neg():  # kernels take these with any strides
        return tensors
    replacement: Any = None if name == "out" else fresh_copy(x)
    return tensors._replace(**{name: replacement})


def _per_head(descale: Tensor | None, batch: int, heads: int) -> Tensor | None:
    if descale is None:
        return None
    if descale.numel() == 1:
        return descale.reshape(1, 1).expand(batch, heads)
    if descale.shape[-1] != heads:  # one value for all the query heads of a KV head
        descale = descale.repeat_interleave(heads // descale.shape[-1], dim=-1)
    return descale.expand(batch, heads)
