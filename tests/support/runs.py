"""Starts runs as users do, and reads what they leave."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import plain, tiny

# Rows in file order at a constant rate, with nothing held out: what tests/support/plain.py does.
PLAINLY = {
    "shuffle": False,
    "schedule": "constant",
    "warmup": 0,
    "test_fraction": 0,
    "optimizer": "SGD",
    "lr": 0.05,
    "model.batch_size": 4,
}
PLAIN_LOSSES = {"sft": plain.sft, "dpo": plain.dpo, "kto": plain.kto}


@contextmanager
def on_the_cpu():
    """Hides the GPU from this process and from those that it starts."""
    torch.cuda.is_available()  # CUDA reads the variable once, so it must do that before the variable changes.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield


def examples_for(loss, count=12):
    return tiny.as_binary(tiny.sample_pairs(count // 2)) if loss == "kto" else tiny.sample_pairs(count)


def overrides(settings):
    def written(value):
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    return [f"{name}={written(value)}" for name, value in settings.items()]


@dataclass
class Run:
    folder: Path

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def lines(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    @property
    def records(self):
        return self.lines("metrics.jsonl")

    @property
    def completions(self):
        return [line["completion"] for line in self.lines("samples.jsonl")]

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    @property
    def evaluations(self):
        return [record for record in self.records if "eval/loss" in record]

    @property
    def summary(self):
        return self.json("summary.json")

    @property
    def model(self):
        return plain.load(self.folder / "FINAL")


def assert_same_steps(steps, expected, tolerance=2e-5):
    assert len(steps) == len(expected)
    for step, wanted in zip(steps, expected, strict=True):
        for name in wanted.keys() - {"seconds", "tokens_per_second"}:
            # kl_raw is a difference of sums of about a hundred in size, so it has less absolute precision.
            slack = 10 * tolerance if name.startswith("kl") else tolerance
            assert step[name] == pytest.approx(wanted[name], rel=tolerance, abs=slack), (name, step["step"])


def assert_same_weights(run, expected, tolerance=1e-5):
    ours, theirs = (load_file(next((one.folder / "FINAL").glob("*.safetensors"))) for one in (run, expected))
    assert ours.keys() == theirs.keys()
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) < tolerance, run.folder
