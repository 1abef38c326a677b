"""The loop trains on what a `BatchSource` and a `Reference` give it, whether or not it can look ahead."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from halotune.trainers.batches import CorpusBatches
from halotune.trainers.divergence import Divergence
from halotune.trainers.engine.engine import Rows
from halotune.trainers.loop import Trainer
from tests.support import plain, tiny
from tests.support.runs import PLAINLY, assert_same_steps

PAIRS = tiny.sample_pairs(12)


class ListSource:
    """Like an online source, it has a batch only once the previous step is done."""

    def __init__(self, batches, state):
        self.batches, self.state = batches, state

    def __len__(self):
        return len(self.batches)

    def get(self, step):
        assert step == self.state.step
        return self.batches[step]

    def peek(self, step):
        return None

    def examples_after(self, n_steps):
        return sum(len(batch.matched.items) for batch in self.batches[:n_steps])

    def ends_epoch(self, n_steps):
        return n_steps == len(self)


def test_a_list_of_batches_gives_the_same_weights_as_the_corpus(train, monkeypatch):
    batches, logprobs = [], []

    def recording(**parts):
        for batch in map(parts["batches"].get, range(len(parts["batches"]))):
            batches.append(replace(batch, matched=Rows(batch.matched.items), mismatched=Rows(batch.mismatched.items)))
            logprobs.append(parts["reference"].logprobs(batch))
        return Trainer(**parts)

    def replaying(**parts):
        parts["batches"] = ListSource(batches, parts["state"])
        parts["reference"] = SimpleNamespace(logprobs=lambda batch: logprobs[batch.step])
        parts["divergence"] = Divergence(parts["loss"], parts["humanline"], batches[0], parts["retry"], parts["state"])
        return Trainer(**parts)

    monkeypatch.setattr("halotune.commands.train.Trainer", recording)
    expected = train("kto", tiny.as_binary(PAIRS[:6]), PLAINLY)
    monkeypatch.setattr("halotune.commands.train.Trainer", replaying)
    run = train("kto", tiny.as_binary(PAIRS[6:8]), PLAINLY)  # Other rows, and fewer, which the loop must not read.
    assert len(run.steps) == 3 and run.steps[-1]["kl_raw"] != 0
    assert_same_steps(run.steps, expected.steps, tolerance=0)
    assert plain.largest_difference(run.model, expected.model) == 0


def test_humanline_uses_the_current_policy_when_it_cannot_look_ahead(train, monkeypatch):
    settings = PLAINLY | {"humanline": True}
    assert all(abs(step["rewards/margin"]) > 1e-4 for step in train("dpo", PAIRS, settings).steps[1:])
    monkeypatch.setattr(CorpusBatches, "peek", lambda *_: None)
    margins = [step["rewards/margin"] for step in train("dpo", PAIRS, settings).steps]
    assert margins == pytest.approx([0, 0, 0], abs=1e-6)
