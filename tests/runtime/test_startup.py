"""What the processes of a run are started with: the user's own config files, and GPUs that work."""

import pytest
import torch

from halotune.cli import main
from halotune.runtime import gpus
from tests.support import tiny
from tests.support.processes import TRAIN, finish, start
from tests.support.runs import PLAINLY, Run, examples_for

pytestmark = pytest.mark.cpu

ROWS = examples_for("kto")
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


def own_config(folder, text):
    (folder / "mine.yaml").write_text(f"defaults: [config, _self_]\n{text}")
    return ["--config-dir", str(folder), "--config-name", "mine"]


def test_every_process_gets_the_settings_of_the_users_config_file(arguments, tmp_path):
    """Its seed differs each time that it is composed, and `hydra.` overrides are none of the job's."""
    flags = own_config(tmp_path, "n_examples: 8\nseed: ${oc.decode:${now:1%f}}\nweight_decay: ${oc.env:DECAY}\n")
    command, run = arguments("kto", ROWS, PLAINLY | {"n_processes": 2, "+hydra.job.env_set.DECAY": "'0.25'"})
    finish(start([*TRAIN, *flags, *command]))
    assert (run.summary["world_size"], run.summary["steps"]) == (2, 2)
    assert "weight_decay: 0.25" in (run.folder / "config.yaml").read_text()
    assert run.json("run.json")["arguments"][:2] == [f"--config-dir={tmp_path}", "--config-name=mine"]


def test_a_config_file_wins_over_a_runs_settings_and_flags_may_stand_anywhere(train, tmp_path):
    trained = train("sft", tiny.sample_pairs(4), PLAINLY)
    data = tiny.write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Other?"}])
    flags = own_config(tmp_path, f"datasets: [{data}]\nmax_new_tokens: 1\ncache_dir: {tmp_path}\n")
    main(["mode=sample", f"model.load_from={trained.folder}", *flags, "exp_name=samples"])
    assert [row["prompt"] for row in Run(tmp_path / "samples").lines("samples.jsonl")] == ["Other?"]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("environment", [{}, {"SLURM_PROCID": "3", "SLURM_LOCALID": "0"}], ids=["alone", "node 3"])
def test_gpus_behind_an_old_driver_are_an_error(refused, train, monkeypatch, environment):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 8)
        patch.setattr(torch.cuda, "init", raising(RuntimeError(OLD_DRIVER)))
        patch.setattr("halotune.api.supervise", raising(AssertionError("processes were started")))
        for name, value in environment.items():
            patch.setenv(name, value)
        for settings in ({}, {"n_processes": 1}, {"mode": "sample"}):
            message = refused("kto", ROWS, settings)
            assert OLD_DRIVER in message and "CUDA_VISIBLE_DEVICES=" in message
        train("kto", ROWS, {"mode": "check"})  # A login node's GPU is no concern of the job's.


def test_a_gpu_that_torch_cannot_even_count_is_an_error_unless_it_is_hidden(refused, train, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "init", raising(AssertionError("Torch not compiled with CUDA enabled")))
    (tmp_path / "nvidia0").touch()
    train("kto", ROWS, PLAINLY)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "not compiled with CUDA" in refused("kto", ROWS)


def test_a_gpu_that_runs_no_kernel_is_an_error(monkeypatch):
    monkeypatch.setattr(torch, "ones", raising(RuntimeError("CUDA error: no kernel image is available")))
    with pytest.raises(gpus.UnusableGpu, match="no kernel image"):
        gpus.check_computes(torch.device("cuda", 1))
