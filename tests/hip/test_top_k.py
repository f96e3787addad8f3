"""Both strategies of kernels/sparse/top_k.h against torch.topk, with every check on."""

import numpy as np
import pytest
import torch

import cdnasim
import top_k

ARCHS = ("gfx942", "gfx950")


def hard_rows(n):
    random = torch.Generator().manual_seed(n)
    normal = torch.randn(12, n, generator=random)
    special = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1])
    normal[0] = normal[0].sort().values  # every key passes the ballot filter
    normal[1] = normal[1].sort(descending=True).values
    normal[2] = 3
    normal[3] = normal[3].round()
    normal[4] = 1 + torch.randint(200, (n,), generator=random) * 2.0**-23  # only the last byte
    normal[5] = special[torch.randint(len(special), (n,), generator=random)]
    normal[6] = torch.nan
    normal[7] = -torch.inf
    normal[8, ::17] = torch.nan
    normal[9] = (8 * normal[9]).exp()
    return normal


def chosen_by(arch, strategy, scores, k):
    chosen = np.full((len(scores), k), -1, np.int32)
    launch = top_k.launch_of(scores.numpy(), chosen)
    report = cdnasim.launch(top_k.kernels(arch)[strategy], *launch, checks=cdnasim.Check.STRICT)
    return torch.from_numpy(chosen).long(), {x.opcode for x in report.executed}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("strategy", ["bitonic", "radix"])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (64, 64), (65, 1), (591, 19), (300, 65), (700, 256)])
def test_it_chooses_what_torch_does_and_ties_go_to_the_lower_index(arch, strategy, n, k):
    scores = hard_rows(n)
    chosen, _ = chosen_by(arch, strategy, scores, k)
    values = scores.gather(1, chosen).sort(descending=True).values
    torch.testing.assert_close(values, scores.topk(k).values, rtol=0, atol=0, equal_nan=True)
    first_among_equals = scores.sort(descending=True, stable=True).indices[:, :k]
    assert torch.equal(chosen, first_among_equals.sort().values)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("k", "by_network"), [(19, True), (600, False)])
def test_a_small_k_takes_the_network_and_a_large_one_the_histograms(arch, k, by_network):
    scores = hard_rows(1182)[8:]
    chosen, opcodes = chosen_by(arch, "adaptive", scores, k)
    assert ("v_med3_u32" in opcodes, "ds_add_u32" in opcodes) == (by_network, not by_network)
    assert torch.equal(chosen, scores.sort(descending=True, stable=True)[1][:, :k].sort().values)
