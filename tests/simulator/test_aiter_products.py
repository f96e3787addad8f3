"""Matrix instructions that no forward attention binary has, proven on AITER's other binaries."""

import math
import struct

import pytest
import torch

import aiter_binaries
import cdnasim
from cdnasim import Check
from tests.support.reference import relative_error

OPCODE_FIELD, STORE_DWORD = 0x7F << 18, 0x1C << 18  # of a buffer instruction's first word


def binary(path):
    if not aiter_binaries.find(path):
        pytest.skip(f"{path} needs AITER_DIR")
    return aiter_binaries.kernel(path)


def opcodes_run(kernel, *slots, checks=Check.ALL):
    """By one workgroup of 256 threads."""
    tensors = [x for x in slots if isinstance(x, torch.Tensor)]
    numbers = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in slots]
    buffers = [cdnasim.Buffer(x.data_ptr(), x.nbytes) for x in tensors]
    arguments = aiter_binaries.packed_arguments(numbers)
    report = cdnasim.launch(kernel, arguments, [1], [256], buffers, checks=checks)
    return {x.opcode for x in report.executed}


def small_integers(*shape):
    """They make every sum exact."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).float()


def test_a_bf16_gemm_on_gfx950():
    kernel, size = binary("gfx950/bf16gemm/bf16gemm_bf16_tn_256x256.co"), 256
    a, b, out = small_integers(3, size, size).bfloat16()
    strides, shape = [2 * size, 0] * 4, [size] * 3
    ran = opcodes_run(kernel, out, 0, a, b, 1.0, 0.0, *strides, *shape, 1, 1, 0, 0, 0)
    assert "v_mfma_f32_16x16x32_bf16" in ran
    assert torch.equal(out, (a.float() @ b.float().T).bfloat16())


@pytest.mark.parametrize(
    ("name", "dtype", "opcode"),
    [
        ("i8gemm/I8gemm_bf16_perTokenI8", torch.int8, "v_mfma_i32_16x16x32_i8"),
        (
            "fp8gemm_blockscale/fp8gemm_bf16_blockscale",
            torch.float8_e4m3fnuz,
            "v_mfma_f32_16x16x32_fp8_fp8",
        ),
    ],
)
def test_an_8_bit_gemm_on_gfx942(name, dtype, opcode):
    kernel, (m, n, k) = binary(f"gfx942/{name}_BpreShuffle_32x128.co"), (32, 128, 512)
    a, b = small_integers(m + n, k).split([m, n])
    in_tiles = b.view(n // 16, 16, k // 16, 16).transpose(1, 2).contiguous()
    out, scales, bias = torch.zeros(m, n).bfloat16(), torch.ones(4 * n), torch.zeros(n)
    operands = out, a.to(dtype), in_tiles.to(dtype), scales, scales.clone(), bias
    sizes = m, n, k, k, k, 2 * n, 1, m, n // 128, k // 128
    # The FP8 one reads a result with a packed instruction after 2 of the manual's 7 wait states.
    checks = Check.ALL if dtype is torch.int8 else Check.ALL & ~Check.WAIT_STATES
    ran = opcodes_run(kernel, *operands, *sizes, checks=checks)
    assert opcode in ran
    assert torch.equal(out, (a @ b.T).bfloat16())


def test_fp16_gradients_of_keys_and_values_on_gfx950():
    """Atomics are not simulated, so those that sum dQ become stores, and dQ goes unchecked.

    The queries end inside a block, so the range check of indexed loads matters.
    """
    path, rows, keys, dim = "gfx950/fmha_v3_bwd/bwd_hd128_fp16_a32_psskddv.co", 50, 256, 128
    original, stores = binary(path), {}
    for x in original.instructions():
        if x.opcode == "buffer_atomic_add_f32":
            (word,) = struct.unpack_from("<I", original.code.image, x.address)
            stores[x.address] = struct.pack("<I", word & ~OPCODE_FIELD | STORE_DWORD)
    normal = torch.randn(2 * (rows + keys), dim, generator=torch.Generator().manual_seed(0))
    q, d_out, k, v = normal.half().split([rows, rows, keys, keys])
    wide_k, wide_v = (x.double().requires_grad_() for x in (k, v))
    scores = q.double() @ wide_k.T * dim**-0.5
    out = scores.softmax(1) @ wide_v
    out.backward(d_out.double())
    lse, delta = (x.detach().float() for x in (scores.logsumexp(1), (out * d_out).sum(1)))

    d_q, (d_k, d_v), row = torch.zeros(rows, dim), torch.zeros(2, keys, dim).half(), 2 * dim
    of_q, of_k = ((n * row, n * row, row) for n in (rows, keys))  # head, batch and token strides
    ran = opcodes_run(
        aiter_binaries.patched(path, stores),
        *(d_q, d_k, d_v, q, k, v, d_out, lse, delta, dim**-0.5, math.log2(math.e)),
        *(rows, keys * row, *of_q, 1, *of_k, row, keys, dim, dim, 1),
        *(*of_k, *of_q, *of_k[:2], *of_k, 4 * rows, 0, 0, 0, 0, rows, 0, 0),
        checks=Check.ALL | Check.ALLOW_EQUAL_WRITES,  # each wave loads the LSE to LDS
    )
    assert {"v_mfma_f32_16x16x32_f16", "v_mfma_f32_32x32x16_f16"} <= ran
    assert relative_error(d_k, wide_k.grad) < 1e-3
    assert relative_error(d_v, wide_v.grad) < 1e-3
