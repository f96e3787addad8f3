"""Refuses a bad call before any launch, naming the argument at fault."""

import torch
from torch import Tensor

from wavepair.api import options
from wavepair.api.request import Request
from wavepair.core.call import FP8_DTYPES, INPUTS, TOKEN_LIMIT, Operands, output_dtype

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, *FP8_DTYPES)
_ROW_LIMIT = 1 << 31  # keeps tile numbers and grids within 32 bits


def check(request: Request) -> Request:
    """Returns the request with its options as plain values."""
    request = check_form(request)
    tensors = request.tensors
    sizes = _sizes(request)
    _check_limits(request)
    for name, spec in INPUTS.items():
        x = getattr(tensors, name)
        if x is not None and not (spec.may_be_scalar and x.numel() == 1):
            shapes = (tuple(sizes[axis] for axis in shape) for shape in spec.shapes)
            check_shape(name, x, *shapes)
    if tensors.out is not None:
        check_shape("out", tensors.out, (*tensors.q.shape[:-1], tensors.v.shape[-1]))
    return request


def check_now(request: Request) -> Request:
    """All that can be checked here. A traced operator checks sizes when it runs, and knows them."""
    return check_form(request) if torch.compiler.is_compiling() else check(request)


def check_form(request: Request) -> Request:
    """The part that compares no size, and so can be traced where sizes come from the data."""
    named = request.named()
    for name, kind in options.KINDS.items():
        named[name] = kind.plain(name, named[name])
    request = Request(**named)
    _check_types(request.tensors)
    varlen = request.tensors.cu_seqlens_q is not None
    for name, spec in INPUTS.items():
        if named[name] is not None:
            check_tensor(name, named[name], request.tensors.q, spec.dtype)
            if spec.varlen and not varlen:
                raise TypeError(f"{name} is for varlen calls, so cu_seqlens_q must be a tensor")
            if varlen and spec.varlen is False:
                raise TypeError(f"{name} is for batched calls, not varlen ones")
    if varlen:
        _check_varlen_form(request)
    else:
        for name in ("q", "k", "v"):
            check_rank(name, named[name], 4, request.options.layout)
    if request.options.density < 1:
        _check_sparse_form(request)
    return request


def _check_types(tensors: Operands) -> None:
    q, k, v = tensors.q, tensors.k, tensors.v
    check_tensor("q", q, q)
    check_tensor("k", k, q)
    if q.dtype not in _DTYPES:
        raise TypeError(f"q has dtype {q.dtype}; expected one of {_DTYPES}")
    fp8_cache = k.dtype in FP8_DTYPES and q.dtype in (torch.bfloat16, torch.float16)
    if k.dtype != q.dtype and not fp8_cache:
        raise TypeError(f"k has dtype {k.dtype}, but q has {q.dtype}")
    check_tensor("v", v, q, k.dtype)
    if tensors.out is not None:
        check_tensor("out", tensors.out, q, output_dtype(q.dtype))
    for name, x, descale in (
        ("q", q, tensors.q_descale),
        ("k", k, tensors.k_descale),
        ("v", v, tensors.v_descale),
    ):
        if descale is None and x.dtype in FP8_DTYPES:
            raise ValueError(f"{name} is FP8, so {name}_descale is required")
        if descale is not None and x.dtype not in FP8_DTYPES:
            raise ValueError(f"{name}_descale is for FP8 tensors, but {name} is {x.dtype}")


def _check_varlen_form(request: Request) -> None:
    tensors, scalars = request.tensors, request.options
    if scalars.layout != "bshd":
        raise ValueError(f"layout must be one of ('bshd',), not {scalars.layout!r}")
    for name in ("max_seqlen_q", "max_seqlen_k"):
        if getattr(scalars, name) is None:
            raise ValueError(f"{name} must be an int that is not negative, not None")
    check_tensor("cu_seqlens_k", tensors.cu_seqlens_k, tensors.q)
    check_rank("q", tensors.q, 3, "tokens, heads, head dim")
    for name, x in (("k", tensors.k), ("v", tensors.v)):
        if tensors.block_table is None:
            check_rank(name, x, 3, "tokens, heads, head dim")
        else:
            check_rank(name, x, 4, "pages, page size, heads, head dim")
    if tensors.block_table is not None:
        check_rank("block_table", tensors.block_table, 2, "batch, pages per sequence")


def _check_sparse_form(request: Request) -> None:
    """Tokens are reordered, and keys averaged, so nothing may depend on a key's place or score."""
    tensors, scalars = request.tensors, request.options
    for name, given in (
        ("causal", scalars.causal),
        ("window_size", tuple(scalars.window_size) != (-1, -1)),
        ("softcap", scalars.softcap > 0),
        ("dropout_p", scalars.dropout_p > 0),
        ("alibi_slopes", tensors.alibi_slopes is not None),
        ("block_table", tensors.block_table is not None),
        ("sinks", tensors.sinks is not None),
        ("key_mask", tensors.key_mask is not None),
    ):
        if given:
            raise ValueError(f"density below 1 is for plain, unmasked attention, not with {name}")


def _sizes(request: Request) -> dict[str, int]:
    """The axes that `Input.shapes` may name, once q, k and v agree on them."""
    tensors, layout = request.tensors, request.options.layout
    q, k, v = tensors.q.shape, tensors.k.shape, tensors.v.shape
    if tensors.cu_seqlens_q is None:
        if k[0] != (batch := q[0]):
            raise ValueError(f"k has batch size {k[0]}, but q has {batch}")
    elif len(shape := tensors.cu_seqlens_q.shape) != 1 or (batch := shape[0] - 1) < 0:
        raise ValueError(f"cu_seqlens_q must have shape (batch + 1,), not {tuple(shape)}")
    if v[:-1] != k[:-1]:
        raise ValueError(f"v has shape {tuple(v)}, which does not match k's {tuple(k)}")
    if k[-1] != q[-1]:
        raise ValueError(f"k has head dim {k[-1]}, but q has {q[-1]}")
    if q[-1] == 0 or v[-1] == 0:
        raise ValueError(f"q and v have head dims {q[-1]} and {v[-1]}; neither may be 0")
    tokens, heads = (2, 1) if layout == "bhsd" else (-3, -2)
    if k[heads] == 0 or q[heads] % k[heads] != 0:
        raise ValueError(
            f"q has {q[heads]} heads, which is not a multiple of k's {k[heads]} "
            f"(with layout={layout!r})"
        )
    return {
        "batch": batch,
        "batch + 1": batch + 1,
        "heads": q[heads],
        "kv_heads": k[heads],
        "seqlen_q": q[tokens],
        "seqlen_k": k[tokens],
        "pages": 0 if tensors.block_table is None else tensors.block_table.shape[1],
    }


def _check_limits(request: Request) -> None:
    q, k, scalars = request.tensors.q, request.tensors.k, request.options
    axis = 2 if scalars.layout == "bhsd" else -3
    for name, tokens in (
        ("q", q.shape[axis]),
        ("k", k.shape[axis]),
        ("max_seqlen_q", scalars.max_seqlen_q or 0),
        ("max_seqlen_k", scalars.max_seqlen_k or 0),
    ):
        if tokens < 0:
            raise ValueError(f"{name} must be an int that is not negative, not {tokens}")
        if tokens >= TOKEN_LIMIT:
            raise ValueError(f"{name} has {tokens} tokens; the limit is {TOKEN_LIMIT - 1}")
    if min(window := scalars.window_size) < -1:
        raise ValueError(f"window_size must be two ints, each -1 or more, not {window}")
    if (rows := q.numel() // q.shape[-1]) >= _ROW_LIMIT:
        raise ValueError(f"q has {rows} rows over all heads; the limit is {_ROW_LIMIT - 1}")


def check_tensor(name: str, x: object, q: Tensor, dtype: torch.dtype | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor, not {'nested' if x.is_nested else x.layout}"
        )
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")
    if dtype is not None and x.dtype != dtype and (dtype, x.dtype) != (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; expected {dtype}")


def check_rank(name: str, x: Tensor, rank: int, meaning: str) -> None:
    if x.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions ({meaning}), not {tuple(x.shape)}")


def check_shape(name: str, x: Tensor, *allowed: tuple[int, ...]) -> None:
    if not any(x.shape == shape for shape in allowed):
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {expected}")
