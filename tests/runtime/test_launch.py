"""Each way of starting processes, and how they end."""

import os
import signal
import sys

import psutil
import pytest

from halotune.core import versions
from halotune.runtime.supervisor import free_port
from tests.support import plain
from tests.support.processes import TRAIN, finish, fork, rank_environments, torchrun, wait_until
from tests.support.runs import PLAINLY, assert_same_steps, examples_for

pytestmark = pytest.mark.cpu

ROWS = examples_for("kto")
LONG = PLAINLY | {"n_epochs": 2000, "n_processes": 2}


def assert_is_the_plain_run(run, llama, world_size, backend):
    model, steps = plain.train(llama, plain.kto, ROWS, 4, 0.05)
    assert (run.summary["world_size"], run.summary["distributed"]) == (world_size, backend)
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 1e-6


def test_train_py_starts_its_own_processes_and_says_what_it_picked(arguments, llama):
    command, run = arguments("kto", ROWS, PLAINLY | {"n_processes": 2})
    assert finish(fork([*TRAIN, *command])).count("Running on 2 x cpu (ddp)") == 1
    assert_is_the_plain_run(run, llama, 2, "ddp")


def test_two_launchers_as_two_nodes_sharding_within_each(arguments, llama):
    command, run = arguments("kto", ROWS, PLAINLY | {"distributed": "fsdp", "shard_within_node": True})
    port = free_port()
    nodes = [
        fork([*torchrun(2, "--nnodes", "2", "--node-rank", rank, port=port), "train.py", *command]) for rank in "01"
    ]
    for node in nodes:
        finish(node)
    assert_is_the_plain_run(run, llama, 4, "fsdp")
    assert {held["weights"] for held in run.summary["state_per_process"]} == {run.summary["trainable_parameters"] // 2}


def test_accelerate_launch_with_a_config_that_asks_for_fsdp(arguments, llama, tmp_path):
    (tmp_path / "accelerate.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: FSDP\nnum_processes: 2\nmixed_precision: 'no'\n"
        f"main_process_port: {free_port()}\nfsdp_config:\n  fsdp_version: 2\n  fsdp_activation_checkpointing: true\n"
    )
    command, run = arguments("kto", ROWS, PLAINLY)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "accelerate.yaml"]
    finish(fork([*launcher, "train.py", *command]))
    assert_is_the_plain_run(run, llama, 2, "fsdp")
    assert run.summary["activation_checkpointing"]


def test_accelerates_precision_is_honored(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert train("kto", ROWS, PLAINLY | {"precision": "auto"}).summary["precision"] == "fp16"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "precision=fp32, but accelerate's config asks for bf16"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "asks for fp8"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "asks for zero3"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json"}, "config file"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_SHARDING_STRATEGY": "SHARD_GRAD_OP"}, "zero2 is like it"),
        ({"ACCELERATE_MIXED_PRECISION": "no", "MASTER_ADDR": "127.0.0.1"}, "started only one"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "each would train alone"),
        ({"SLURM_JOB_NUM_NODES": "4"}, "only this one would train"),
    ],
)
def test_a_launch_that_cannot_be_honored_is_refused(refused, monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert expected in refused("kto", ROWS, {"distributed": "single"})


def test_fsdp_on_one_process(train, llama):
    assert_is_the_plain_run(
        train("kto", ROWS, PLAINLY | {"distributed": "fsdp", "cpu_offload": True}), llama, 1, "fsdp"
    )


def test_a_mistake_that_every_process_finds_is_shown_once(arguments):
    command, _ = arguments("dpo", ROWS, {"n_processes": 2})
    output = finish(fork([*TRAIN, *command]), status=2)
    assert output.count("loss=kto") == 1 and "Traceback" not in output


def test_one_failing_process_ends_the_job_with_its_message_shown_once(arguments, tmp_path):
    (tmp_path / "faulty.py").write_text(
        "import os, time\nfrom halotune.cli import main\nfrom halotune.trainers.loop import Trainer\n"
        "Trainer.train = lambda _: 1 / 0 if os.environ['RANK'] == '1' else time.sleep(999)\nmain()\n"
    )
    command, _ = arguments("kto", ROWS)
    # No launcher here ends the other process: it has to notice by itself.
    processes = [fork([sys.executable, tmp_path / "faulty.py", *command], rank) for rank in rank_environments()]
    outputs = [finish(process, status=1, timeout=120) for process in processes]
    assert [output.count("Traceback") for output in outputs] == [0, 1] and "ZeroDivisionError" in outputs[1]


@pytest.mark.parametrize("victim", ["a worker", "the supervisor"])
def test_a_killed_process_leaves_none_behind(arguments, victim):
    command, run = arguments("sft", ROWS, LONG)
    job = fork([*TRAIN, *command])
    wait_until(lambda: (run.folder / "metrics.jsonl").exists(), job)
    workers = psutil.Process(job.pid).children()
    os.kill(workers[0].pid if victim == "a worker" else job.pid, signal.SIGKILL)
    output = finish(job, status=None, timeout=60)  # The output ends only when every process has gone.
    assert len(workers) == 2 and job.returncode
    assert victim == "the supervisor" or "ended by SIGKILL" in output


def test_a_signal_stops_all_processes_at_one_step_with_a_checkpoint(arguments):
    command, run = arguments("sft", ROWS, LONG | {"distributed": "fsdp"})
    job = fork([*TRAIN, *command])
    wait_until(
        lambda: (run.folder / "metrics.jsonl").exists() and run.folder.joinpath("metrics.jsonl").stat().st_size, job
    )
    job.send_signal(signal.SIGTERM)
    assert finish(job, status=75).count("Stopped after step") == 1
    assert (run.folder / "checkpoints" / f"step-{len(run.steps):08}" / "manifest.json").exists()


def test_a_known_bad_mix_of_versions_gets_a_plain_message(monkeypatch):
    assert list(versions.known_conflicts()) == []
    installed = versions.package_versions() | {"transformers": "4.30.0"}
    monkeypatch.setattr(versions, "package_versions", lambda: installed)
    assert any(
        "halotune needs transformers" in line and "4.30.0 is installed" in line for line in versions.known_conflicts()
    )
