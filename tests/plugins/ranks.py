"""Runs a function in several spawned processes that form a Gloo group on loopback."""

import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import torch


def run(count, function):
    """What `function` returned on each rank."""
    with TemporaryDirectory() as folder:
        job = count, function.__module__, function.__name__, Path(folder)
        torch.multiprocessing.spawn(_rank, job, count)
        return [torch.load(Path(folder, str(rank))) for rank in range(count)]


def _rank(rank, count, module, name, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    group = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": count}
    torch.distributed.init_process_group("gloo", **group)
    torch.save(getattr(import_module(module), name)(), folder / str(rank))
    torch.distributed.destroy_process_group()
