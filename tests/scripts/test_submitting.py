"""What the SLURM scripts ask for. A mock sbatch records their commands, which are then run in this process."""

import os
import re
import subprocess

import pytest
import yaml

from halotune.cli import main
from tests.support import tiny

STAND_IN = """#!/usr/bin/env bash
(IFS=$'\\t'; echo "${0##*/}$IFS$*") >>"${0%/*}/commands"
[[ $* != *mistake* ]] && echo 17
"""


@pytest.fixture
def submit(tmp_path):
    for name in ("sbatch", "python"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)

    def run(*settings):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": str(tmp_path / "python")}
        command = ["scripts/slurm/sft_then_align.sh", "mine", "kto", *settings]
        status = subprocess.run(command, cwd=tiny.ROOT, env=environment, check=False).returncode
        return status, [line.split("\t") for line in (tmp_path / "commands").read_text().splitlines()]

    return run


def test_each_stage_gets_its_own_settings_and_is_checked_first(submit, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["halotune"])
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.sample_pairs(4))
    shared = [f"model.name_or_path={llama}", f"datasets=[{data}]", "test_fraction=0", "precision=fp32"]
    status, commands = submit("sft:lr=0.002", *shared, "lr=0.001", "loss.beta=0.3", "align:seed=5")
    assert status == 0 and [command[0] for command in commands] == ["python", "python", "sbatch", "sbatch"]
    assert "--dependency=afterok:17" in commands[3] and all("mode=check" in command for command in commands[:2])
    for command in commands:
        main([argument for argument in command if re.match(r"[\w.]+=", argument)])
    sft, kto = (yaml.safe_load((tmp_path / f"runs/mine-{loss}/config.yaml").read_text()) for loss in ("sft", "kto"))
    assert (sft["lr"], sft["seed"], kto["lr"], kto["seed"], kto["loss"]["beta"]) == (0.002, 1, 0.001, 5, 0.3)
    assert kto["model"]["load_from"] == str(tmp_path / "runs/mine-sft/FINAL")


def test_a_mistake_in_the_second_stage_submits_nothing(submit):
    status, commands = submit("model=llama7b", "align:mistake=1")
    assert status == 2 and [command[0] for command in commands] == ["python", "python"]


def test_every_job_asks_for_all_of_its_nodes_memory():
    scripts = list(tiny.ROOT.glob("scripts/slurm/*.sbatch"))
    assert scripts and all("\n#SBATCH --mem=0\n" in script.read_text() for script in scripts)
