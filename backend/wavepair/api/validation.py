"""Refuses a bad call before any launch, naming the argument at fault.

`check` reads only shapes, types and options, so `torch.compile` can trace it.
"""

import torch
from torch import Tensor

from wavepair.api import options
from wavepair.api.request import Request
from wavepair.core.call import FP8_DTYPES, TOKEN_LIMIT, output_dtype

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, *FP8_DTYPES)
_ROW_LIMIT = 1 << 31  # keeps tile numbers and grids within 32 bits


def check(request: Request, out: Tensor | None, *, varlen: bool) -> Request:
    """Returns the request with its options as plain values."""
    request = options.plain(request, varlen)
    _check_types(request)
    batch = _check_varlen_shapes(request) if varlen else _check_batched_shapes(request)
    heads, kv_heads = _check_heads(request)
    _check_sizes(request)
    _check_descales(request, batch, heads, kv_heads)
    if request.alibi_slopes is not None:
        _check_tensor("alibi_slopes", request.alibi_slopes, request.q, torch.float32)
        _check_shape("alibi_slopes", request.alibi_slopes, (heads,), (batch, heads))
    if out is not None:
        _check_tensor("out", out, request.q, output_dtype(request.q.dtype))
        _check_shape("out", out, (*request.q.shape[:-1], request.v.shape[-1]))
    return request


def _check_sizes(request: Request) -> None:
    q, k = request.q.shape, request.k.shape
    axis = 2 if request.layout == "bhsd" else -3
    for name, tokens in (
        ("q", q[axis]),
        ("k", k[axis]),
        ("max_seqlen_q", request.max_seqlen_q),
        ("max_seqlen_k", request.max_seqlen_k),
    ):
        if tokens >= TOKEN_LIMIT:
            raise ValueError(f"{name} has {tokens} tokens; the limit is {TOKEN_LIMIT - 1}")
    if (rows := request.q.numel() // q[-1]) >= _ROW_LIMIT:
        raise ValueError(f"q has {rows} rows over all heads; the limit is {_ROW_LIMIT - 1}")


def _check_types(request: Request) -> None:
    q, k, v = request.q, request.k, request.v
    _check_tensor("q", q, q)
    _check_tensor("k", k, q)
    if q.dtype not in _DTYPES:
        raise TypeError(f"q has dtype {q.dtype}; expected one of {_DTYPES}")
    fp8_cache = k.dtype in FP8_DTYPES and q.dtype in (torch.bfloat16, torch.float16)
    if k.dtype != q.dtype and not fp8_cache:
        raise TypeError(f"k has dtype {k.dtype}, but q has {q.dtype}")
    _check_tensor("v", v, q, k.dtype)


def _check_batched_shapes(request: Request) -> int:
    q, k, v = request.q, request.k, request.v
    for name, x in (("q", q), ("k", k), ("v", v)):
        _check_rank(name, x, 4, request.layout)
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k has batch size {k.shape[0]}, but q has {q.shape[0]}")
    return q.shape[0]


def _check_varlen_shapes(request: Request) -> int:
    q, starts_q, table = request.q, request.cu_seqlens_q, request.block_table
    _check_rank("q", q, 3, "tokens, heads, head dim")
    for name, x in (("k", request.k), ("v", request.v)):
        if table is None:
            _check_rank(name, x, 3, "tokens, heads, head dim")
        else:
            _check_rank(name, x, 4, "pages, page size, heads, head dim")
    starts_q = _check_tensor("cu_seqlens_q", starts_q, q, torch.int32)
    starts_k = _check_tensor("cu_seqlens_k", request.cu_seqlens_k, q, torch.int32)
    if starts_q.dim() != 1 or starts_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), not {tuple(starts_q.shape)}")
    _check_shape("cu_seqlens_k", starts_k, tuple(starts_q.shape))
    batch = starts_q.shape[0] - 1
    if table is not None:
        _check_tensor("block_table", table, q, torch.int32)
        _check_rank("block_table", table, 2, "batch, pages per sequence")
        _check_shape("block_table", table, (batch, table.shape[1]))
    return batch


def _check_heads(request: Request) -> tuple[int, int]:
    q, k, v = request.q.shape, request.k.shape, request.v.shape
    if v[:-1] != k[:-1]:
        raise ValueError(f"v has shape {tuple(v)}, which does not match k's {tuple(k)}")
    if k[-1] != q[-1]:
        raise ValueError(f"k has head dim {k[-1]}, but q has {q[-1]}")
    if q[-1] == 0 or v[-1] == 0:
        raise ValueError(f"q and v have head dims {q[-1]} and {v[-1]}; neither may be 0")
    axis = 1 if request.layout == "bhsd" else -2
    if k[axis] == 0 or q[axis] % k[axis] != 0:
        raise ValueError(
            f"q has {q[axis]} heads, which is not a multiple of k's {k[axis]} "
            f"(with layout={request.layout!r})"
        )
    return q[axis], k[axis]


def _check_descales(request: Request, batch: int, heads: int, kv_heads: int) -> None:
    for name, x, descale, own_heads in (
        ("q", request.q, request.q_descale, heads),
        ("k", request.k, request.k_descale, kv_heads),
        ("v", request.v, request.v_descale, kv_heads),
    ):
        if descale is None:
            if x.dtype in FP8_DTYPES:
                raise ValueError(f"{name} is FP8, so {name}_descale is required")
            continue
        if x.dtype not in FP8_DTYPES:
            raise ValueError(f"{name}_descale is for FP8 tensors, but {name} is {x.dtype}")
        _check_tensor(f"{name}_descale", descale, x, torch.float32)
        if descale.numel() != 1:
            shapes = (own_heads,), (batch, own_heads), (kv_heads,), (batch, kv_heads)
            _check_shape(f"{name}_descale", descale, *shapes)


def _check_tensor(name: str, x: object, q: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor, not {'nested' if x.is_nested else x.layout}"
        )
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if dtype is not None and x.dtype != dtype:
        raise TypeError(f"{name} has dtype {x.dtype}; expected {dtype}")
    return x


def _check_rank(name: str, x: Tensor, rank: int, meaning: str) -> None:
    if x.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions ({meaning}), not {tuple(x.shape)}")


def _check_shape(name: str, x: Tensor, *allowed: tuple[int, ...]) -> None:
    if not any(x.shape == shape for shape in allowed):
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {expected}")
