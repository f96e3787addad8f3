"""Tails, strides, large offsets, and memory that belongs to someone else."""

import math

import pytest
import torch

from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import attention, normal_inputs, relative_error

TOLERANCE = 3e-3
CANARY = 7.0


def surrounded(x, filler, device, margin=8):
    """A view equal to x in the middle of a larger tensor, and that tensor."""
    whole = torch.full([n + 2 * margin for n in x.shape], filler, dtype=x.dtype, device=device)
    view = whole[tuple(slice(margin, -margin) for _ in x.shape)]
    return view.copy_(x), whole


def only_canaries_around(view, whole):
    view.fill_(CANARY)
    return bool((whole == CANARY).all())


@pytest.mark.parametrize(
    ("len_q", "len_k"), [(1, 257), (9, 1), (63, 129), (65, 63), (127, 9), (129, 65), (257, 127)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_tails(target, len_q, len_k, causal):
    inputs = normal_inputs(len_q, len_k)
    views = [surrounded(x, torch.nan, target.device)[0] for x in inputs]
    out, around_out = surrounded(inputs[0], CANARY, target.device)
    target.attend(*views, causal=causal, out=out)
    assert relative_error(out.cpu(), attention(*inputs, causal=causal)[0]) < TOLERANCE
    assert only_canaries_around(out, around_out)


def test_each_tensor_may_have_its_own_strides(target):
    q, k, v = normal_inputs(70, 90, batch=2, heads=3, device=target.device)
    expected = target.attend(q, k, v)
    views = (
        q.transpose(1, 2).contiguous().transpose(1, 2),
        k.transpose(0, 1).contiguous().transpose(0, 1),
        torch.cat([k, v], dim=-1)[..., 128:],
    )
    out = torch.cat([q, q], dim=2)[:, :, ::2]
    target.attend(*views, out=out)
    assert torch.equal(out.cpu(), expected)
    assert all(map(torch.equal, views, (q, k, v)))


@pytest.mark.parametrize("kind", ["misaligned", "odd stride", "channel stride 2"])
def test_awkward_views_give_the_same_result(target, kind):
    def awkward(x):
        if kind == "misaligned":
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
        if kind == "odd stride":
            return torch.nn.functional.pad(x, (0, 1))[..., :128]
        return x.repeat_interleave(2, dim=-1)[..., ::2]

    inputs = normal_inputs(20, 70, heads=2, device=target.device)
    out = awkward(torch.zeros_like(inputs[0]))
    target.attend(*map(awkward, inputs), out=out)
    assert relative_error(out, attention(*inputs)[0]) < TOLERANCE


def test_expanded_inputs(target):
    q, k, v = normal_inputs(20, 1, batch=2, device=target.device)
    k, v = k[:1].expand(2, 70, 1, 128), v.expand(2, 70, 1, 128)
    assert relative_error(target.attend(q, k, v), v[:, :20].cpu()) < TOLERANCE


def test_bhsd_layout(target):
    inputs = normal_inputs(70, 90, batch=2, heads=4, kv_heads=2)
    swapped = [x.transpose(1, 2).contiguous() for x in inputs]
    out, lse = target.attend(*swapped, layout="bhsd", return_lse=True)
    exact, exact_lse = attention(*inputs)
    assert out.is_contiguous()
    assert relative_error(out.transpose(1, 2), exact) < TOLERANCE
    assert relative_error(lse, exact_lse) < 1e-5


@pytest.mark.parametrize("huge", ["q", "k", "v", "out"])
def test_row_offsets_beyond_32_bits(target, huge):
    """The last rows lie past element 2^31. On a CPU, pages that are never touched cost nothing."""
    rows, stride = 4100, 1 << 19
    lengths = (rows, 16) if huge in ("q", "out") else (16, rows)
    q, k, v = normal_inputs(*lengths, device=target.device)
    tensors = {"q": q, "k": k, "v": v, "out": torch.zeros_like(q)}
    expected = target.attend(q, k, v)
    spread = q.new_empty(1, rows, 1, stride)[..., :128]
    tensors[huge] = spread.copy_(tensors[huge])
    target.attend(**tensors)
    assert torch.equal(tensors["out"].cpu(), expected)


def test_page_offsets_beyond_32_bits(target):
    pages = 2_200_000
    q, k, v = (x[0] for x in normal_inputs(4, 64, heads=8, device=target.device))
    k_pool, v_pool = (q.new_empty(pages, 1, 8, 128) for _ in "kv")
    results = []
    for first in (pages - 64, 0):
        k_pool[first : first + 64, 0], v_pool[first : first + 64, 0] = k, v
        table = torch.arange(first, first + 64).int()[None]
        results.append(target.attend_varlen(q, k_pool, v_pool, [4], [64], block_table=table))
    assert torch.equal(*results)
    assert relative_error(results[0], attention(q[None], k[None], v[None])[0][0].cpu()) < TOLERANCE


@pytest.mark.parametrize("page_size", [None, 1, 5, 16, 128])
def test_empty_sequences_and_unused_slots(target, page_size):
    q_lengths, k_lengths = [4, 3, 0, 5], [6, 0, 2, 75]
    q, k, v = (x[0] for x in normal_inputs(sum(q_lengths), sum(k_lengths), heads=2, kv_heads=1))
    exact, exact_lse = packed_attention(q, k, v, q_lengths, k_lengths)
    if page_size:
        k, v, table = paged(k, v, k_lengths, page_size)
        table[1] = -1  # an unused entry may hold anything
    else:
        k, v, table = *(torch.cat([x, x * torch.nan]) for x in (k, v)), None
    options = {"block_table": table, "out": torch.full_like(q, torch.nan), "return_lse": True}
    out, lse = target.attend_varlen(q, k, v, q_lengths, k_lengths, **options)
    assert (out[4:7] == 0).all()
    assert (lse[:, 4:7] == -math.inf).all()
    assert relative_error(out, exact) < TOLERANCE
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=1e-4)


@pytest.mark.parametrize("is_paged", [False, True], ids=["packed", "paged"])
@pytest.mark.parametrize(
    "corrupt", [[0, 500, 2**31 - 1], [0, 900, 20], [-70, -3, 60], [2**30, 0, 2**30]], ids=str
)
@pytest.mark.parametrize("which", ["cu_seqlens_q", "cu_seqlens_k"])
def test_corrupt_lengths_write_nothing_outside_out(target, which, corrupt, is_paged):
    if target.path == "aiter":
        pytest.skip("AITER's kernels trust their lengths")
    lengths = [20, 40]
    q, k, v = (x[0] for x in normal_inputs(60, 60))
    k, v, table = paged(k, v, lengths, 16) if is_paged else (k, v, None)
    if is_paged:
        table[0, 1], table[1, 0] = 2**31 - 1, -5
    out, around_out = surrounded(q, CANARY, target.device)
    options = {"cu_seqlens_q": starts(lengths), which: torch.tensor(corrupt).int()}
    arguments = q, k, v, lengths, lengths
    options |= {"block_table": table, "out": out, "causal": True, "return_lse": True}
    if target.path == "torch":  # it reads the lengths on the host, so it can refuse
        with pytest.raises(ValueError, match=f"{which}|block_table"):
            target.attend_varlen(*arguments, **options)
    else:
        target.attend_varlen(*arguments, **options)
    assert only_canaries_around(out, around_out)
