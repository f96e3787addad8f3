"""The AITER adapter, against a stand-in with the signatures of AITER's source."""

import ast
import math
import os
import shutil
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch

import wavepair
from tests.support import amd, ragged, reference
from tests.support.ragged import starts
from tests.support.reference import normal_inputs, relative_error
from wavepair.dispatch import dispatcher, self_check
from wavepair.paths.aiter import installed, slots

BF16_ROUNDING = 3e-3
FNUZ = torch.float8_e4m3fnuz


@pytest.fixture
def gfx942(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with amd.on_chip("gfx942"):
        yield


@pytest.fixture
def mha(gfx942):
    with amd.aiter_stand_in() as module:
        yield module


def packed(lens_q, lens_k, **shape):
    q, k, v = (x[0] for x in normal_inputs(sum(lens_q), sum(lens_k), **shape))
    lengths = {"cu_seqlens_q": starts(lens_q), "cu_seqlens_k": starts(lens_k)}
    return q, k, v, lengths | {"max_seqlen_q": max(lens_q), "max_seqlen_k": max(lens_k)}


def exact_packed(q, k, v, lengths, **options):
    spans = (pairwise(lengths[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    results = [
        reference.attention(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        for (a, b), (c, d) in zip(*spans, strict=True)
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)


def refusal(q, k, v, **options):
    return wavepair.explain(q, k, v, **options).declined["aiter"]


SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
OPTIONS = [
    ({}, {}),
    ({"softmax_scale": 0.3}, {"scale": 0.3}),
    ({"causal": True}, {"causal": True}),
    ({"window_size": (5, 2)}, {"window": (5, 2)}),
    ({"causal": True, "window_size": (3, 0)}, {"causal": True, "window": (3, 0)}),
    ({"window_size": (99, 99)}, {}),
    ({"softcap": 1.5}, {"softcap": 1.5}),
    ({"alibi_slopes": SLOPES}, {"slopes": SLOPES}),
]


@pytest.mark.parametrize(("ours", "exact"), OPTIONS)
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_dense_options_are_honoured(mha, served_by, ours, exact, layout):
    q, k, v = normal_inputs(20, 33, batch=2, heads=4, kv_heads=2)
    swap = (lambda x: x.transpose(1, 2)) if layout == "bhsd" else (lambda x: x)
    with served_by(aiter=1):
        out, lse = wavepair.flash_attn_func(
            *(swap(x).contiguous() for x in (q, k, v)), layout=layout, return_lse=True, **ours
        )
    exact_out, exact_lse = reference.attention(q, k, v, **exact)
    assert relative_error(swap(out), exact_out) < BF16_ROUNDING
    assert relative_error(lse, exact_lse) < 1e-6


@pytest.mark.parametrize(("ours", "exact"), OPTIONS)
@pytest.mark.parametrize("page_size", [None, 1, 5, 128])
def test_varlen_options_are_honoured(mha, served_by, ours, exact, page_size):
    q, k, v, lengths = packed([4, 3, 0, 5, 9], [6, 0, 2, 5, 4], heads=4, kv_heads=2)
    exact_out, exact_lse = exact_packed(q, k, v, lengths, **exact)
    if page_size:
        k, v, lengths["block_table"] = paged(k, v, lengths["cu_seqlens_k"], page_size)
    out = torch.full_like(q, math.nan)
    with served_by(aiter=1):
        _, lse = wavepair.flash_attn_varlen_func(
            q, k, v, return_lse=True, out=out, **lengths, **ours
        )
    assert relative_error(out, exact_out) < BF16_ROUNDING
    torch.testing.assert_close(lse, exact_lse.float())
    assert mha.calls[0][1]["out"].data_ptr() == out.data_ptr()


def paged(k, v, starts_k, page_size):
    """With a table whose unused part is wild."""
    lengths = starts_k.diff()
    k, v, table = ragged.paged(k, v, lengths.tolist(), page_size)
    unused = torch.arange(table.shape[1]) * page_size >= lengths[:, None]
    return k, v, table.masked_fill(unused, 2**30)


def head_major(k, v):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)]


POOLS = {  # how the pools are stored; then AITER's launches, and whether it reads them in place
    "token-major": (lambda k, v: (k, v), 1, True),
    "pages of K and V in turn": (lambda k, v: torch.stack([k, v], 1).unbind(1), 1, True),
    "head-major": (head_major, 2, True),
    "head-major rows of K and V": (
        lambda k, v: head_major(torch.cat([k, v], -1), v)[0].chunk(2, -1), 2, True,
    ),
    "unlike each other": (lambda k, v: (k, head_major(k, v)[1]), 1, False),
    "misaligned": (lambda k, v: (k, torch.cat([v[..., :1], v], -1)[..., 1:]), 1, False),
}  # fmt: skip


@pytest.mark.parametrize(("store", "launches", "in_place"), POOLS.values(), ids=POOLS)
def test_a_pool_is_read_in_place_wherever_slots_can_name_its_rows(mha, store, launches, in_place):
    q, k, v, lengths = packed([7, 2], [40, 9], heads=4, kv_heads=2)
    exact, exact_lse = exact_packed(q, k, v, lengths, slopes=SLOPES)
    k, v, table = paged(k, v, lengths["cu_seqlens_k"], 16)
    k, v = store(k, v)
    out, lse = wavepair.flash_attn_varlen_func(
        q, k, v, block_table=table, alibi_slopes=SLOPES, return_lse=True, **lengths
    )
    assert relative_error(out, exact) < BF16_ROUNDING and relative_error(lse, exact_lse) < 1e-6
    assert [function for function, _ in mha.calls] == ["mha_batch_prefill_func"] * launches
    assert (mha.calls[0][1]["k"].data_ptr() == k.data_ptr()) == in_place


def test_one_long_sequence_does_not_size_the_slot_list_for_all(mha, monkeypatch):
    monkeypatch.setattr(slots, "_MOST_PLACES", 2000)
    lens_q, lens_k = [2, 3, 0, 4, 2, 5, 3], [5, 900, 3, 0, 0, 7, 20]
    q, k, v, lengths = packed(lens_q, lens_k, heads=4, kv_heads=2)
    slopes = SLOPES * torch.arange(1, 8)[:, None] / 64
    exact = [
        reference.attention(*(x[None] for x in each), slopes=own)
        for *each, own in zip(
            q.split(lens_q), k.split(lens_k), v.split(lens_k), slopes, strict=True
        )
    ]
    k, v, table = paged(k, v, lengths["cu_seqlens_k"], 16)
    lengths["max_seqlen_k"] = 1 << 20  # a loose bound, which the table's width tightens
    out, lse = wavepair.flash_attn_varlen_func(
        q, *head_major(k, v), block_table=table, alibi_slopes=slopes, return_lse=True, **lengths
    )
    assert relative_error(out, torch.cat([each[0][0] for each in exact])) < BF16_ROUNDING
    torch.testing.assert_close(lse, torch.cat([each[1][0] for each in exact], 1).float())
    assert max(len(given["kv_page_indices"]) for _, given in mha.calls) <= 2000 + 256


def test_a_table_too_narrow_for_its_lengths_names_no_slot_outside_the_pool(mha):
    q, k, v, lengths = packed([3, 3], [40, 9])
    k, v, table = paged(k, v, lengths["cu_seqlens_k"], 16)
    wavepair.flash_attn_varlen_func(q, k, v, block_table=table[:, :1], **lengths)
    [(_, given)] = mha.calls
    assert given["kv_indptr"][-1] <= len(given["kv_page_indices"])
    assert 0 <= given["kv_page_indices"].min() <= given["kv_page_indices"].max() < len(given["k"])


@pytest.mark.parametrize(("rounding", "code"), [("rtne", 0), ("rtna", 1), ("rtz", 2)])
def test_rounding_dropout_and_determinism_are_passed_on(mha, rounding, code):
    q, k, v, lengths = packed([129], [8])
    wavepair.flash_attn_func(q[None], k[None], v[None], rounding=rounding, deterministic=True)
    wavepair.flash_attn_varlen_func(q, k, v, rounding=rounding, **lengths)
    wavepair.flash_attn_varlen_func(q, k, v, dropout_p=0.25, **lengths)
    names = "how_v3_bf16_cvt", "deterministic", "dropout_p"
    passed = [tuple(arguments[name] for name in names) for _, arguments in mha.calls]
    assert passed == [(code, True, 0), (code, False, 0), (0, False, 0.25)]


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize(("heads", "q_descales"), [(2, 2), (4, 1), (4, 4), (6, 1)])
def test_fp8_descales_reach_the_right_heads(mha, served_by, varlen, heads, q_descales):
    q, k, v, lengths = packed([130], [140], heads=heads, kv_heads=2, dtype=FNUZ)
    descales = [torch.linspace(0.25, 1, n) for n in (q_descales, 2, 2)]
    wide = [x.double() * d[:, None] for x, d in zip((q, k, v), descales, strict=True)]
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True), causal=True)
    with served_by(aiter=1):
        if varlen:
            out = wavepair.flash_attn_varlen_func(q, k, v, **lengths, **options)
        else:
            out = wavepair.flash_attn_func(q[None], k[None], v[None], **options)[0]
    assert relative_error(out, exact_packed(*wide, lengths, causal=True)[0]) < BF16_ROUNDING


def test_strided_inputs_are_not_copied_but_misaligned_ones_are(mha):
    q, k, _ = torch.cat(normal_inputs(9, 9, heads=2), dim=2).chunk(3, dim=2)
    v = normal_inputs(9, 9, heads=2, dim=129)[0][..., 1:]
    out = wavepair.flash_attn_func(q, k, v)
    assert relative_error(out, reference.attention(q, k, v)[0]) < BF16_ROUNDING
    assert mha.calls[0][1]["k"].data_ptr() == k.data_ptr()


def test_rows_that_overlap_are_copied(mha):
    q, k, v = normal_inputs(130, 20)
    q, k, v = q[:, :1].expand_as(q), k.as_strided(k.shape, (0, 64, 128, 1)), v[:, :1].expand_as(v)
    out = wavepair.flash_attn_func(q, k, v, alibi_slopes=SLOPES[::4])
    assert relative_error(out, v[:, :1].expand_as(q)) < BF16_ROUNDING


ONE = torch.ones(1)
FP8 = {"q_descale": ONE, "k_descale": ONE, "v_descale": ONE}


@pytest.mark.parametrize(
    ("shape", "options", "named"),
    [
        ({"dtype": torch.float32}, {}, "float32"),
        ({"dim": 384}, {}, "head dims"),
        ({"dim": 100}, {}, "head dims"),
        ({}, {"precision": "fp8"}, "precision='fp8'"),
        ({}, {"softmax_scale": -1.0}, "softmax_scale"),
        ({"dim": 64}, {"rounding": "rtna"}, "rounding='rtna'"),
        ({"len_q": 128}, {"rounding": "rtz"}, "rounding='rtz'"),
        ({}, {"softmax_scale": 3e38}, "softmax_scale"),
        ({}, {"softcap": 1e8}, "softcap"),
        ({}, {"causal": True, "alibi_slopes": ONE, "sinks": ONE}, "and so the LSE"),
        ({"dtype": FNUZ}, FP8 | {"sinks": ONE}, "sinks"),
        ({}, {"window_size": (0, -1)}, "window_size"),
        ({}, {"window_size": (0, 5)}, "window_size"),
        ({"len_k": 8}, {"window_size": (-1, 8)}, "window_size"),
        ({"len_k": 8}, {"causal": True}, "no keys"),
        ({"len_q": 1}, {"softcap": 5.0}, "2229"),
        ({}, {"softcap": 5.0, "alibi_slopes": ONE}, "softcap together with alibi_slopes"),
        ({}, {"causal": True, "alibi_slopes": ONE, "return_lse": True}, "and so the LSE"),
        ({"dtype": torch.float8_e4m3fn}, FP8, "fnuz"),
        ({"dtype": FNUZ}, FP8 | {"return_lse": True}, "return_lse"),
        ({"dtype": FNUZ}, FP8 | {"softcap": 5.0}, "softcap"),
        ({"dtype": FNUZ}, FP8 | {"rounding": "rtz"}, "rounding='rtz'"),
        ({"dtype": FNUZ, "len_q": 64}, FP8, "one descale"),
    ],
)
def test_refusals_name_their_cause(mha, shape, options, named):
    assert named in refusal(*normal_inputs(**{"len_q": 200, "len_k": 200} | shape), **options)


def test_an_fp8_cache_under_16_bit_queries_is_refused(mha):
    q, k, v = normal_inputs(200, 200)
    assert "FP8 keys" in refusal(q, k.to(FNUZ), v.to(FNUZ), k_descale=ONE, v_descale=ONE)


def test_sequences_beyond_32_bit_offsets_are_refused(mha):
    q = normal_inputs(1, 1)[0].expand(1, 1 << 20, 16, 128)
    assert "32-bit" in refusal(q, q, q)
    q = normal_inputs(1, 1, dtype=FNUZ)[0].expand_as(q)  # it is the output that has 4 GB
    assert "32-bit" in refusal(q, q[:, :200], q[:, :200], **FP8)


@pytest.mark.parametrize(
    ("dtype", "dim", "right"),
    [(torch.bfloat16, 128, True), (torch.float16, 128, False), (torch.bfloat16, 64, False)],
)
def test_single_queries_go_to_aiter_only_where_it_is_right(mha, dtype, dim, right):
    q, k, v, lengths = packed([1, 1], [5, 9], dim=dim, dtype=dtype)
    assert (wavepair.explain(q, k, v, **lengths).path == "aiter") == right


@pytest.mark.parametrize(
    ("len_q", "causal", "right"), [(256, True, True), (257, True, False), (257, False, True)]
)
def test_causal_fp8_goes_to_aiter_on_gfx942_only_within_one_tile(mha, len_q, causal, right):
    descales = {f"{name}_descale": torch.ones(1) for name in "qkv"}
    choice = wavepair.explain(*normal_inputs(len_q, 300, dtype=FNUZ), causal=causal, **descales)
    assert choice.path == "aiter" if right else "descales twice" in choice.declined["aiter"]


def test_a_declined_call_goes_to_the_next_path(mha, monkeypatch, served_by):
    monkeypatch.delenv("WAVEPAIR_PATH")
    with served_by(torch=1):
        wavepair.flash_attn_func(*normal_inputs(4, 4, dtype=torch.float64))
    assert not mha.calls


def test_declines_without_an_amd_gpu(monkeypatch):
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    with amd.aiter_stand_in():
        assert "not cpu" in refusal(*normal_inputs(4, 4))
        monkeypatch.setenv("WAVEPAIR_SIMULATE", "gfx942")
        assert "simulator" in refusal(*normal_inputs(4, 4))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, "not installed"),
        ({"__init__.py": "raise SystemExit"}, "unrelated package"),
        ({"__init__.py": "raise OSError('no hipcc')", "ops/mha.py": ""}, "no hipcc"),
        ({"__init__.py": "", "ops/mha.py": "def flash_attn_func(q, k, v): ..."}, "too old"),
        ({"__init__.py": "", "ops/mha.py": "ENABLE_CK = False"}, "without CK"),
    ],
)
def test_declines_when_aiter_is_not_usable(gfx942, tmp_path, files, named):
    if not files and find_spec("aiter"):
        pytest.skip("AITER is installed")
    for name, text in files.items():
        (tmp_path / "aiter" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "aiter" / name).write_text(text)
    with amd.aiter_from(tmp_path):
        assert named in refusal(*normal_inputs(4, 4))


@pytest.fixture
def release(gfx942, tmp_path):
    """Call it with a version, or None, for the stand-in under that version."""

    def install(version):
        shutil.copytree(amd.STAND_INS / "aiter", tmp_path / "aiter")
        if version:
            (folder := tmp_path / f"amd_aiter-{version}.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: amd-aiter\nVersion: {version}\n")
        return amd.aiter_from(tmp_path)

    return install


@pytest.mark.parametrize(
    ("version", "old"),
    [
        *((x, True) for x in ("0.1.9.post1", "0.1.12.post2", "0.1.14rc0", "0.1.dev1+g3f2a", None)),
        *((x, False) for x in ("0.1.14", "0.1.21.dev7+g3f2a", "0.1.26+rocm7.2", "0.2.0")),
    ],
)
def test_an_old_release_keeps_only_the_calls_that_it_gets_right(release, version, old):
    if version is None and installed.version():
        pytest.skip("AITER is installed")
    q, k, v, lengths = packed([200], [200])
    *pools, table = paged(k, v, lengths["cu_seqlens_k"], 16)
    large = q[None, :1].expand(8, 1 << 16, 16, 128)  # 2 GiB
    with release(version):
        assert wavepair.explain(q, k, v, **lengths).path == "aiter"
        risky = (
            wavepair.explain(*(x.to(FNUZ) for x in (q, k, v)), **lengths, **FP8),
            wavepair.explain(q, *pools, block_table=table, **lengths),
            wavepair.explain(large, large, large),
        )
    assert ["0.1.14 or later" in str(each) for each in risky] == [old] * 3
    assert [each.path for each in risky] == [None if old else "aiter"] * 3


@pytest.mark.parametrize(("version", "copied"), [("0.1.12", True), ("0.1.14", False)])
def test_an_old_release_gets_a_copy_of_a_view_that_spans_2_gib(release, version, copied):
    q, k, v = normal_inputs(130, 130)
    spread = k.new_empty(1, 130, 1, 1 << 23)[..., :128].copy_(k)
    with release(version):
        wavepair.flash_attn_func(q, spread, v)
        assert installed.functions().calls[0][1]["k"].is_contiguous() == copied


BUILD_FAILED = "[aiter] build [module_fmha_v3_fwd] under /build failed !!!!!!"


@pytest.fixture
def routed(mha, monkeypatch):
    """fp16 at head dim 64, which is AITER's on gfx942 unless it fails."""
    monkeypatch.delenv("WAVEPAIR_PATH")
    monkeypatch.setattr("wavepair.paths.triton.check_chip", lambda chip: "it needs a real GPU")
    monkeypatch.setattr(dispatcher, "_unbuilt", {})
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(self_check, "_disabled", {})
    return normal_inputs(20, 30, dim=64, dtype=torch.float16)


@pytest.mark.parametrize("checking", ["on", "off"])
@pytest.mark.parametrize("kind", [RuntimeError, SystemExit, ModuleNotFoundError])
def test_a_failed_build_falls_to_the_next_path(mha, routed, monkeypatch, served_by, kind, checking):
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", checking)
    with mock.patch.object(mha, "_dense", side_effect=kind(BUILD_FAILED)) as build:
        with served_by(torch=2):
            outs = [wavepair.flash_attn_func(*routed) for _ in range(2)]
        assert build.call_count == 1 and BUILD_FAILED in refusal(*routed)
    assert relative_error(outs[0], reference.attention(*routed)[0]) < 1e-3
    with served_by(aiter=1):  # another module
        wavepair.flash_attn_func(*routed, causal=True)


def test_another_error_is_not_taken_for_a_failed_build(mha, routed):
    with (
        mock.patch.object(mha, "_dense", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        wavepair.flash_attn_func(*routed)


def test_a_wrong_aiter_kernel_fails_its_self_check(mha, routed, monkeypatch, served_by, caplog):
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "on")
    right = mha._dense
    monkeypatch.setattr(mha, "_dense", lambda call: 1.1 * right(call))
    with served_by(torch=1):
        wavepair.flash_attn_func(*routed)
    assert "The aiter kernel ck [float16 64/64] is DISABLED" in caplog.text


@pytest.mark.parametrize("kv_heads", [8, 1])
def test_the_self_check_reaches_the_kernel_that_the_call_will(routed, mha, monkeypatch, kv_heads):
    """Up to 128 queries go to CK, and more to the assembly. Dropout has no one right result."""
    monkeypatch.setenv("WAVEPAIR_SELF_CHECK", "on")
    monkeypatch.setenv("WAVEPAIR_PATH", "aiter")
    for queries, dropout_p in ((128, 0), (129, 0), (130, 0), (130, 0.1)):
        wavepair.flash_attn_func(*normal_inputs(queries, 9, 1, 8, kv_heads), dropout_p)
    assert [given["q"].shape[1] > 128 for _, given in mha.calls] == [False] * 2 + [True] * 4


def test_sinks_are_never_left_to_aiter_whose_assembly_drops_them(mha, served_by):
    q, k, v = normal_inputs(130, 140, heads=4)
    with served_by(aiter=1):
        out = wavepair.flash_attn_func(q, k, v, sinks=12 * SLOPES, rounding="rtz")
    assert relative_error(out, reference.attention(q, k, v, sinks=12 * SLOPES)[0]) < BF16_ROUNDING
    assert mha.calls[0][1]["sink_ptr"] is None


def test_the_stand_in_has_the_signatures_of_aiters_source():
    source = Path(os.environ.get("AITER_DIR", "/nonexistent"), "aiter/ops/mha.py")
    if not source.is_file():
        pytest.skip("AITER_DIR does not name a checkout of AITER")

    def signatures(path):
        return {
            node.name: ([a.arg for a in node.args.args], list(map(ast.dump, node.args.defaults)))
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.FunctionDef) and node.name in installed.FUNCTIONS
        }

    ours = signatures(amd.STAND_INS / "aiter/ops/mha.py")
    assert len(ours) == len(installed.FUNCTIONS)
    assert ours == signatures(source)
