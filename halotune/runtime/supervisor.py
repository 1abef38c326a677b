"""Starts one worker process per device, forwards signals to them, and kills them all when one fails."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml

from halotune.core.errors import TrainingError, WorkerFailed
from halotune.runtime.environment import Node
from halotune.runtime.signals import on_stop_signal

GRACE_SECONDS = 10  # How long the other workers get to exit by themselves after one has failed.
COMMAND, RESULT = "command.yaml", "result.json"


def supervise(node: Node, config: dict[str, Any], arguments: Sequence[str]) -> float | None:
    """The workers get the composed config. Composing it again could give different values, such as a new ${now:}."""
    with TemporaryDirectory() as folder:
        Path(folder, COMMAND).write_text(yaml.safe_dump({"config": config, "arguments": arguments}, sort_keys=False))
        Path(folder, RESULT).write_text("null")
        _run_workers(node, folder)
        return json.loads(Path(folder, RESULT).read_text())


def _run_workers(node: Node, folder: str) -> None:
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // node.n_processes)),
        **os.environ,
        **({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} if node.count == 1 else {}),
        "WORLD_SIZE": str(node.n_processes * node.count),
        "LOCAL_WORLD_SIZE": str(node.n_processes),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.getenv("PYTHONPATH")])]),
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "halotune.worker", folder],
            env=shared | {"LOCAL_RANK": str(i), "RANK": str(node.rank * node.n_processes + i)},
            stdin=subprocess.PIPE,
        )
        for i in range(node.n_processes)
    ]

    def forward(number: int, _: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    with on_stop_signal(forward):
        try:
            status = _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    if status < 0:
        cause = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        raise TrainingError(f"A process was ended by {signal.Signals(-status).name}.{cause} The same command resumes.")
    if status:
        raise WorkerFailed(status)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _wait(workers: list[subprocess.Popen[bytes]]) -> int:
    """The exit status of the first worker that failed, or 0."""
    first_failure, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]
        if not first_failure and any(statuses):
            first_failure, deadline = min(filter(None, statuses)), time.monotonic() + GRACE_SECONDS
        if None not in statuses:
            break
        time.sleep(0.05)
    return first_failure
