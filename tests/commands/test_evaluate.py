"""mode=eval, and the metrics that are taken from generated replies."""

import math
import shutil
from statistics import fmean

import pytest
from transformers import AutoTokenizer

from halotune.evaluation.text_metrics import TextMetrics
from halotune.evaluation.win_rate import win_rate
from tests.commands.test_sample import PROMPTS, QUESTIONS, one_by_one
from tests.support import plain, rewards, tiny
from tests.support.mock_server import completion, material, serving

HELD_OUT = {"test_fraction": 0.3, "seed": 5, "lr": 0.003, "model.batch_size": 8, "max_new_tokens": 2}
VOWELS = {"labeler.function": "tests.support.rewards.vowels", "max_new_tokens": 12}


@pytest.mark.parametrize(
    ("loss", "settings", "folder"),
    [
        ("kto", {"loss.beta": 0.3, "frac_unique_desirable": 0.5, "n_eval_examples": 6}, ""),
        ("dpo", {"model.use_peft": True, "model.quantization": "4bit"}, "adapter"),
        ("sft", {"template": "plain", "model.added_tokens": ["'<say>'"]}, "FINAL"),
        ("csft", {}, ""),
        ("ppo", {}, ""),
        ("bradley-terry", {}, ""),
    ],
)
def test_a_run_gets_its_own_held_out_metrics(train, run_mode, loss, settings, folder):
    trained = train(loss, tiny.sample_pairs(20), HELD_OUT | settings)
    run = run_mode("eval", None, {"model.load_from": trained.folder / folder, "max_new_tokens": 2})
    for when in ("eval_before", "eval_after"):
        assert run.summary[when] == pytest.approx(trained.summary[when], rel=1e-3, abs=1e-4)
    assert run.records == [{"step": 0, **run.summary["eval_after"]}]


def test_any_two_models_on_any_file(run_mode, llama, tmp_path):
    other, pairs = tiny.save_model(tmp_path / "other", seed=3), tiny.sample_pairs(6)
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    run = run_mode("eval", None, {"model.name_or_path": llama, "model.reference": other, "test_datasets": [data]})
    tokenizer, models = AutoTokenizer.from_pretrained(llama), (plain.load(llama), plain.load(other))

    def ratio(prompt, reply):
        ours, theirs = (
            plain.token_logps(model, *plain.tokenize(tokenizer, prompt, reply)).sum().item() for model in models
        )
        return ours - theirs

    margins = [ratio(pair["prompt"], pair["chosen"]) - ratio(pair["prompt"], pair["rejected"]) for pair in pairs]
    metrics = run.summary["eval_after"]
    assert metrics["eval/loss"] == pytest.approx(fmean(math.log1p(math.exp(-0.1 * m)) for m in margins), rel=1e-4)
    assert metrics["eval/accuracy"] == pytest.approx(fmean(margin > 0 for margin in margins))


def test_rows_that_the_run_trained_on_are_never_taken_for_held_out(train, run_mode, tmp_path):
    pairs = tiny.sample_pairs(24)
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs[:20])
    model = {"model.load_from": train("dpo", data, HELD_OUT | {"test_fraction": 0}).folder, "max_new_tokens": 1}
    assert "trained on every prompt" in run_mode("eval", None, model | {"test_fraction": 0.5}, 2)
    tiny.write_jsonl(data, pairs)
    assert run_mode("eval", None, model).summary["examples"] == 4
    sampled = run_mode("sample", None, model | {"split": "test"}).lines("samples.jsonl")
    assert [line["prompt"] for line in sampled] == [pair["prompt"] for pair in pairs[20:]]
    report = run_mode("eval", None, model | {"test_datasets": [data]}).folder / "report.html"
    assert "20 prompts are in both" in report.read_text()


def test_a_changed_initial_model_is_not_used_as_the_reference(train, run_mode, llama, tmp_path):
    start = shutil.copytree(llama, tmp_path / "start")
    trained = train("dpo", tiny.sample_pairs(10), HELD_OUT | {"model.name_or_path": start})
    tiny.save_model(start, seed=9)
    assert "has changed since" in run_mode("eval", None, {"model.load_from": trained.folder}, 2)


def test_text_metrics_on_a_case_worked_by_hand():
    metrics = TextMetrics().of(["the cat sat on the mat"], [["the cat sat on a mat"]])
    # 5 of 6 words, 3 of 5 pairs, 2 of 4 triples and 1 of 3 fours match, in two runs. Without articles, all do.
    expected = [(5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25, 5 / 6, 3 / 5, 5 / 6, None, 1]
    expected[4] = 5 / 6 * (1 - 0.5 * (3 / 5) ** 3)  # nltk matches the last "the", which makes three runs of it.
    assert list(metrics.values()) == pytest.approx(expected)
    assert (
        TextMetrics().of(["кошка спит", "猫が寝る"], [["нет", "кошка ест"], ["猫が走る"]])["rouge1"] == (0.5 + 0.75) / 2
    )


def test_the_win_rate_has_a_wilson_interval():
    assert list(win_rate([1] * 8 + [0, 0, None]).values()) == pytest.approx([0.8, 0.4902, 0.9433, 1], abs=1e-4)


def test_win_rate_by_scores_on_bare_prompts(run_mode, llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", "gpt2", tokenizer=tiny.make_tokenizer("Hello" + tiny.CHATML))
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)
    run = run_mode("eval", None, VOWELS | {"model.name_or_path": llama, "opponent": other, "test_datasets": [data]})
    ours, theirs, metrics = one_by_one(llama), one_by_one(other), run.summary["eval_after"]
    leads = [rewards.vowels("", a) - rewards.vowels("", b) for a, b in zip(ours, theirs, strict=True)]
    assert metrics["eval/win_rate"] == pytest.approx(fmean(1 if lead > 0 else 0 if lead else 0.5 for lead in leads))
    assert [metrics["eval/reply_length"], metrics["eval/opponent_length"]] == [
        fmean(map(len, side)) for side in (ours, theirs)
    ]


def test_a_judge_sees_both_orders(run_mode, llama, tmp_path):
    def respond(request):
        shown = material(request)
        number = QUESTIONS.index(shown["conversation"][0]["content"])
        ours = "B" if shown["A"] == "The data's." else "A"
        theirs = "AB".replace(ours, "")
        return completion(f"Winner: {[ours, ours, ours, 'A', theirs, 'who knows'][number]}")

    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": "The data's."} for row in PROMPTS])
    with serving(respond) as server:
        settings = {"judge.url": server.url, "judge.model": "m", "opponent": "data", "max_new_tokens": 4}
        metrics = run_mode("eval", None, settings | {"model.name_or_path": llama, "test_datasets": [data]}).summary[
            "eval_after"
        ]
    assert (metrics["eval/win_rate"], metrics["eval/unreadable_verdicts"], len(server.requests)) == (3.5 / 5, 1, 12)


@pytest.mark.parametrize(("metric", "asked"), [("eval/rouge1", {"text_metrics": True}), ("eval/win_rate", VOWELS)])
def test_early_stopping_follows_generated_replies(train, run_mode, metric, asked):
    asked = asked | {"max_new_tokens": 12}
    settings = (
        HELD_OUT | asked | {"eval_metric": metric, "early_stopping_patience": 2, "eval_every": 80, "n_epochs": 60}
    )
    trained = train("sft", tiny.sample_pairs(24), settings | {"lr": 0.02, "warmup": 0})
    metrics = [record[metric] for record in trained.evaluations[1:]]
    assert trained.summary["stopped_early"] and metrics.index(max(metrics)) == len(metrics) - 3
    assert len(set(metrics)) > 1
    again = run_mode("eval", None, asked | {"model.load_from": trained.folder})
    assert again.summary["eval_after"][metric] == pytest.approx(max(metrics))


def test_generating_replies_leaves_the_training_as_it_was(train):
    settings = HELD_OUT | {"model.use_peft": True, "model.peft.type": "loreft", "eval_every": 8}
    without, with_replies = (
        train("dpo", tiny.sample_pairs(24), settings | more) for more in ({"report_replies": 0}, VOWELS)
    )
    assert [step["loss"] for step in without.steps] == [step["loss"] for step in with_replies.steps]


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        (tiny.sample_pairs(3), {}, "test_datasets=[FILE]"),
        (PROMPTS, {}, "only a win rate"),
        (PROMPTS, VOWELS | {"test_fraction": 0.5}, "something to win against"),
        (PROMPTS, {"text_metrics": True, "test_fraction": 0.5}, "needs reference replies"),
    ],
)
def test_mistakes(run_mode, llama, rows, settings, words):
    assert words in run_mode("eval", rows, settings | {"model.name_or_path": llama}, 2)
