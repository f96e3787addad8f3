"""Stands in for AITER, which needs an AMD GPU. Any name imports; only attention works."""

from importlib import import_module

import torch

from aiter.ops.mha import *  # noqa: F403
from aiter.ops.mha import mha_batch_prefill_func
from tests.support.absent import fill_with_absent_names

fill_with_absent_names(__name__)


def paged_attention_ragged(out, workspace, q, k, v, scale, kv_indptr, kv_page_indices, *rest):
    """Decode, as SGLang calls it: one query for each sequence, and pages of one token."""
    starts = torch.arange(len(q) + 1)
    lengths = starts, kv_indptr[: len(q) + 1], kv_page_indices, 1, len(kv_page_indices)
    mha_batch_prefill_func(q, k[:, 0], v[:, 0], *lengths, softmax_scale=scale, out=out)


# SGLang uses these two while it is imported.
import_module("aiter.ops.triton.utils.types").e4m3_dtype = torch.float8_e4m3fn
import_module("aiter.ops.triton.utils._triton.kernel_repr").make_kernel_repr = lambda *names: None
