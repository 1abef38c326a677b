"""mode=label, with a function or a reward model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import tiny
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


def test_a_language_model_is_no_reward_model(run_mode, llama):
    assert "no trained head" in run_mode("label", SAMPLES, {"labeler.reward_model": llama}, 2)


@pytest.mark.parametrize("folder", ["", "adapter"])
def test_a_trained_reward_model_scores_as_it_does_alone(run_mode, train, folder):
    trained = train("bradley-terry", tiny.sample_pairs(8), PLAINLY | {"model.use_peft": True})
    run = run_mode("label", SAMPLES, {"labeler.reward_model": trained.folder / folder, "feedback": "scored"})
    model = AutoModelForSequenceClassification.from_pretrained(trained.folder / "FINAL")
    tokenizer = AutoTokenizer.from_pretrained(trained.folder / "FINAL")
    for row in run.lines("feedback.jsonl"):
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        expected = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert row["score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "gpt2"])
def test_a_classifier_gives_the_probability_of_the_good_class(run_mode, tmp_path, architecture):
    sizes = tiny.SIZES | {"id2label": {0: "rude", 1: "polite", 2: "other"}, "max_position_embeddings": 16}
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(architecture, **sizes)).eval()
    tokenizer = tiny.make_tokenizer(template=None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "classifier")
    rows = [*SAMPLES, {"prompt": "A long question. " * 9, "completion": "zz"}]
    settings = {"labeler.reward_model": tmp_path / "classifier"}
    assert "rude, polite, other" in run_mode("label", rows, settings, 2)
    for row in run_mode("label", rows, settings | {"labeler.good_class": "Polite"}).lines("feedback.jsonl"):
        tokens = tokenizer(row["prompt"], row["completion"], return_tensors="pt")["input_ids"][:, -16:]
        expected = model(tokens).logits.softmax(-1)[0, 1].item()
        assert (row["score"], row["label"]) == (pytest.approx(expected, abs=1e-5), expected >= 0.5)
