"""Real processes. They run on the CPU, since there may be more of them than GPUs."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from halotune.runtime.supervisor import free_port
from tests.support.forking import Forked
from tests.support.tiny import ROOT

ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
TRAIN = [sys.executable, "train.py"]


def torchrun(n_processes=2, *options, port=None):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(n_processes), *meeting, *options]


def start(command, environment=None):
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | ENVIRONMENT | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def fork(command, environment=None, folder=ROOT):
    """As `start`, for a Python command, without the seconds that its imports take."""
    return Forked(command, folder, os.environ | ENVIRONMENT | (environment or {}))


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, output[-6000:]
    return output


def rank_environments(n_processes=2):
    group = {"WORLD_SIZE": str(n_processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [group | {"RANK": str(rank)} for rank in range(n_processes)]


def run_together(folder, commands, n_processes=2, own_hash_seeds=False):
    """Each command is a list of arguments, and the step after which it is stopped (0: never).

    `own_hash_seeds` takes longer, and shows code whose order of collectives follows the order of a set.
    """
    (folder / "commands.json").write_text(json.dumps(commands))
    worker = [sys.executable, "-m", "tests.support.worker", folder / "commands.json"]
    ranks = [
        (start if rank and own_hash_seeds else fork)(worker, environment)
        for rank, environment in enumerate(rank_environments(n_processes))
    ]
    with ThreadPoolExecutor() as pool:  # A rank whose output is not read would block the others.
        output = "".join(pool.map(lambda rank: finish(rank, status=None), ranks))
    assert [rank.returncode for rank in ranks] == [0] * n_processes, output[-6000:]
    return output


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, finish(process, status=None)
        assert time.monotonic() < deadline
        time.sleep(0.002)
