"""Makes differentiating through attention an error, where autograd would quietly skip it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from wavepair.api import ops
from wavepair.api.request import Request


def tracked(request: Request) -> list[Tensor]:
    """The call's tensors that a backward pass would want gradients for."""
    tensors = [x for x in request.tensors if x is not None]
    if in_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise RuntimeError("wavepair has no forward-mode derivative, but an input has a tangent")
    return [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def tie(result: Tensor, inputs: list[Tensor]) -> Tensor:
    """The same memory, as a tensor through which a backward pass raises."""
    # `torch.compile` refuses one tensor twice.
    return _ForwardOnly.apply(result, *(x.view_as(x) for x in inputs))


def tie_in_place(out: Tensor, inputs: list[Tensor]) -> None:
    try:
        out.copy_(tie(out.detach(), inputs))  # a copy onto itself moves no data
    except RuntimeError as error:  # a leaf that requires grad, or a view that autograd protects
        raise ValueError(f"out can be written only under torch.no_grad(): {error}") from None


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.shapes = [x.shape for x in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = ops.refuse_backward(gradient)
        return None, *(refusal.expand(shape) for shape in ctx.shapes)
