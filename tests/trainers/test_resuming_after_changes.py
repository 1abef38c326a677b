"""What may change between a stop and its resume: the evaluation, the tokenization, and the log on disk."""

import json
import shutil

import pytest

from halotune.runtime.signals import Stopped
from halotune.trainers.loop import Trainer
from tests.support import tiny
from tests.support.runs import PLAINLY, assert_same_steps

PAIRS = tiny.sample_pairs(20)
USUAL = PLAINLY | {"test_fraction": 0.2, "eval_every": 4, "report_replies": 0, "exp_name": "mine"}


@pytest.fixture
def stop(fails, monkeypatch, tmp_path):
    """Stops a run after its second step, and gives its folder."""

    def save_and_stop(trainer):
        if trainer.state.step == 2:
            raise Stopped(trainer.save())

    def run(loss, settings):
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "_save_if_due", save_and_stop)
            fails(loss, PAIRS, settings, status=75)
        return tmp_path / "runs/mine"

    return run


def test_a_metric_that_is_no_longer_measured_is_left_out(train, stop, capsys):
    stop("sft", USUAL | {"text_metrics": True, "max_new_tokens": 2})
    summary = train("sft", PAIRS, USUAL).summary
    assert "eval/bleu" in summary["eval_before"] and "eval/bleu" not in summary["eval_after"]
    assert "held-out loss " in capsys.readouterr().out


@pytest.mark.parametrize("eval_every", [4, 100])
def test_a_run_that_no_longer_evaluates_reports_no_metrics(train, stop, capsys, eval_every):
    stop("dpo", USUAL | {"eval_every": eval_every})
    run = train("dpo", PAIRS, USUAL | {"n_eval_examples": 0})
    assert run.summary["eval_before"] == run.summary["eval_after"] == {}
    assert "scored again" not in capsys.readouterr().out
    assert_same_steps(run.steps, train("dpo", PAIRS, USUAL | {"exp_name": "whole"}).steps, tolerance=0)


def test_metrics_on_other_rows_are_not_compared(train, stop):
    stop("sft", USUAL)
    summary = train("sft", PAIRS, USUAL | {"n_eval_examples": 2}).summary
    assert summary["eval_after"] and not summary["eval_before"]


def test_a_log_that_was_cut_in_mid_line_loses_only_that_line(train, stop):
    log = stop("sft", USUAL | {"n_eval_examples": 0}) / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    assert [step["step"] for step in train("sft", PAIRS, USUAL | {"n_eval_examples": 0}).steps] == [1, 3, 4]


@pytest.mark.parametrize("humanline", [False, True])
def test_reference_scores_do_not_outlive_their_tokens(train, stop, tmp_path, llama, humanline):
    model = shutil.copytree(llama, tmp_path / "model")
    settings = USUAL | {"model.name_or_path": model, "lr": 1e-6, "humanline": humanline}
    stop("dpo", settings)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Lowercase"}  # The vocabulary, and so the run's identity, stay the same.
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))

    run = train("dpo", PAIRS, settings)
    # At this rate the policy is still the reference, so a reward that is not near 0 compares different tokens.
    rewards = [step["rewards/chosen"] for step in run.steps[2:]] + [run.summary["eval_after"]["eval/rewards/chosen"]]
    assert rewards == pytest.approx([0, 0, 0], abs=1e-3)
