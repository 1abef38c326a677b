"""mode=label, with a function."""

import pytest

from tests.support.runs import PLAINLY

REPLIES = {"One": ["a", "bbbb", "cc", "ddddddd", "eee"], "Two": ["ff", "gg"], "Three": ["hhhhhh"]}
SAMPLES = [{"prompt": prompt, "completion": reply} for prompt, replies in REPLIES.items() for reply in replies]
LENGTH = {"labeler.function": "tests.support.rewards.length"}


def test_each_form_of_feedback_is_right_and_trains_as_it_is(run_mode, train):
    binary, paired, scored = (run_mode("label", SAMPLES, LENGTH | {"loss": loss}) for loss in ("kto", "dpo", "grpo"))
    assert [row["completion"] for row in binary.lines("feedback.jsonl") if row["label"]] == [
        "bbbb",
        "ddddddd",
        "hhhhhh",
    ]
    assert [(row["chosen"], row["rejected"]) for row in paired.lines("feedback.jsonl")] == [
        ("ddddddd", "a"),
        ("bbbb", "cc"),
    ]
    assert [row["score"] for row in scored.lines("feedback.jsonl")] == [1, 4, 2, 7, 3, 2, 2, 6]
    for loss, run, n_examples in (("kto", binary, 8), ("sft", binary, 3), ("dpo", paired, 2), ("grpo", scored, 8)):
        assert (
            train(loss, run.folder / "feedback.jsonl", PLAINLY).json("data_report.json")["train"]["examples"]
            == n_examples
        )


def test_scores_become_other_feedback_without_a_labeler(run_mode):
    scores = run_mode("label", SAMPLES, LENGTH).folder / "scored.jsonl"
    assert [row["label"] for row in run_mode("label", scores, {"labels.threshold": 7}).lines("feedback.jsonl")].count(
        True
    ) == 1


def test_no_verdict_is_counted_and_left_out(run_mode):
    run = run_mode(
        "label",
        [*SAMPLES, {"prompt": "Four", "completion": "?"}],
        {"labeler.function": "tests.support.rewards:is_short"},
    )
    assert [row["label"] for row in run.lines("feedback.jsonl")] == [len(row["completion"]) < 3 for row in SAMPLES]
    assert (run.summary["samples"], run.summary["unreadable"]) == (9, 1)


@pytest.mark.parametrize(
    ("rows", "settings", "status", "words"),
    [
        (SAMPLES, {}, 2, "needs something to score"),
        (SAMPLES, LENGTH | {"labeler.reward_model": "x"}, 2, "both set"),
        (SAMPLES, {"labeler.function": "tests.support.rewards.words"}, 2, "returned 'good' for"),
        (SAMPLES, {"labeler.function": "tests.support.tiny.as_binary"}, 2, "two arguments"),
        (SAMPLES[-2:], LENGTH | {"feedback": "paired"}, 2, "n_samples=2"),
        (SAMPLES[5:7], LENGTH, 1, "do not tell the replies apart"),
        (SAMPLES, {"judge.model": "m", "judge.url": "http://me:secret@127.0.0.1/v1"}, 2, "no key or password"),
    ],
)
def test_mistakes(run_mode, rows, settings, status, words):
    assert words in run_mode("label", rows, settings, status)
