"""Real processes, started as users start them."""

import json
import os
import subprocess
import sys
import time

from halotune.runtime.supervisor import free_port
from tests.support.tiny import ROOT

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else dict(os.environ)
TRAIN = [sys.executable, "train.py"]


def torchrun(n_processes=2, *options, port=None):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(n_processes), *meeting, *options]


def start(command, environment=None):
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=ENVIRONMENT | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0, timeout=600):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, output[-6000:]
    return output


def run_together(folder, commands, n_processes=2):
    """Each command is a list of arguments, and the step after which it is stopped (0: never)."""
    (folder / "commands.json").write_text(json.dumps(commands))
    return finish(start([*torchrun(n_processes), "-m", "tests.support.worker", folder / "commands.json"]))


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
