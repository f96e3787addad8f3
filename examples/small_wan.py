"""Wan2.1's architecture with random weights, narrow and shallow enough for the simulator."""

from typing import Any

import torch
from diffusers import WanTransformer3DModel

TEXT_DIM = 32


def transformer(layers: int = 2, heads: int = 2) -> Any:
    """In fp32. Heads are 128 wide, as in every Wan."""
    torch.manual_seed(0)
    model: Any = WanTransformer3DModel(
        num_attention_heads=heads,
        attention_head_dim=128,
        text_dim=TEXT_DIM,
        ffn_dim=512,
        num_layers=layers,
    )
    # At the default weights attention is nearly uniform and adds little, which would hide a fault.
    with torch.no_grad():
        for block in model.blocks:
            for attention in (block.attn1, block.attn2):
                attention.norm_q.weight.mul_(2)
                attention.to_out[0].weight.mul_(4)
            block.scale_shift_table[:, 2] += 1  # the gate on self-attention
    return model.eval()


def inputs(frames: int = 3, size: int = 20, text_tokens: int = 77) -> dict[str, torch.Tensor]:
    """One denoising step's arguments, of frames * (size / 2)^2 video tokens."""
    generator = torch.Generator().manual_seed(0)
    return {
        "hidden_states": torch.randn(1, 16, frames, size, size, generator=generator),
        "encoder_hidden_states": torch.randn(1, text_tokens, TEXT_DIM, generator=generator),
        "timestep": torch.tensor([512.0]),
    }
