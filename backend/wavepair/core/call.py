"""One attention call, as the paths see it: a hashable description, and its tensors."""

from enum import Enum
from typing import Annotated, NamedTuple, get_type_hints

import torch
from torch import Tensor

from wavepair.core.devices import Chip
from wavepair.core.precision import Precision, preset

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
LAYOUTS = ("bshd", "bhsd")
ROUNDINGS = ("rtne", "rtna", "rtz")
TOKEN_LIMIT = 1 << 30  # every length is below it, so kernels may add two in signed 32 bits
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # a GPU may flush anything less to zero


def dtype_name(dtype: torch.dtype) -> str:
    """As the tables and reports spell it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def output_dtype(input_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if input_dtype in FP8_DTYPES else input_dtype


class Feature(str, Enum):
    """What a call may ask for beyond plain attention. The value is its name in a refusal."""

    CAUSAL = "causal"
    GQA = "grouped KV heads"
    VARLEN = "varlen"
    PAGED = "block_table"
    WINDOW = "window_size"
    SOFTCAP = "softcap"
    DROPOUT = "dropout_p"
    ALIBI = "alibi_slopes"
    FP8 = "precision='fp8'"
    INT8 = "precision='int8'"
    MXFP6 = "precision='mxfp6'"
    MXFP4 = "precision='mxfp4'"
    FP8_INPUTS = "FP8 inputs"
    NONPOSITIVE_SCALE = "softmax_scale <= 0 in fp32"
    SINKS = "sinks"
    KEY_MASK = "key_mask"
    SEQUSED_K = "seqused_k"
    SPARSE = "density"


class Call(NamedTuple):
    """Everything that decides which path runs. Only valid calls are ever described."""

    chip: Chip
    dtype: torch.dtype  # of q
    kv_dtype: torch.dtype  # differs from `dtype` only for an FP8 cache under 16-bit queries
    layout: str
    batch: int
    seqlen_q: int  # varlen: the caller's upper bound, as is seqlen_k
    seqlen_k: int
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
    deterministic: bool
    precision: Precision
    rounding: str
    return_lse: bool
    packed_queries: int = 0  # varlen: the length of q's token axis
    extras: frozenset[Feature] = frozenset()  # of the optional tensors that no field above tells of
    density: float = 1.0  # the share of each sequence's scores that is computed exactly

    @property
    def sparse(self) -> bool:
        return self.density < 1

    @property
    def alibi(self) -> bool:
        return Feature.ALIBI in self.extras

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
        return self.packed_queries or self.batch * self.seqlen_q

    @property
    def features(self) -> frozenset[Feature]:
        asked = {
            Feature.CAUSAL: self.causal,
            Feature.GQA: self.kv_heads != self.heads,
            Feature.VARLEN: self.varlen,
            Feature.PAGED: self.page_size > 0,
            Feature.WINDOW: self.windowed,
            Feature.SOFTCAP: self.softcap > 0,
            Feature.DROPOUT: self.dropout_p > 0,
            Feature.FP8_INPUTS: self.kv_dtype in FP8_DTYPES,
            Feature.NONPOSITIVE_SCALE: self.scale < _SMALLEST_SCALE,
            Feature.SPARSE: self.sparse,
        }
        features = [feature for feature, wanted in asked.items() if wanted]
        if self.precision.reduced:
            features.append(Feature(f"precision={self.precision.name!r}"))
        return self.extras.union(features)

    def lacks(self, *supported: Feature) -> str | None:
        """The refusal of a kernel that has only the `supported` features, if it must refuse."""
        if not (missing := self.features.difference(supported)):
            return None
        return f"no support for {', '.join(each for each in Feature if each in missing)}"

    def with_precision(self, name: str) -> "Call":
        return self._replace(precision=preset(name, self.kv_dtype in FP8_DTYPES))


class Input(NamedTuple):
    """Declares an optional input tensor of the public functions."""

    feature: Feature  # what a path must list to be given it
    dtype: torch.dtype
    shapes: list[tuple[str, ...]]  # that a caller may give, in the axes of `validation._sizes`
    varlen: bool | None = None  # True: only for varlen calls. False: only for batched ones
    may_be_scalar: bool = False  # one element, of any shape, may stand for all

    @property
    def is_extra(self) -> bool:
        return self.feature not in (Feature.VARLEN, Feature.PAGED, Feature.FP8_INPUTS)


def _per_head(*axes: str) -> list[tuple[str, ...]]:
    return [shape for heads in axes for shape in ((heads,), ("batch", heads))]


_CU_SEQLENS = Input(Feature.VARLEN, torch.int32, [("batch + 1",)], varlen=True)
_KV_DESCALE = Input(Feature.FP8_INPUTS, torch.float32, _per_head("kv_heads"), may_be_scalar=True)
_Q_DESCALE = _KV_DESCALE._replace(shapes=_per_head("heads", "kv_heads"))


class Operands(NamedTuple):
    """A call's tensors, all on one device, none empty, each with a last stride of 1.

    Whatever the caller's layout, q, k, v and out are [B, S, H, D] views. Varlen has [T, H, D], and
    paged K and V are [pages, page_size, Hkv, D]. Other strides and alignment are arbitrary.

    This is also the one declaration of each tensor argument. Its validation, its feature, and its
    place in the plan cache's key and the operators' schema follow from it. Add new ones last.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None = None  # the caller's own, if any
    cu_seqlens_q: Annotated[Tensor | None, _CU_SEQLENS] = None
    cu_seqlens_k: Annotated[Tensor | None, _CU_SEQLENS] = None
    block_table: Annotated[
        Tensor | None, Input(Feature.PAGED, torch.int32, [("batch", "pages")], varlen=True)
    ] = None
    alibi_slopes: Annotated[
        Tensor | None, Input(Feature.ALIBI, torch.float32, _per_head("heads"))
    ] = None
    # Given exactly for the FP8 tensors. A path gets [B, that tensor's heads], with any strides.
    q_descale: Annotated[Tensor | None, _Q_DESCALE] = None
    k_descale: Annotated[Tensor | None, _KV_DESCALE] = None
    v_descale: Annotated[Tensor | None, _KV_DESCALE] = None
    # One more logit in each row's denominator and LSE, with no value. It is not scaled or capped.
    sinks: Annotated[Tensor | None, Input(Feature.SINKS, torch.float32, [("heads",)])] = None
    # True where a key is seen. Hidden keys and their values may hold anything, NaN included.
    key_mask: Annotated[
        Tensor | None, Input(Feature.KEY_MASK, torch.bool, [("batch", "seqlen_k")], varlen=False)
    ] = None
    # Each sequence's keys. cu_seqlens_k then gives only where they start, and is unread if paged.
    seqused_k: Annotated[
        Tensor | None, Input(Feature.SEQUSED_K, torch.int32, [("batch",)], varlen=True)
    ] = None


INPUTS: dict[str, Input] = {
    name: hint.__metadata__[0]
    for name, hint in list(get_type_hints(Operands, include_extras=True).items())[4:]
}


class Result(NamedTuple):
    out: Tensor  # shaped as Operands.out; copied there if it is another tensor
    lse: Tensor | None  # fp32 [B, H, Sq] or [H, T]; needed only if Call.return_lse


def empty_output(call: Call, operands: Operands) -> Tensor:
    """Where a path should write: the caller's `out`, or memory contiguous in their layout."""
    if operands.out is not None:
        return operands.out
    q, dtype = operands.q, output_dtype(call.dtype)
    if call.layout == "bhsd":
        shape = (call.batch, call.heads, call.seqlen_q, call.head_dim_v)
        return q.new_empty(shape, dtype=dtype).transpose(1, 2)
    if call.head_dim_v == call.head_dim:  # the quickest way to allocate
        return torch.empty_like(q, dtype=dtype, memory_format=torch.contiguous_format)
    return q.new_empty((*q.shape[:-1], call.head_dim_v), dtype=dtype)


def empty_lse(q: Tensor) -> Tensor:
    """A contiguous LSE for q of [B, S, H, D] or [T, H, D]."""
    *batch, tokens, heads, _ = q.shape
    return q.new_empty((*batch, heads, tokens), dtype=torch.float32)
