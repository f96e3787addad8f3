import torch

fp8 = torch.float8_e4m3fnuz
