"""Q, K and V as AITER's low-precision binaries take them. The layouts are those of its packers."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from cdnasim.semantics.numbers import packed

_MX_TYPES = {"mxfp6": ml_dtypes.float6_e2m3fn, "mxfp4": ml_dtypes.float4_e2m1fn}
_BLOCK, _TILE = 32, 128  # channels that share a scale; keys that are laid out together


class Operands(NamedTuple):
    tensors: tuple[Tensor, ...]  # q, k and v
    descales: tuple[Tensor, ...]
    values: tuple[Tensor, ...]  # what the codes stand for


def fp8_type(arch: str) -> torch.dtype:
    return torch.float8_e4m3fn if arch == "gfx950" else torch.float8_e4m3fnuz


def quantize(recipe: str, arch: str, q: Tensor, k: Tensor, v: Tensor) -> Operands:
    """From [B, S, H, 128]. `recipe` is "fp8", "i8fp8", "mxfp6" or "mxfp4"; V is always FP8."""
    narrow_v, v_descale, wide_v = _per_tensor(v, fp8_type(arch))
    if recipe not in _MX_TYPES:
        dtype = torch.int8 if recipe == "i8fp8" else fp8_type(arch)
        each = _per_tensor(q, dtype), _per_tensor(k, dtype), (narrow_v, v_descale, wide_v)
        return Operands(*zip(*each, strict=True))
    fold = math.log2(math.e) / math.sqrt(q.shape[-1])  # Q carries the softmax's scale, in log2
    (narrow_q, q_scales, wide_q), (narrow_k, k_scales, wide_k) = (
        _per_block(x.float(), _MX_TYPES[recipe]) for x in (q * fold, k)
    )
    by_channel = v_descale.expand(v.shape[0], *v.shape[2:]).contiguous()
    tensors = narrow_q.flatten(3), _tiled_keys(narrow_k, k_scales), narrow_v
    k_scales = torch.nn.functional.pad(k_scales, (0, 0, 0, 0, 0, 1))  # MXFP4 reads a byte too far
    return Operands(tensors, (q_scales, k_scales, by_channel), (wide_q / fold, wide_k, wide_v))


def _per_tensor(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    descale = x.abs().max().float().reshape(1).clamp(min=1e-6) / largest
    scaled = x.float() / descale
    narrow = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    return narrow, descale, narrow.float() * descale


def _per_block(x: Tensor, dtype: type) -> tuple[Tensor, Tensor, Tensor]:
    """The codes as [B, S, H, block, byte], their E8M0 scales, and their values."""
    blocks, limits = x.unflatten(-1, (-1, _BLOCK)), ml_dtypes.finfo(dtype)
    exponents = (blocks.abs().amax(-1, keepdim=True) / float(limits.max)).log2().ceil().clamp(-60)
    codes = (blocks / exponents.exp2()).numpy().astype(dtype)
    words = np.moveaxis(packed(np.moveaxis(codes.view(np.uint8), -1, 0), limits.bits), 0, -1)
    values = torch.from_numpy(codes.astype(np.float32)) * exponents.exp2()
    scales = (exponents[..., 0] + 127).to(torch.uint8)
    return torch.from_numpy(words.copy()).view(torch.uint8), scales, values.flatten(-2)


def _tiled_keys(codes: Tensor, scales: Tensor) -> Tensor:
    """Each head's tiles in the order of the binary's LDS. The keys must fill whole tiles."""
    batch, keys, heads, _, width = codes.shape
    # [B, H, tile, key, block, byte]
    tiles = codes.transpose(1, 2).unflatten(2, (-1, _TILE))
    if width == 16:
        parts = [tiles.transpose(3, 4)]
    else:
        by_quarter = tiles.unflatten(3, (4, -1)).transpose(4, 5)
        of_tiles = scales.transpose(1, 2).unflatten(2, (-1, _TILE))
        one_later = of_tiles.flatten(2).roll(-1, 2).view(of_tiles.shape)
        tails = (x.unflatten(3, (4, -1)).transpose(3, 4) for x in (of_tiles, one_later))
        parts = [
            by_quarter[..., :16],
            by_quarter[..., 16:],
            tiles.new_zeros(*tiles.shape[:3], 4096),
        ]
        parts += tails
    data = torch.cat([part.flatten(3) for part in parts], dim=3)
    row = data.shape[3] // _TILE
    return data.view(batch, heads, keys, row).transpose(1, 2)
