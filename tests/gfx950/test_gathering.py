"""A paged cache that takes a pass is gathered into a workspace, a few sequences at a time."""

from unittest import mock

import pytest
import torch

import wavepair
from tests.gfx950.inputs import FP8, TOTAL_ERROR
from tests.support.ragged import packed_attention, paged, starts
from tests.support.reference import normal_inputs, relative_error
from wavepair.paths.hip import program, simulated


def test_a_large_batch_is_gathered_in_parts(attend_varlen, monkeypatch):
    lengths = [150, 20, 300]
    q, k, v = (x[0] for x in normal_inputs(470, 470))
    k, v, table = paged(k, v, lengths, 16)
    at_once = attend_varlen(q, k, v, lengths, lengths, block_table=table, return_lse=True)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 2 * 300 * 256)
    in_parts = attend_varlen(q, k, v, lengths, lengths, block_table=table, return_lse=True)
    assert all(map(torch.equal, in_parts, at_once))


@pytest.mark.parametrize("causal", [False, True])
def test_a_gathered_sequence_beyond_max_seqlen_k_is_nan(attend_varlen, causal):
    q_lengths, k_lengths = [20, 290], [130, 300]
    q, k, v = (x[0] for x in normal_inputs(310, 430))
    exact, _ = packed_attention(q, k, v, q_lengths, k_lengths, causal=causal)
    k, v, table = paged(k, v, k_lengths, 16)
    options = {"block_table": table, "max_seqlen_k": 130, "causal": causal}
    out = attend_varlen(q, k, v, q_lengths, k_lengths, **options)
    assert relative_error(out[:20], exact[:20]) < TOTAL_ERROR
    assert out[20:].isnan().all()


def test_gathered_groups_share_one_split_workspace(attend_varlen, compute_units, monkeypatch):
    compute_units(16)
    q_lengths, k_lengths = [2] * 3, [3000] * 3
    q, k, v = (x[0] for x in normal_inputs(6, 9000))
    exact, _ = packed_attention(q, k, v, q_lengths, k_lengths)
    k, v, table = paged(k, v, k_lengths, 16)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 3000 * 256)
    with mock.patch.object(simulated, "launch", wraps=simulated.launch) as launch:
        out = attend_varlen(q, k, v, q_lengths, k_lengths, block_table=table)
    merges = [call.args[0] for call in launch.call_args_list if call.args[0].role == "combine"]
    assert len(merges) == 3
    assert len({merge.reads[-1].data_ptr() for merge in merges}) == 1
    assert relative_error(out, exact) < 0.08


@pytest.mark.parametrize("precision", ["native", "int8"])
def test_each_gather_takes_its_own_descales(served_by, monkeypatch, precision):
    lengths, descales = [20, 20], torch.tensor([[1.0], [4.0]])
    q, k, v = (x[0].to(FP8).float() for x in normal_inputs(40, 40))
    exact, _ = packed_attention(
        q, k, v * descales.repeat_interleave(20, 0)[:, None], lengths, lengths
    )
    k, v, table = paged(k, v, lengths, 16)
    monkeypatch.setattr(program, "MAX_GATHERED_BYTES", 1)
    options = {"block_table": table, "k_descale": torch.ones(1), "v_descale": descales}
    inputs = q.bfloat16(), k.to(FP8), v.to(FP8), starts(lengths), starts(lengths), 20, 20
    with served_by(hip=1):
        out = wavepair.flash_attn_varlen_func(*inputs, precision=precision, **options)
    assert relative_error(out, exact) < TOTAL_ERROR
