"""Reward models and classifiers as labelers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.commands.test_label import SAMPLES
from tests.support import tiny
from tests.support.runs import PLAINLY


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
