"""Sets up the process group. If one rank fails, all of them exit, and the error is printed once."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

from halotune.core.errors import HalotuneError, UsageError
from halotune.runtime.hard_exit import hard_exit
from halotune.runtime.world import World

# Waits for slow CPU work go through a second, gloo group, whose timeout is in effect unlimited.
DEVICE_TIMEOUT = timedelta(minutes=30)
HOST_TIMEOUT = timedelta(days=30)


@contextmanager
def process_group() -> Iterator[World]:
    if "RANK" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        try:
            yield World(_device(0, 1))
        finally:
            if distributed.is_initialized():
                distributed.destroy_process_group()
        return

    store, rank, size = next(distributed.rendezvous("env://", timeout=DEVICE_TIMEOUT))
    failures = distributed.PrefixStore(f"halotune{os.getenv('TORCHELASTIC_RESTART_COUNT', '')}", store)
    is_done = threading.Event()
    try:
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        device = _device(int(os.environ.setdefault("LOCAL_RANK", str(rank % local_size))), local_size)
        _start_group(device, distributed.PrefixStore("group", failures), rank, size)
        cpu_group = distributed.new_group(backend="gloo", timeout=HOST_TIMEOUT)
        watcher = threading.Thread(target=_exit_if_a_rank_fails, args=(failures, is_done), daemon=True)
        watcher.start()
        world = World(device, rank, size, local_size, cpu_group)
        yield world
        is_done.set()
        watcher.join()
        world.wait()
    except BaseException as error:
        is_done.set()
        _fail(failures, error)
    distributed.destroy_process_group()


def ensure_group(world: World) -> None:
    """FSDP and DeepSpeed need a process group even for one process, where they are still useful for offloading."""
    if not distributed.is_initialized():
        _start_group(world.device, distributed.HashStore(), 0, 1)


def _start_group(device: torch.device, store: distributed.Store, rank: int, size: int) -> None:
    backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=DEVICE_TIMEOUT)


def _device(local_rank: int, local_size: int) -> torch.device:
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not n_gpus:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        return torch.device("cpu")
    has_own_gpu = n_gpus == 1 and "SLURM_PROCID" in os.environ  # srun can show each task only its own.
    if local_size > n_gpus and not has_own_gpu:
        raise UsageError(f"{local_size} processes were started on a machine with {n_gpus} GPUs. Start one per GPU.")
    device = torch.device("cuda", 0 if has_own_gpu else local_rank)
    if "LOCAL_RANK" in os.environ:  # Setting it for a single process would make accelerate expect others.
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed uses it as the device index.
    torch.cuda.set_device(device)
    return device


def _fail(failures: distributed.Store, error: BaseException) -> NoReturn:
    """Only the first rank to fail prints its error: the others have the same one, or one that it caused."""
    status = error.status if isinstance(error, HalotuneError) else 130 if isinstance(error, KeyboardInterrupt) else 1
    try:
        if failures.add("count", 1) == 1:
            if isinstance(error, Exception):
                message = f"halotune: {error}\n" if isinstance(error, HalotuneError) else traceback.format_exc()
                print(message, end="", file=sys.stderr, flush=True)
            failures.set("status", str(status))
        else:
            failures.wait(["status"], timedelta(seconds=10))
            status = int(failures.get("status"))
        time.sleep(1.5)  # The store may live in this process, and the others have yet to read it.
    except RuntimeError:  # The process that held the store is gone, and its launcher reports that.
        pass
    hard_exit(status)


def _exit_if_a_rank_fails(failures: distributed.Store, is_done: threading.Event) -> None:
    """Exits when another rank fails. A rank that is blocked in a collective would otherwise wait for the timeout."""
    while not is_done.wait(1):
        try:
            status = int(failures.get("status")) if failures.check(["status"]) else None
        except RuntimeError:
            status = 1
        if status and not is_done.is_set():
            hard_exit(status)
