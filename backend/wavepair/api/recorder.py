"""WAVEPAIR_RECORD: counts the shapes of this process's calls, and samples their activations."""

import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wavepair.api import excerpt
from wavepair.api.request import Request
from wavepair.core import recording, settings, site, stats
from wavepair.core.call import Call, Feature, Operands, dtype_name, output_dtype
from wavepair.core.recording import Kind, Place, Sample, Shape
from wavepair.dispatch import self_check
from wavepair.dispatch.choice import Route

FOLDER_BYTES = 8 << 30
SAMPLE_BYTES = 64 << 20  # but always one head
_MOST_TOKENS = 1 << 17
_CAUSAL_QUERIES = 2048  # the last. Other calls keep all of theirs, which sparse attention orders
_GROWTH = 2  # in scores, at which a call replaces a sample: the first is often a short warm-up
_FINE_SHAPES = 1024  # kept within an eighth of an octave; later ones within an octave
_SAVE_SECONDS = 1.0

_recorders: dict[str, "_Recorder"] = {}  # by folder
os.register_at_fork(after_in_child=_recorders.clear)


def observe(request: Request, route: Route) -> None:
    """Never raises."""
    if folder := settings.recording_folder():
        recorder = _recorders.get(folder) or _recorders.setdefault(folder, _Recorder(folder))
        if not recorder.stopped:
            with recorder.guarded():
                recorder.add(request, route)


def save() -> None:
    """Now, rather than within a second."""
    for recorder in list(_recorders.values()):
        recorder.save()


class _Recorder:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.name = f"calls-{secrets.token_hex(8)}.json"  # containers repeat process ids
        self.stopped = False
        self.lock = threading.Lock()
        self.timer: threading.Timer | None = None
        self.shapes: dict[tuple[Any, ...], Shape] = {}  # each bucket's first
        self.traffic: recording.Traffic = {}
        self.sampled: dict[Place, int] = {}  # the scores of the largest call considered
        self.calls = 0
        Finalize(None, self.save, exitpriority=1)  # unlike `atexit`, also in a forked worker

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.stopped = True
            stats.warn_once(f"recording stops, and serving goes on: {error!r}")

    @torch.no_grad()
    def add(self, request: Request, route: Route) -> None:
        call, where = route.asked, site.current()
        if self_check.is_capturing(request.tensors.q.device):
            return stats.warn_once("calls in a captured graph are not recorded")
        if call.dropout_p or call.alibi or dtype_name(call.dtype) not in recording.DTYPES:
            return stats.warn_once("calls with dropout, ALiBi or float64 are not recorded")
        if not (request.tensors.q.numel() and request.tensors.k.numel() and call.batch):
            return
        operands = request.operands(call, None)
        shape = Shape(_kind(route), *_lengths(call, operands))
        if not shape.work:
            return
        if not self.calls:
            self.folder = self.folder.absolute()
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            stats.warn_once(f"recording into {self.folder}; the files hold your users' data")
        place = Place(where.layer, bool(where.cross), recording.stage_of(where.step))
        self._count(shape, place)
        longest = max(zip(shape.seqlens_q, shape.seqlens_k, strict=True), key=_product)
        if _product(longest) >= _GROWTH * self.sampled.get(place, 0):
            self._sample(Sample(place, shape.kind, *longest), excerpt.largest(call, operands))

    def save(self) -> None:
        with self.guarded(), self.lock:
            due, self.timer = self.timer, None
            if due:
                due.cancel()
                recording.write_calls(self.folder / self.name, self.traffic, self.calls)

    def _count(self, shape: Shape, place: Place) -> None:
        with self.lock:
            bucket = shape.bucket(8)
            if bucket not in self.shapes and len(self.shapes) >= _FINE_SHAPES:
                bucket = shape.bucket(1)
            first = self.shapes.setdefault(bucket, shape)
            counts = self.traffic.setdefault(first, {})
            counts[place] = counts.get(place, 0) + shape.work / first.work
            self.calls += 1
            if self.timer is None:  # a killed worker gets no chance to save
                self.timer = threading.Timer(_SAVE_SECONDS, self.save)
                self.timer.daemon = True
                self.timer.start()
        if self.calls == 1:  # so that an unwritable folder is logged at once
            self.save()

    def _sample(self, sample: Sample, part: excerpt.Excerpt) -> None:
        path = recording.sample_path(self.folder, sample.place)
        self.sampled[sample.place] = scores = sample.seqlen_q * sample.seqlen_k
        if path.exists():  # another worker's, or an earlier run's
            kept = recording.read_header(path)
            if scores < _GROWTH * kept.seqlen_q * kept.seqlen_k:
                return
        tensors = _cut(part, turn=int(path.stem[-4:], 16))
        if not (tensors["q"].any() and all(x.isfinite().all() for x in tensors.values())):
            del self.sampled[sample.place]  # a warm-up may be larger than any real call
            return stats.warn_once("activations that are all zero, or not finite, are not recorded")
        used = sum(x.stat().st_size for x in self.folder.glob("sample-*") if x != path)
        if used + sum(x.nbytes for x in tensors.values()) > FOLDER_BYTES:
            return stats.warn_once(f"the recording is full, at {FOLDER_BYTES >> 30} GiB of samples")
        recording.write_sample(self.folder, sample, tensors)


def _product(lengths: tuple[int, int]) -> int:
    return lengths[0] * lengths[1]


def _lengths(call: Call, operands: Operands) -> list[tuple[int, ...]]:
    """A packed call's are on the device, so this waits for it."""
    if not call.varlen:
        return [(call.seqlen_q,) * call.batch, (call.seqlen_k,) * call.batch]
    return list(map(tuple, torch.stack(excerpt.lengths(call, operands)).tolist()))


def _kind(route: Route) -> Kind:
    call = route.asked
    return Kind(
        dtype=dtype_name(call.dtype),
        kv_dtype=dtype_name(call.kv_dtype),
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_dim=call.head_dim,
        head_dim_v=call.head_dim_v,
        varlen=call.varlen,
        page_size=call.page_size,
        scale=float(call.scale),
        causal=call.causal,
        window_left=call.window[0],
        window_right=call.window[1],
        softcap=float(call.softcap),
        sinks=Feature.SINKS in call.extras,
        key_mask=Feature.KEY_MASK in call.extras,
        return_lse=call.return_lse,
        stock=(route.baseline and route.baseline.aiter_rounding) or "",
    )


def _cut(part: excerpt.Excerpt, turn: int) -> dict[str, Tensor]:
    """A batch of one, in q's type: evenly spaced KV heads from `turn` on, and their queries."""
    call, operands, device = part.call, part.operands, part.sequence.device
    seqlen_q, seqlen_k = int(part.seqlen_q), int(part.seqlen_k)
    queries = min(seqlen_q, _CAUSAL_QUERIES if call.causal else _MOST_TOKENS)
    rows = torch.arange(seqlen_q - queries, seqlen_q, device=device)
    keys = torch.arange(max(0, seqlen_k - _MOST_TOKENS), seqlen_k, device=device)

    dtype = output_dtype(call.dtype)
    per_query_head = len(rows) * call.head_dim * dtype.itemsize
    per_kv_head = len(keys) * (call.head_dim + call.head_dim_v) * dtype.itemsize
    group = max(1, min(call.group, (SAMPLE_BYTES - per_kv_head) // per_query_head))
    count = max(1, min(call.kv_heads, SAMPLE_BYTES // (per_kv_head + group * per_query_head)))
    kv_heads = sorted((turn + n * call.kv_heads // count) % call.kv_heads for n in range(count))
    heads = [head * call.group + n for head in kv_heads for n in range(group)]

    k, v = zip(*(part.keys_and_values(keys, slice(n, n + 1)) for n in kv_heads), strict=True)
    q = [part.queries(rows, slice(n, n + 1)) for n in heads]
    tensors = {
        name: torch.cat([x.to(dtype) for x in each], dim=1)[None]
        for name, each in zip("qkv", (q, k, v), strict=True)
    }
    if operands.key_mask is not None:
        seen = tensors["key_mask"] = operands.key_mask[part.sequence][:, keys]
        tensors |= {name: tensors[name].where(seen[..., None, None], 0) for name in "kv"}
    if operands.sinks is not None:
        tensors["sinks"] = operands.sinks[heads].nan_to_num()  # -inf stands for no sink
    return {name: x.cpu().contiguous() for name, x in tensors.items()}
