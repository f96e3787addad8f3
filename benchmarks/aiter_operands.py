"""Q, K and V as AITER's low-precision binaries take them. The layouts are those of its packers."""

import math
from functools import reduce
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


def from_bf16(recipe: str, arch: str, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Operands:
    """As its `mha_v4` prepares them: only the MX formats are rotated first."""
    if recipe in _MX_TYPES:
        hadamard = reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2)] * 7)
        q, k = (x.float() @ hadamard for x in (q, k))
    return quantize(recipe, arch, q, k, v, scale)


def quantize(
    recipe: str, arch: str, q: Tensor, k: Tensor, v: Tensor, scale: float = 128**-0.5
) -> Operands:
    """From [B, S, H, 128]. `recipe` is "fp8", "i8fp8", "mxfp6" or "mxfp4"; V is always FP8."""
    if recipe not in _MX_TYPES:
        dtype = torch.int8 if recipe == "i8fp8" else fp8_type(arch)
        each = _scaled(q, dtype), _scaled(k, dtype), _scaled(v, fp8_type(arch))
        return Operands(*zip(*each, strict=True))
    fold = math.log2(math.e) * scale  # Q carries the softmax's scale, in log2
    (narrow_q, q_scales, wide_q), (narrow_k, k_scales, wide_k) = (
        _per_block(x.float(), _MX_TYPES[recipe]) for x in (q * fold, k)
    )
    narrow_v, v_scales, wide_v = _scaled(v, fp8_type(arch), per_channel=True)
    tensors = narrow_q.flatten(3), _tiled_keys(narrow_k, k_scales), narrow_v
    k_scales = torch.nn.functional.pad(k_scales, (0, 0, 0, 0, 0, 1))  # MXFP4 reads a byte too far
    return Operands(tensors, (q_scales, k_scales, v_scales[:, 0]), (wide_q / fold, wide_k, wide_v))


def _scaled(
    x: Tensor, dtype: torch.dtype, per_channel: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    largest = torch.finfo(dtype).max if dtype.is_floating_point else 127
    peak = x.abs().amax(1, keepdim=True) if per_channel else x.abs().max().reshape(1)
    descale = peak.float().clamp(min=1e-6) / largest
    scaled = x.float() / descale
    narrow = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    return narrow, descale, narrow.float() * descale


def _per_block(x: Tensor, dtype: type) -> tuple[Tensor, Tensor, Tensor]:
    """The codes as [B, S, H, block, byte], their E8M0 scales, and their values."""
    blocks, limits = x.unflatten(-1, (-1, _BLOCK)), ml_dtypes.finfo(dtype)
    peaks, largest = blocks.abs().amax(-1, keepdim=True).clamp(2.0**-60), float(limits.max)
    # FP6 puts the peak in the top octave, where it may saturate. FP4 never saturates.
    exponents = peaks.log2().floor() - 2 if limits.bits == 6 else (peaks / largest).log2().ceil()
    codes = (blocks / exponents.exp2()).clamp(-largest, largest).numpy().astype(dtype)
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
