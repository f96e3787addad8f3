"""Number formats crossed with the ways to address K and V. Each pair is a build of its own."""

import pytest
import torch

from tests.cases.test_memory import CANARY, only_canaries_around, surrounded
from tests.support.ragged import packed_attention, paged
from tests.support.reference import attention, normal_inputs, relative_error
from tests.triton_path.test_fp8 import FP8, QUANTIZED, own_format

Q_LENGTHS, K_LENGTHS = [40, 3, 0, 5], [140, 0, 2, 75]
ROUNDED_P = 0.03  # the inputs are FP8 already


def packed_inputs(**shape):
    inputs = normal_inputs(sum(Q_LENGTHS), sum(K_LENGTHS), **shape)
    return [x[0] for x in inputs]


def test_causal_bf16(target):
    inputs = normal_inputs(150, 333, heads=2, kv_heads=1)
    out, lse = target.attend(*inputs, causal=True, return_lse=True)
    exact, exact_lse = attention(*inputs, causal=True)
    assert relative_error(out, exact) < 3e-3
    assert relative_error(lse, exact_lse) < 1e-6


@pytest.mark.parametrize(("dim", "page_size"), [(128, None), (64, 5)], ids=["packed", "paged"])
def test_causal_fp16(target, dim, page_size):
    q, k, v = packed_inputs(heads=2, kv_heads=1, dim=dim, dtype=torch.float16)
    exact, exact_lse = packed_attention(q, k, v, Q_LENGTHS, K_LENGTHS, causal=True)
    k, v, table = paged(k, v, K_LENGTHS, page_size) if page_size else (k, v, None)
    options = {"block_table": table, "causal": True, "return_lse": True}
    out, lse = target.attend_varlen(q, k, v, Q_LENGTHS, K_LENGTHS, **options)
    assert relative_error(out, exact) < 4e-4
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=1e-4)


def test_quantized_fp16_with_a_window_and_a_soft_cap(target):
    q, k, v = normal_inputs(140, 400, batch=2, dim=192, dtype=torch.float16)
    out = target.attend(q, k, v[..., :128], window_size=(200, 9), softcap=2.0, **FP8)
    exact, _ = attention(q, k, v[..., :128], window=(200, 9), softcap=2.0)
    assert relative_error(out, exact) < QUANTIZED


@pytest.mark.parametrize("queries", ["FP8", "bf16", "fp16"])
def test_a_paged_fp8_cache_with_a_descale_for_each_sequence_and_head(target, queries):
    fp8, generator = own_format(target), torch.Generator().manual_seed(0)
    tensors = dict(zip("qkv", packed_inputs(heads=4, kv_heads=2), strict=True))
    if queries == "fp16":
        tensors["q"] = tensors["q"].half()
    meant, options = dict(tensors), {"causal": True}
    for name in "qkv" if queries == "FP8" else "kv":
        tensors[name] = tensors[name].to(fp8).float()
        descale = 0.5 + torch.rand(len(Q_LENGTHS), tensors[name].shape[1], generator=generator)
        lengths = torch.tensor(Q_LENGTHS if name == "q" else K_LENGTHS)
        meant[name] = tensors[name] * descale.repeat_interleave(lengths, dim=0)[..., None]
        options[f"{name}_descale"] = descale
    q = tensors["q"].to(fp8) if queries == "FP8" else tensors["q"]
    *pools, options["block_table"] = paged(tensors["k"], tensors["v"], K_LENGTHS, 16)
    out = target.attend_varlen(q, *(x.to(fp8) for x in pools), Q_LENGTHS, K_LENGTHS, **options)
    exact, _ = packed_attention(*meant.values(), Q_LENGTHS, K_LENGTHS, causal=True)
    assert relative_error(out, exact) < {"FP8": ROUNDED_P, "bf16": 3e-3, "fp16": 4e-4}[queries]


@pytest.mark.parametrize(
    "corrupt", [[0, 500, 2**31 - 1], [0, 900, 20], [-70, -3, 300], [2**30, 0, 2**30]], ids=str
)
@pytest.mark.parametrize("which", ["cu_seqlens_q", "cu_seqlens_k"])
def test_quantizing_corrupt_lengths_writes_nothing_outside_out(target, which, corrupt):
    """In the simulator, any access outside the tensors and their descales is a fault too."""
    lengths = [100, 100]
    q, k, v = (x[0] for x in normal_inputs(300, 300))
    out, around_out = surrounded(q, CANARY, target.device)
    options = {which: torch.tensor(corrupt).int(), "out": out, "causal": True, **FP8}
    target.attend_varlen(q, k, v, lengths, lengths, **options)
    assert only_canaries_around(out, around_out)


@pytest.mark.parametrize("huge", ["q", "k", "v"])
def test_quantizing_rows_beyond_32_bits(target, huge):
    tensors = dict(zip("qkv", normal_inputs(17, 17, device=target.device), strict=True))
    expected = target.attend(**tensors, **FP8)
    spread = tensors[huge].new_empty(1, 17, 1, 1 << 27)[..., :128]
    tensors[huge] = spread.copy_(tensors[huge])
    assert torch.equal(target.attend(**tensors, **FP8), expected)
