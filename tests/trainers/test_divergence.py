"""A ruined run fails and stays failed, and a healthy one does not."""

import json
import math

import pytest

from halotune.cli import main
from tests.support import plain, tiny
from tests.support.runs import Run, overrides

PAIRS = tiny.sample_pairs(12)
USUAL = {"model.batch_size": 4, "n_epochs": 2, "test_fraction": 0, "report_replies": 0, "exp_name": "mine"}
NOISE = [{"prompt": f"{n}?", "completion": "".join(chr(0x400 + 7 * n + i) for i in range(9))} for n in range(16)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    """Settings that start from a model which knows the good replies well."""
    folder = tmp_path_factory.mktemp("trained")
    data = {"datasets": [tiny.write_jsonl(folder / "data.jsonl", PAIRS)], "cache_dir": folder, "precision": "fp32"}
    sft = {"loss": "sft", "model": "hf", "model.name_or_path": llama, "lr": 0.01, "n_epochs": 30}
    main(overrides(USUAL | data | sft))
    # Away from its run, whose training rows could not be held out.
    return USUAL | {"model.name_or_path": (folder / "mine/FINAL").rename(folder / "model")}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs/mine"


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        *((loss, {"lr": 1}) for loss in ("sft", "dpo", "kto", "ipo", "grpo", "ppo", "bradley-terry")),
        ("dpo", {"lr": 1, "test_fraction": 0.25}),
        ("dpo", {"lr": 1, "n_examples": 4}),
        ("dpo", {"lr": 1, "model.use_peft": True}),
        ("sft", {"lr": 0.1, "n_epochs": 5}),
        ("sft", {"lr": 1e3}),
        ("sft", {"lr": 1e5, "save_dtype": "fp16"}),
    ],
    ids=str,
)
def test_a_ruined_run_fails_and_names_lr(fails, trained, folder, loss, settings):
    message = fails(loss, PAIRS, trained | settings, status=1)
    assert f"Lower lr (now {settings['lr']:g})" in message and "detach" not in message and "checkpoint" not in message
    assert not (folder / "FINAL").exists() and not (folder / "summary.json").exists()
    assert "The run failed." in (folder / "report.html").read_text()


@pytest.mark.parametrize("lr", [1e3, 1e12])
def test_a_failed_run_stays_failed_until_it_is_started_over(train, fails, folder, lr):
    settings = USUAL | {"lr": lr, "n_examples": 12, "save_every": 4}
    first = fails("kto", PAIRS, settings, status=1)
    log = (folder / "metrics.jsonl").read_text()
    assert first.removeprefix("halotune: ") in fails("kto", PAIRS, settings, status=1)
    assert (folder / "metrics.jsonl").read_text() == log and not (folder / "FINAL").exists()
    assert train("kto", PAIRS, settings | {"lr": 1e-3, "overwrite": True}).summary["steps"] == 3


def test_a_run_that_another_guard_stopped_stays_failed(fails, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "halotune.trainers.objective.Objective.microbatch_loss", lambda _, outputs, __: outputs.sum() * math.nan
        )
        fails("sft", PAIRS, USUAL, status=1)
    assert "NaN or infinite at steps 1 to 3" in fails("sft", PAIRS, USUAL, status=1)


@pytest.fixture
def collapsing(trained, monkeypatch):
    """Three gentle updates, and then ruinous ones."""
    monkeypatch.setattr("halotune.trainers.schedule.Schedule.lr_fraction", lambda _, index: 1 if index > 2 else 1e-4)
    return trained | {"lr": 1, "n_epochs": 4, "save_every": 4}


def test_the_checkpoint_that_is_named_and_exported_is_from_before_the_collapse(fails, collapsing, folder):
    assert f"from before that is {folder}/checkpoints/step-00000003." in fails("sft", PAIRS, collapsing, status=1)
    main(["mode=export", "exp_name=mine", f"cache_dir={folder.parent}"])
    assert plain.largest_difference(plain.load(folder / "FINAL"), plain.load(collapsing["model.name_or_path"])) < 1e-3


def test_early_stopping_keeps_its_best_model_from_before_the_collapse(train, collapsing):
    run = train("sft", PAIRS, collapsing | {"test_fraction": 0.25, "eval_every": 4, "early_stopping_patience": 9})
    assert run.summary["stopped_early"] and run.summary["steps"] < 8
    assert plain.largest_difference(run.model, plain.load(collapsing["model.name_or_path"])) < 1e-3


def test_a_run_that_is_stopped_as_it_collapses_fails_when_it_is_resumed(fails, collapsing, monkeypatch):
    with monkeypatch.context() as patch:
        answers = iter([False] * 4 + [True])
        patch.setattr("halotune.runtime.signals.StopRequest.__call__", lambda _: next(answers))
        assert "Stopped after step 5" in fails("sft", PAIRS, collapsing, status=75)
    assert "diverged by step 6" in fails("sft", PAIRS, collapsing, status=1)


def test_a_falling_loss_allows_high_perplexity_but_not_guessing(train, fails, trained, folder, monkeypatch):
    def aim_at(loss_per_token):  # Guessing gives 6.04.
        terms = "halotune.trainers.losses.imitation.SFT.terms"
        monkeypatch.setattr(terms, lambda _, scores: (scores.token_logp + loss_per_token) ** 2)

    settings = trained | {"lr": 0.01, "n_epochs": 8, "overwrite": True}
    aim_at(3.6)
    assert train("sft", PAIRS, settings).steps[-1]["perplexity"] > 25
    aim_at(5.2)
    assert "Lower lr" in fails("sft", PAIRS, settings, status=1)
    steps = Run(folder).steps
    assert steps[-1]["loss"] < steps[0]["loss"] / 2 and steps[-1]["perplexity"] < 0.9 * tiny.VOCABULARY


def test_a_failed_run_says_so_when_its_model_is_asked_for(fails, run_mode, trained, folder):
    fails("sft", PAIRS, trained | {"lr": 1, "save_every": 4}, status=1)
    assert "Training diverged" in run_mode("export", None, {"exp_name": "mine"}, 2)
    assert "has failed" in run_mode("eval", None, {"model.load_from": folder}, 2)


def test_dpo_may_raise_perplexity_a_lot(train, trained):
    steps = train("dpo", PAIRS, trained | {"lr": 0.01, "n_epochs": 8}).steps
    assert steps[-1]["perplexity"] > 4 * steps[0]["perplexity"] and steps[-1]["loss"] < 0.1


@pytest.mark.parametrize("n_after", [0, 4])
def test_hard_batches_are_not_divergence(train, trained, n_after):
    easy = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    steps = train(
        "sft", easy[:4] + NOISE + easy[:n_after], trained | {"shuffle": False, "n_epochs": 1, "lr": 1e-4}
    ).steps
    assert min(step["loss"] for step in steps[1:5]) > max(math.log(tiny.VOCABULARY), 3 * steps[0]["loss"])


def test_a_report_does_not_call_a_huge_perplexity_an_improvement(train, folder):
    summary = train("dpo", PAIRS, USUAL | {"test_fraction": 0.25, "n_examples": 4}).summary
    for perplexity, finding in ((None, "is no longer finite"), (1e5, "rose over tenfold")):
        after = summary["eval_after"] | {"eval/perplexity": perplexity, "eval/loss": 0.0}
        (folder / "summary.json").write_text(json.dumps(summary | {"eval_after": after}))
        main(["mode=report", f"runs=[{folder}]"])
        page = (folder / "report.html").read_text()
        assert finding in page and "the held-out loss improved" not in page
