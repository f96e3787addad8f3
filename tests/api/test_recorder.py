import json
import multiprocessing
import os
import signal
import time

import pytest
import torch
from safetensors.torch import save_file

import wavepair
from tests.support.ragged import starts
from tests.support.reference import normal_inputs
from wavepair.api import offer, recorder
from wavepair.core import recording, site
from wavepair.core.recording import Place

AITER = offer.Baseline("rtz")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVEPAIR_RECORD", str(tmp_path / "new" / "recording"))
    return tmp_path / "new" / "recording"


def read(folder):
    recorder.save()
    found = recording.read(folder)
    return found, {x.place: recording.read_tensors(path) for path, x in found.samples.items()}


def test_calls_are_counted_by_shape_layer_and_stage_even_if_handed_back(folder):
    tensors = normal_inputs(6, 10, heads=2)
    for step in range(10):
        with site.at("blocks.3", False, (step, 10)):
            assert isinstance(offer.attend(AITER, *(x + step for x in tensors)), str)
    wavepair.flash_attn_func(*normal_inputs(3, 3), causal=True)
    found, samples = read(folder)
    (shape, counts), (direct, _) = found.traffic.items()
    assert (shape[1:], shape.kind.stock, direct.kind.causal) == (((6,), (10,)), "rtz", True)
    assert {place.stage: n for place, n in counts.items()} == {"first": 2, "middle": 6, "last": 2}
    for stage, step in (("first", 0), ("middle", 2), ("last", 8)):
        assert torch.equal(samples[Place("blocks.3", False, stage)]["k"], tensors[1] + step)
    assert found.calls == 11 and all(x.stat().st_mode & 0o77 == 0 for x in folder.iterdir())


def test_a_paged_fp8_call_gives_its_real_lengths_and_longest_sequence(folder):
    q, k, v = normal_inputs(7, 24, heads=2, kv_heads=1)
    pools = [x.view(6, 4, 1, 128).to(torch.float8_e4m3fn) for x in (k, v)]
    options = {"block_table": torch.tensor([[1, 0, 0], [5, 2, 4]]), "causal": True}
    options |= {"k_descale": torch.tensor(0.5), "v_descale": torch.tensor(2.0)}
    wavepair.flash_attn_varlen_func(
        q[0], *pools, starts([2, 5]), starts([3, 10]), 99, 99, **options
    )
    found, samples = read(folder)
    ((shape, _),), (sample,) = found.traffic.items(), samples.values()
    assert shape[1:] == ((2, 5), (3, 10)) and shape.kind.page_size == 4
    assert torch.equal(sample["q"], q[:, 2:])
    assert torch.equal(sample["v"][0], 2 * pools[1].bfloat16()[[5, 2, 4]].flatten(0, 1)[:10])


def test_a_longer_call_replaces_a_warm_up_and_sizes_are_bounded(folder, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "SAMPLE_BYTES", 2 * 3 * 40 * 128 * 2)
    monkeypatch.setattr(recorder, "FOLDER_BYTES", 100_000)
    for layer, tokens in (("0", 4), ("0", 40), ("0", 45), ("1", 40)):
        with site.at(layer):
            wavepair.flash_attn_func(*normal_inputs(tokens, tokens, heads=8))
    found, samples = read(folder)
    assert [x["q"].shape for x in samples.values()] == [(1, 40, 2, 128)]
    assert found.calls == 4 and "the recording is full" in caplog.text


@pytest.mark.parametrize("filler", [0, torch.nan])
def test_a_warm_up_on_no_data_does_not_take_the_samples_place(folder, filler):
    tensors = normal_inputs(4, 4)
    wavepair.flash_attn_func(*(filler * x for x in normal_inputs(40, 40)))
    wavepair.flash_attn_func(*tensors)
    (sample,) = read(folder)[1].values()
    assert torch.equal(sample["q"], tensors[0])


@pytest.mark.parametrize("value", ["off", "0", "False"])
def test_no_folder_is_named_for_a_word_that_means_off(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WAVEPAIR_RECORD", value)
    wavepair.flash_attn_func(*normal_inputs(4, 4))
    assert not (tmp_path / value).exists()


def test_ever_new_shapes_take_bounded_room_and_keep_their_work(folder, monkeypatch):
    monkeypatch.setattr(recorder, "_FINE_SHAPES", 4)
    for keys in range(1, 300):
        wavepair.flash_attn_func(*normal_inputs(1, keys, dim=8))
    traffic = read(folder)[0].traffic
    work = sum(shape.work * sum(counts.values()) for shape, counts in traffic.items())
    assert len(traffic) < 12 and work == pytest.approx(sum(range(300)), rel=1e-4)


def test_a_folder_that_cannot_be_written_fails_no_call(folder, caplog, served_by):
    folder.parent.write_text("a file")
    with served_by(torch=2):
        for _ in range(2):
            wavepair.flash_attn_func(*normal_inputs(4, 4))
    assert caplog.text.count("recording stops, and serving goes on") == 1


def serve_until_killed(folder):
    for _ in range(3):
        wavepair.flash_attn_func(*normal_inputs(4, 4))
    while recording.read(folder).calls < 4:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_killed_has_saved_its_own_calls(folder):
    wavepair.flash_attn_func(*normal_inputs(4, 4))
    worker = multiprocessing.get_context("fork").Process(target=serve_until_killed, args=[folder])
    worker.start()
    worker.join(30)
    worker.kill()
    assert read(folder)[0].calls == 4 and len(list(folder.glob("calls-*"))) == 2


def edited(change):
    def damage(folder):
        (path,) = folder.glob("calls-*")
        body = json.loads(path.read_text())
        change(body, body["shapes"][0]["shape"])
        path.write_text(json.dumps(body))

    return damage


def rewritten(pattern, change):
    def damage(folder):
        (path,) = folder.glob(pattern)
        path.write_bytes(change(path.read_bytes()))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edited(lambda body, _: body.update({"wavepair recording": 2})), "format 2, and this"),
        (edited(lambda body, _: body.pop("places")), "it lacks 'places'"),
        (edited(lambda _, shape: shape["kind"].update(causal="no")), "causal is 'no'"),
        (edited(lambda _, shape: shape["kind"].update(scale=float("nan"))), "scale is nan"),
        (edited(lambda _, shape: shape["kind"].update(dtype="load")), "dtype is 'load'"),
        (edited(lambda _, shape: shape["kind"].update(bias=True)), r"\['bias'\] is not known"),
        (edited(lambda _, shape: shape["kind"].update(kv_heads=3)), "heads do not divide"),
        (edited(lambda _, shape: shape.update(seqlens_k=[-4])), "-4 stands for a whole number"),
        (edited(lambda body, _: body["places"][0].update(layer="a\n  b")), r"layer is 'a\\n"),
        (lambda x: os.truncate(next(x.glob("calls-*")), 1 << 34), "it is too large"),
        (rewritten("calls-*", lambda x: b""), "is damaged"),
        (rewritten("calls-*", lambda x: x[:-9]), "is damaged"),
        (rewritten("calls-*", lambda x: b"[1]"), "not part of a wavepair recording"),
        (rewritten("sample-*", lambda x: x[:-9]), "is damaged"),
        (rewritten("sample-*", lambda x: x[:-1] + bytes([x[-1] ^ 1])), "checksum does not match"),
        (lambda x: torch.save({}, x / "sample-0.safetensors"), "sample-0.safetensors is damaged"),
        (lambda x: save_file({"q": torch.ones(1)}, x / "sample-0.safetensors"), "not part of a"),
        (lambda x: next(x.glob("calls-*")).unlink(), "recorded nothing there"),
    ],
)
def test_a_damaged_or_foreign_recording_is_named(folder, damage, message):
    wavepair.flash_attn_func(*normal_inputs(4, 4))
    read(folder)
    damage(folder)
    with pytest.raises(ValueError, match=message):
        read(folder)
