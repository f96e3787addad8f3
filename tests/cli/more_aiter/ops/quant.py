import torch


def per_tensor_quant_hip(x, scale=None, quant_dtype=torch.int8, num_rows=None, num_rows_factor=1):
    scale = x.float().abs().max().view(1) / torch.finfo(quant_dtype).max
    return (x / scale).to(quant_dtype), scale
