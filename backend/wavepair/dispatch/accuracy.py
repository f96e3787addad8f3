"""The float64 answer that the self-check and `wavepair bench` compare with."""

import torch
from torch import Tensor

from wavepair.core.call import Call, Operands, Result
from wavepair.core.precision import NATIVE
from wavepair.paths import torch as torch_path


def exact(call: Call, operands: Operands) -> Result:
    q, k, v = (x.double() for x in operands[:3])
    # Asking for the LSE also keeps the call away from SDPA, whose backend the caller may have set.
    wide = call._replace(
        dtype=torch.float64, kv_dtype=torch.float64, precision=NATIVE, density=1.0, return_lse=True
    )
    return torch_path.run(wide, operands._replace(q=q, k=k, v=v, out=None))


def relative_error(result: Tensor, exact: Tensor, dim: int | None = None) -> float:
    """Relative L2 error: of the whole, or of the worst vector along `dim`."""
    distance = (result.double() - exact).norm(dim=dim)
    return (distance / exact.norm(dim=dim)).where(distance != 0, 0).max().item()


def gain_error(result: Tensor, exact: Tensor) -> float:
    """The worst head's |g - 1|, where g is the mean of its rows' fits of result = g * exact."""
    gains = (result * exact).sum(-1) / exact.square().sum(-1)
    return (gains.flatten(0, -2).nanmean(0) - 1).abs().max().item()
