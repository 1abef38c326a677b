"""The sbatch scripts under a real SLURM, which this starts in a network namespace of its own.

Opt in, as root, with Debian's slurmctld, slurmd, slurm-client, munge and iproute2:
    HALOTUNE_TEST_SLURM=1 scripts/test.sh tests/scripts/test_slurm.py
"""

import os
import shlex
import socket
import sys

import pytest

from tests.scripts.test_rounds import rounds_arguments
from tests.support import plain
from tests.support.processes import finish, start
from tests.support.runs import PLAINLY, Run, assert_same_steps, examples_for

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not os.getenv("HALOTUNE_TEST_SLURM"), reason="set HALOTUNE_TEST_SLURM=1"),
]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
"""
CLUSTER = """
set -eu
ip link set lo up && ip addr add 127.0.0.2/8 dev lo
mkdir $D/state $D/spool && mungekey -c -k $D/munge.key
trap 'kill $(jobs -p); wait' EXIT
munged -F --force --key-file=$D/munge.key --socket=$D/munge.sock --pid-file=$D/munge.pid \\
  --seed-file=$D/seed &>$D/munge.log &
await() {
  for _ in $(seq 900); do eval "$1" && return; sleep 0.1; done
  echo "Timed out: $1"; squeue; cat $D/job.log; exit 1
}
await "[[ -S $D/munge.sock ]]"
slurmctld -D &>$D/controller.log &
slurmd -D &>$D/node.log &
await '[[ $(sinfo -h -o %t) == idle ]]'
export SBATCH_OUTPUT=$D/job.log
"""


def on_a_cluster(folder, script):
    (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
    environment = {"D": str(folder), "SLURM_CONF": str(folder / "slurm.conf"), "PYTHON": sys.executable}
    finish(start(["unshare", "--net", "bash", "-c", CLUSTER + script], environment))
    return (folder / "job.log").read_text()


@pytest.mark.parametrize(
    ("submission", "setting"),
    [
        ("scripts/slurm/one_node.sbatch", "n_processes=2"),
        ("--nodes=1 --ntasks-per-node=2 scripts/slurm/multi_node.sbatch", "seed=1"),
    ],
    ids=["a task a node", "a task a process"],
)
def test_a_job_is_warned_saves_requeues_and_finishes(train, arguments, tmp_path, submission, setting):
    settings = PLAINLY | {"n_epochs": 50, "lr": 0.005, "overwrite": True}
    command, run = arguments("sft", examples_for("sft"), settings | {"distributed": "fsdp"})
    log = on_a_cluster(
        tmp_path,
        f"""
        job=$(sbatch --parsable {submission} {shlex.join(command)} {setting})
        await '[[ -s {run.folder}/metrics.jsonl ]]'
        scancel --batch --signal=USR1 $job
        await '[[ $(squeue -h -j $job -o %t) == PD ]]'
        sleep 3  # The node refuses a job that starts again within the second that it ended.
        scontrol update JobId=$job StartTime=now
        await 'scontrol show job $job | grep -q JobState=COMPLETED'
        """,
    )
    assert log.count("Stopped after step") == log.count("Resuming after step") == 1
    assert (run.summary["world_size"], run.summary["distributed"]) == (2, "fsdp")
    expected = train("sft", examples_for("sft"), settings)
    assert_same_steps(run.steps, expected.steps)
    assert plain.largest_difference(run.model, expected.model) < 1e-5


def test_sft_and_then_kto_as_dependent_jobs(arguments, tmp_path):
    command, _ = arguments("sft", "sample", {"n_examples": 64})
    settings = [setting for setting in command if not setting.startswith(("loss=", "exp_name="))]
    on_a_cluster(
        tmp_path,
        f"""
        scripts/slurm/sft_then_align.sh both kto {shlex.join(settings)}
        await '[[ -z $(squeue -h) ]]'
        """,
    )
    sft, kto = (Run(tmp_path / "runs" / f"both-{loss}") for loss in ("sft", "kto"))
    assert kto.evaluations[0]["eval/perplexity"] == pytest.approx(sft.evaluations[-1]["eval/perplexity"], rel=0.02)
    assert f"load_from: {sft.folder}/FINAL" in (kto.folder / "config.yaml").read_text()
    assert kto.summary["changed_parameters"] > 0


def test_rounds_are_warned_requeue_and_finish(tmp_path, llama):
    log = on_a_cluster(
        tmp_path,
        f"""
        job=$(sbatch --parsable scripts/slurm/rounds.sbatch {shlex.join(rounds_arguments(tmp_path, llama))})
        await '[[ -s $D/mine/round-1/train/metrics.jsonl ]]'
        scancel --batch --signal=USR1 $job
        await '[[ $(squeue -h -j $job -o %t) == PD ]]'
        sleep 3
        scontrol update JobId=$job StartTime=now
        await 'scontrol show job $job | grep -q JobState=COMPLETED'
        """,
    )
    assert log.count("=== Round 1") == 2 and log.count("=== Round 2") == 1
    assert Run(tmp_path / "mine/round-2/train").summary["changed_parameters"] > 0
