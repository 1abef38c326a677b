"""scripts/rounds.py, and the tutorial, run as users run them."""

import re
import shlex
import shutil
import signal
import sys
from statistics import fmean

import pytest
from huggingface_hub import snapshot_download

from tests.support import tiny
from tests.support.processes import finish, fork, wait_until
from tests.support.runs import Run, overrides


def rounds_arguments(folder, llama):
    prompts = tiny.write_jsonl(folder / "prompts.jsonl", [{"ask": pair["prompt"]} for pair in tiny.sample_pairs(40)])
    settings = {"loss": "dpo", "model.name_or_path": llama, "datasets": [prompts], "columns.prompt": "ask"}
    settings |= {
        "labeler.function": "tests.support.rewards.vowels",
        "max_new_tokens": 2,
        "n_samples": 32,
        "cache_dir": folder,
    }
    settings |= {"lr": 0.007, "model.batch_size": 16, "n_epochs": 2, "model.use_peft": True, "precision": "fp32"}
    settings |= {"model.peft.target_modules": ["q_proj", "lm_head"]}  # A random head can say nothing new by itself.
    return ["mine", "--rounds", "2", "--prompts", "24", *overrides(settings)]


def test_rounds_stop_resume_and_raise_the_reward(tmp_path, llama):
    command = [sys.executable, "scripts/rounds.py", *rounds_arguments(tmp_path, llama)]
    first, second = (tmp_path / f"mine/round-{number}" for number in (1, 2))
    process = fork(command)
    wait_until((first / "train/metrics.jsonl").exists, process)
    process.send_signal(signal.SIGUSR1)
    finish(process, status=75)
    assert finish(fork(command)).count("is already finished") == 2

    scores = [Run(folder / "label").lines("scored.jsonl") for folder in (first, second)]
    assert fmean(row["score"] for row in scores[1]) > 1.2 * fmean(row["score"] for row in scores[0])
    prompts = [{row["prompt"] for row in rows} for rows in scores]
    assert len(prompts[0]) == len(prompts[1]) == 24 and prompts[0] != prompts[1]
    assert f"load_from: {first}/train/adapter" in (second / "train/config.yaml").read_text()
    assert Run(second / "train").summary["changed_parameters"] > 0


def test_the_tutorial(tmp_path):
    try:
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json"])
    except OSError:
        pytest.skip("needs the Hub, or a cached SmolLM2-135M-Instruct")
    shutil.copytree(tiny.ROOT / "docs/tutorial", tmp_path / "docs/tutorial")
    shutil.copy(tiny.ROOT / "train.py", tmp_path)
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (tiny.ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for kind, code in blocks:
        if kind == "python":
            (tmp_path / "example.py").write_text(code)
        commands = code.replace("\\\n", "").splitlines() if kind == "bash" else ["python example.py"]
        for program, *words in map(shlex.split, commands):
            assert program in ("python", "halotune")
            command = [sys.executable, *(["train.py"] if program == "halotune" else []), *words]
            output = finish(fork(command, folder=tmp_path))

    assert "Rome" in Run(tmp_path / "runs/answers").completions[0]
    metrics = Run(tmp_path / "runs/verdict").summary["eval_after"]
    assert metrics["eval/win_rate"] > 0.5 and metrics["eval/reply_length"] < metrics["eval/opponent_length"]
    assert "Madrid" in output.splitlines()[-1]
