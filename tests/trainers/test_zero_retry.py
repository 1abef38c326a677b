"""A step that runs out of memory under single-process DeepSpeed leaves no trace in the run."""

import logging
import os
from collections import Counter

import pytest
import torch

from halotune.models.scorer import Scorer
from halotune.trainers.loop import Trainer
from tests.support.runs import PLAINLY, assert_same_steps, assert_same_weights, examples_for
from tests.trainers.test_backends import ADAMS_EPS, NEEDS_DEEPSPEED

SETTINGS = PLAINLY | ADAMS_EPS | {"optimizer": "AdamW", "lr": 1e-3, "weight_decay": 0.1, "model.batch_size": 16}


def run_out_of_memory(monkeypatch):
    """In the middle of the model, from step 2: while scoring, in a backward pass, and in a forward pass."""
    forward, step, begun = Scorer.forward, Trainer._step, []
    failures = [("scoring", 1), ("backward", 2), ("forward", 2)]  # In which micro-batch, counted since the last.
    passes = Counter()

    def allocate(*_):
        failures.pop(0)
        passes.clear()
        torch.empty(2**60, dtype=torch.uint8)

    def watch(_module, _inputs, output):
        if failures[0][0] == "backward":
            output.register_hook(allocate)
        else:
            allocate()

    def limited(self, batch):
        if len(begun) < 2 or not failures or batch.input_ids.size < 10:
            return forward(self, batch)
        passes.update(["forward", "backward"] if torch.is_grad_enabled() else ["scoring"])
        if passes[failures[0][0]] != failures[0][1]:
            return forward(self, batch)
        with self.base.model.layers[0].register_forward_hook(watch):
            return forward(self, batch)

    monkeypatch.setattr(Scorer, "forward", limited)
    monkeypatch.setattr(Trainer, "_step", lambda *arguments: begun.append(1) or step(*arguments))


def deepspeed_globals():
    from deepspeed import ops
    from deepspeed.utils import groups

    level = logging.getLogger("DeepSpeed").level
    return dict(vars(ops).get("__compatible_ops__", {})), groups._WORLD_GROUP, level, os.getenv("LOCAL_RANK")


@NEEDS_DEEPSPEED
@pytest.mark.parametrize(("stage", "offload"), [(1, True), (2, False), (3, False)])
def test_retries_give_the_uninterrupted_run_and_no_patch_remains(train, monkeypatch, capsys, stage, offload):
    monkeypatch.setattr("halotune.trainers.backends.zero.LARGEST_BUCKET", 5000)  # So that some are reduced mid-pass.
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    rows = examples_for("kto", 48)
    expected = train("kto", rows, SETTINGS)
    run_out_of_memory(monkeypatch)
    before = deepspeed_globals()
    run = train("kto", rows, SETTINGS | {"distributed": f"zero{stage}", "cpu_offload": offload})
    assert deepspeed_globals() == before
    assert capsys.readouterr().out.count("Out of memory") == 3
    assert_same_steps(run.steps, [{name: step[name] for name in ("loss", "grad_norm")} for step in expected.steps])
    assert_same_weights(run, expected)
