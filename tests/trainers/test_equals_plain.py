"""Whole runs against the plain implementation."""

import math
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.runs import PLAIN_LOSSES, PLAINLY, assert_same_steps, examples_for


@pytest.mark.parametrize("loss", PLAIN_LOSSES)
@pytest.mark.parametrize(
    ("tokens", "attention"), [(1, "auto"), (200, "sdpa"), (100_000, "auto"), (1, "padded"), (400, "padded")]
)
def test_loss_gradient_and_weights(train, llama, loss, tokens, attention):
    rows = examples_for(loss, 16)
    run = train(loss, rows, PLAINLY | {"model.tokens_per_microbatch": tokens, "model.attention": attention})
    model, steps = plain.train(llama, PLAIN_LOSSES[loss], rows, 4, 0.05)
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 1e-6 < 1e-3 < plain.largest_difference(model, plain.load(llama))
    assert run.summary["attention"] == ("padded" if attention == "padded" else "sdpa")


@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop", "Adagrad"])
def test_other_optimizers(train, llama, optimizer):
    # With the usual eps, an update follows the sign of a gradient that is only rounding error.
    options = {"eps": 1e-4, "weight_decay": 0.1}
    settings = {"optimizer": optimizer, "lr": 1e-3, "optimizer_args.eps": 1e-4, "weight_decay": 0.1}
    run = train("sft", examples_for("sft"), PLAINLY | settings)
    make_optimizer = partial(getattr(torch.optim, optimizer), **options)
    model, steps = plain.train(llama, plain.sft, examples_for("sft"), 4, 1e-3, make_optimizer)
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 1e-6


def test_kto_with_a_positive_z_unequal_classes_and_uneven_prompts(train, llama):
    pairs = tiny.sample_pairs(6)
    rows = [{"prompt": pairs[i]["prompt"], "completion": pairs[i % 3]["chosen"], "label": True} for i in range(6)]
    rows = [*rows, *tiny.as_binary(pairs[:1]), *rows[::-1], *tiny.as_binary(pairs[1:2])]
    run = train("kto", rows, PLAINLY | {"model.batch_size": 8, "loss.beta": 0.3})
    model, steps = plain.train(llama, plain.kto, rows, 8, 0.05, beta=0.3, w_d=16 / 2 / 14, w_u=16 / 2 / 2)
    assert steps[1]["kl"] > 0.1
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 1e-6


def test_kto_reads_a_pair_as_its_chosen_row_then_its_rejected_row(train):
    pairs, odd_steps = tiny.sample_pairs(6), PLAINLY | {"model.batch_size": 3}
    from_pairs, from_rows = train("kto", pairs, odd_steps), train("kto", tiny.as_binary(pairs), odd_steps)
    assert [step["loss"] for step in from_pairs.steps] == [step["loss"] for step in from_rows.steps]
    assert plain.largest_difference(from_pairs.model, from_rows.model) == 0


@pytest.mark.parametrize("loss", ["dpo", "kto"])
def test_later_epochs_keep_the_starting_reference(train, llama, loss):
    rows = examples_for(loss, 8)
    run = train(loss, rows, PLAINLY | {"n_epochs": 3})
    assert_same_steps(run.steps, plain.train(llama, PLAIN_LOSSES[loss], rows * 3, 4, 0.05)[1])


@pytest.mark.parametrize("loss", PLAIN_LOSSES)
def test_evaluation(train, llama, tmp_path, loss):
    held_out = examples_for(loss, 24)[-10:]
    test_file = tiny.write_jsonl(tmp_path / "test.jsonl", held_out)
    run = train(loss, examples_for(loss), PLAINLY | {"test_datasets": [test_file], "eval_every": 8})
    assert [record["step"] for record in run.evaluations] == [0, 2, 3]

    start, tokenizer = plain.load(llama), AutoTokenizer.from_pretrained(llama)
    for record, model in ((run.evaluations[0], start), (run.evaluations[-1], run.model)):
        value, metrics = PLAIN_LOSSES[loss](model, start, tokenizer, held_out)
        assert_same_steps(
            [record], [{f"eval/{name}": x for name, x in (metrics | {"loss": value.item()}).items()}], 1e-4
        )
        good = [(row["prompt"], row.get("chosen") or row["completion"]) for row in held_out if row.get("label", True)]
        logps = torch.cat([plain.token_logps(model, *plain.tokenize(tokenizer, *row)) for row in good])
        assert record["eval/perplexity"] == pytest.approx(math.exp(-logps.mean().item()), rel=1e-4)


def test_accuracy_of_binary_rows_and_of_mean_logps(train, llama, tmp_path):
    pairs = tiny.sample_pairs(12, start=20)
    tokens = partial(plain.tokenize, AutoTokenizer.from_pretrained(llama))

    def trained_with(rows):
        test_file = tiny.write_jsonl(tmp_path / "test.jsonl", rows)
        run = train("kto", examples_for("kto"), PLAINLY | {"test_datasets": [test_file]})
        return run.model, run.evaluations[-1]

    model, metrics = trained_with(tiny.as_binary(pairs))
    rows, start = tiny.as_binary(pairs), plain.load(llama)
    ratios = [plain.log_ratio(model, start, *tokens(row["prompt"], row["completion"])) for row in rows]
    right = [(r > metrics["eval/kl"]) == row["label"] for r, row in zip(ratios, rows, strict=True)]
    assert metrics["eval/accuracy"] == pytest.approx(sum(right) / len(right))

    model, metrics = trained_with(pairs)
    means = [
        [plain.token_logps(model, *tokens(p["prompt"], p[c])).mean() for c in ("chosen", "rejected")] for p in pairs
    ]
    assert metrics["eval/logp_accuracy"] == pytest.approx(sum(good > bad for good, bad in means) / len(pairs))


def test_a_named_reference(train, llama, tmp_path):
    other, rows = tiny.save_model(tmp_path / "other", seed=1), examples_for("dpo")
    run = train("dpo", rows, PLAINLY | {"model.reference": other})
    assert_same_steps(run.steps, plain.train(llama, plain.dpo, rows, 4, 0.05, reference=plain.load(other))[1])
    assert abs(run.steps[0]["loss"] - math.log(2)) > 0.01


def test_a_conversation_scores_every_assistant_turn(train, llama):
    first, second = tiny.sample_pairs(2)
    texts = [first["prompt"], first["chosen"], second["prompt"], second["chosen"]]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    run = train("sft", [{"messages": messages}], PLAINLY)
    turn_by_turn = [first, {"prompt": messages[:3], "chosen": second["chosen"]}]
    assert_same_steps(run.steps, plain.train(llama, plain.sft, turn_by_turn, 4, 0.05)[1])


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_each_architecture_equals_its_own_eager_pass(train, tmp_path, architecture):
    folder = tiny.save_model(tmp_path / "model", architecture)
    rows = [{"prompt": "Hi?", "chosen": "Yes.", "rejected": tiny.sample_pairs(1)[0]["rejected"]}, *tiny.sample_pairs(3)]
    settings = {"model.name_or_path": folder, "model.batch_size": 2, "model.activation_checkpointing": True}
    run = train("dpo", rows, PLAINLY | settings)
    model, steps = plain.train(folder, plain.dpo, rows, 2, 0.05)
    assert run.summary["attention"] == ("padded" if architecture in ("mamba", "lfm2", "bloom") else "sdpa")
    assert_same_steps(run.steps, steps)
    assert plain.largest_difference(run.model, model) < 2e-6
