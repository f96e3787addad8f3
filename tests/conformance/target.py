"""Calls one variant through the public functions, and judges its results."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch

import wavepair
from tests.conformance.variants import EIGHT_BIT, FP8, FP8_Q, LSE, Variant
from tests.support.ragged import starts
from tests.support.reference import normal_inputs, relative_error
from wavepair.core import devices

# A softmax scale under which logits count in octaves. The MX kernels multiply Q by scale * log2(e)
# before they round it, so only a scale like this one keeps a query exact in every format.
OCTAVES = math.log(2)


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor | None


class Tolerance(NamedTuple):
    out: float  # relative L2 error on normal inputs
    lse: float  # absolute
    constant: float  # relative, where logits are constant and their rounding cannot average out


TOLERANCES = {
    torch.float32: Tolerance(2e-6, 1e-5, 1e-5),
    torch.float16: Tolerance(4e-4, 1e-4, 2**-10),
    torch.bfloat16: Tolerance(3e-3, 1e-4, 2**-7),
}
# Each tensor that is rounded to e4m3 adds about 2.7% in quadrature.
FP8_P_TOLERANCE = Tolerance(0.035, 0.1, 0.08)
QUANTIZED = {
    "int8": Tolerance(0.05, 0.15, 0.08),
    "fp8": Tolerance(0.065, 0.15, 0.08),
    "mxfp6": Tolerance(0.07, 0.15, 0.08),
    "mxfp4": Tolerance(0.15, 0.4, 0.08),
}


@dataclass
class Target:
    """Tests make their inputs in fp32 on the CPU, and get their results there."""

    variant: Variant
    device: str
    served_by: Any

    @property
    def arch(self):
        return devices.chip_of(torch.empty(0, device=self.device).device).arch

    @property
    def dtypes(self):
        """Of Q, K and V."""
        fp8 = torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn
        q, kv = self.variant.dtype, self.variant.kv_dtype or self.variant.dtype
        return [fp8 if dtype == FP8 else dtype for dtype in (q, kv, kv)]

    @property
    def out_dtype(self):
        return torch.bfloat16 if self.variant.has(FP8_Q) else self.variant.dtype

    @property
    def tolerance(self):
        if not self.variant.has(EIGHT_BIT):
            return TOLERANCES[self.out_dtype]
        return FP8_P_TOLERANCE if self.variant.has(FP8_Q) else QUANTIZED[self.variant.precision]

    @property
    def logit_rounding(self):
        """Relative, for logits that e4m3 holds. The descale of INT8 is no power of two."""
        return {"int8": 2**-7, "mxfp6": 2**-15, "mxfp4": 2**-15}.get(self.variant.precision, 2**-22)

    @property
    def drops_light_keys(self):
        """Whether keys that together weigh under 0.5% of their row may be lost."""
        unscaled_p = self.arch == "gfx942" and self.variant.has(EIGHT_BIT)
        return unscaled_p or self.variant.precision.startswith("mx")

    def inputs(self, len_q, len_k, batch=1, heads=1, kv_heads=None):
        """Normal [B, S, H, D] values that the variant's formats hold exactly."""
        dim, dim_v = self.variant.head_dims
        q, k, v = normal_inputs(len_q, len_k, batch, heads, kv_heads, dim, dtype=torch.float32)
        return self.rounded(q, k, v[..., :dim_v])

    def packed_inputs(self, q_lengths, k_lengths, heads=1, kv_heads=None):
        return [x[0] for x in self.inputs(sum(q_lengths), sum(k_lengths), 1, heads, kv_heads)]

    def with_logits(self, logits, values, queries=1):
        """Under a scale of 1, every query gives key j the logit logits[j], and V_j = values[j].

        Each is [keys], or [heads, keys].
        """
        logits, values = torch.broadcast_tensors(
            *(torch.atleast_2d(torch.as_tensor(x).float()) for x in (logits, values))
        )
        q, k, v = (x.zero_() for x in self.inputs(queries, logits.shape[1], heads=len(logits)))
        q[..., 0], k[0, :, :, 0], v[0] = 1, logits.T, values.T[..., None]
        return self.rounded(q, k, v)

    def rounded(self, q, k, v):
        return [x.to(dtype).float() for x, dtype in zip((q, k, v), self.dtypes, strict=True)]

    def stored(self, q, k, v):
        """In the variant's formats on its device. A view that is already so stays a view."""
        return [
            x.to(dtype).to(self.device) for x, dtype in zip((q, k, v), self.dtypes, strict=True)
        ]

    def new_out(self, q, filler=math.nan):
        shape = (*q.shape[:-1], self.variant.head_dims[1])
        return torch.full(shape, filler, dtype=self.out_dtype, device=self.device)

    def attend(self, q, k, v, **options):
        return self._call(wavepair.flash_attn_func, q, k, v, options)

    def attend_varlen(self, q, k, v, q_lengths, k_lengths, **options):
        """Causal and with the LSE unless told otherwise, since on Triton each choice is a build."""
        options = {
            "cu_seqlens_q": starts(q_lengths),
            "cu_seqlens_k": starts(k_lengths),
            "max_seqlen_q": max(q_lengths),
            "max_seqlen_k": max(k_lengths),
            "causal": True,
            "return_lse": self.variant.has(LSE),
            **options,
        }
        return self._call(wavepair.flash_attn_varlen_func, q, k, v, options)

    def check(self, result, exact, slack=1):
        """`exact` is the reference's output and LSE. One wrong row among many fails too."""
        (out, lse), (exact_out, exact_lse) = result, exact
        assert out.dtype == self.out_dtype and out.shape == exact_out.shape
        assert relative_error(out, exact_out) < slack * self.tolerance.out
        distance, size = (out - exact_out).norm(dim=-1), exact_out.norm(dim=-1)
        # A row of subnormals errs by up to half their spacing in each channel, whatever its size.
        limits = torch.finfo(self.out_dtype)
        underflow = limits.tiny * limits.eps / 2 * out.shape[-1] ** 0.5 * (size > 0)
        assert (distance <= 4 * slack * self.tolerance.out * size + underflow).all()
        if lse is not None:
            assert lse.dtype == torch.float32
            limit = slack * self.tolerance.lse
            torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=limit)

    def approx(self, expected):
        """For results of `with_logits`."""
        return pytest.approx(expected, rel=self.tolerance.constant)

    def _call(self, function, q, k, v, options):
        arguments = dict(zip("qkv", self.stored(q, k, v), strict=True))
        arguments |= {
            f"{n}_descale": torch.ones(1) for n, x in arguments.items() if x.itemsize == 1
        }
        arguments = {
            name: x.to(self.device) if isinstance(x, torch.Tensor) else x
            for name, x in (arguments | options).items()
        }
        with self.served_by(**{self.variant.path: 1}):
            result = function(**arguments, precision=self.variant.precision)
        out, lse = result if options.get("return_lse") else (result, None)
        assert arguments.get("out", out) is out
        return Result(out.cpu(), None if lse is None else lse.cpu())


def same_bits(first, second):
    return all(a is b or torch.equal(a, b) for a, b in zip(first, second, strict=True))


def rows(out, head=0):
    """The one value of each row; all its channels must agree."""
    assert (out == out[..., :1]).all()
    return out[0, :, head, 0].tolist()
