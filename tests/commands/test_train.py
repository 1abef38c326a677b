"""A training run's outputs, in each precision and from each kind of data."""

import math
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import plain, tiny
from tests.support.runs import PLAINLY, examples_for


@pytest.mark.parametrize(("loss", "precision"), [("dpo", "fp32"), ("kto", "fp32"), ("kto", "bf16"), ("dpo", "fp16")])
def test_unchanged_weights_get_no_rewards_though_the_model_has_dropout(train, tmp_path, monkeypatch, loss, precision):
    """Step 1 does not score the reference, so its update is made with lr=0, and step 2 is the one that tells."""
    monkeypatch.setattr("halotune.trainers.schedule.Schedule.lr_fraction", lambda _, index: float(index > 0))
    settings = {"model.name_or_path": tiny.save_model(tmp_path / "gpt2", "gpt2"), "precision": precision}
    _, unchanged, trained = train(
        loss, examples_for(loss), PLAINLY | settings | {"model.tokens_per_microbatch": 200}
    ).steps
    assert unchanged["loss"] == pytest.approx(math.log(2) if loss == "dpo" else 0.5, abs=1e-5)
    for name in ("rewards/chosen", "rewards/rejected", *["kl_raw"] * (loss == "kto")):
        assert unchanged[name] == pytest.approx(0, abs=2e-5) and abs(trained[name]) > 1e-4


def test_tiny_updates_to_16_bit_weights_are_made_and_saved(train, tmp_path):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    settings = PLAINLY | {"model.name_or_path": folder, "optimizer": "AdamW", "lr": 5e-7}
    exact, *runs = (train("dpo", examples_for("dpo"), settings | {"precision": x}) for x in ("fp32", "bf16", "fp16"))
    for run in runs:
        assert run.summary["saved_dtype"] == "float32"
        assert run.summary["changed_parameters"] > 0.95 * exact.summary["changed_parameters"] > 20_000
        assert run.steps[0]["grad_norm"] == pytest.approx(exact.steps[0]["grad_norm"], rel=0.05)


def test_large_updates_are_saved_in_the_models_own_dtype_and_counted_as_saved(train, tmp_path):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    run = train("sft", examples_for("sft"), PLAINLY | {"model.name_or_path": folder, "optimizer": "AdamW", "lr": 0.02})
    assert AutoModelForCausalLM.from_pretrained(run.folder / "FINAL").dtype == torch.bfloat16
    pairs = zip(run.model.parameters(), plain.load(folder).parameters(), strict=True)
    assert run.summary["changed_parameters"] == sum((new != old).sum().item() for new, old in pairs)


def test_kto_with_one_class_or_one_prompt(train):
    rows = [{"prompt": "Hi?", "completion": pair["chosen"], "label": "Good"} for pair in tiny.sample_pairs(9)]
    run = train("kto", rows, PLAINLY)
    assert [step["kl_raw"] for step in run.steps] == [0, 0, 0]
    assert run.steps[0]["loss"] == 0.5 > run.steps[-1]["loss"]
    assert not any("rewards/rejected" in step or "rewards/margin" in step for step in run.steps)


def test_a_negative_kl_estimate_is_logged_beside_the_clamped_one(train):
    rows = [{"prompt": pair["prompt"], "completion": pair["rejected"], "label": -1} for pair in tiny.sample_pairs(8)]
    last = train("kto", rows, PLAINLY).steps[-1]
    assert last["kl_raw"] < 0 == last["kl"]


@pytest.mark.parametrize("loss", ["sft", "dpo", "kto"])
def test_each_loss_learns_the_sample_and_says_so(train, capsys, loss):
    run = train(loss, "sample", {"lr": 3e-3, "model.batch_size": 16, "report_replies": 0})
    before, after = run.evaluations[0], run.evaluations[-1]
    assert after["eval/loss"] < 0.95 * before["eval/loss"]
    assert loss == "sft" or after["eval/accuracy"] > 0.8 > before["eval/accuracy"] == 0.5
    output = capsys.readouterr().out
    assert "tokens/s" in output and " left" in output and "\r" not in output
    assert f"{before['eval/loss']:.4f} -> {after['eval/loss']:.4f}" in output and str(run.folder / "FINAL") in output
    assert [step["step"] for step in run.steps] == list(range(1, run.summary["steps"] + 1))
    assert run.steps[-1]["examples"] == (400 if loss == "kto" else 200)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["max_length"] == 2048


def test_the_saved_model_stops_at_the_templates_end_of_turn(train, tmp_path):
    folder = tiny.save_model(
        tmp_path / "model", tokenizer=tiny.make_tokenizer(template=None, eos="</s>"), eos_token_id=1
    )
    (tmp_path / "chatml.jinja").write_text(tiny.CHATML)
    rows = [{"prompt": pair["prompt"], "completion": "Yes."} for pair in tiny.sample_pairs(60)]
    settings = {"model.name_or_path": folder, "template": tmp_path / "chatml.jinja", "lr": 0.02, "model.batch_size": 4}
    run = train("sft", rows, settings)
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "FINAL")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Well?"}], add_generation_prompt=True, return_tensors="pt"
    )
    reply = run.model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "Yes.<|im_end|>"


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs ../shared")
@pytest.mark.parametrize(("loss", "name", "per_pair"), [("kto", "hh", 2), ("dpo", "hh_harmless", 1), ("sft", "hh", 1)])
def test_real_hh_rows(train, loss, name, per_pair):
    run = train(loss, f"{name}@{tiny.SHARED / 'hh-rlhf'}", {"n_examples": 4, "n_eval_examples": 4, "max_new_tokens": 2})
    report = run.json("data_report.json")
    assert [(side["examples"], side["pairs"]) for side in report.values()] == [
        (1495 * per_pair, 1495),
        (299 * per_pair, 299),
    ]
    assert [side["dropped"] for side in report.values()] == [
        {"empty_reply": 4, "prompts_differ": 1},
        {"prompts_differ": 1},
    ]


def test_wandb_offline(train, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train("kto", examples_for("kto"), PLAINLY | {"wandb.enabled": True, "wandb.project": "a-project"})
    (log,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(text in log.read_bytes() for text in (b"a-project", b"kl_raw", str(run.steps[-1]["loss"]).encode()[:12]))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_finished_run_is_left_untouched_and_another_identity_is_refused(train, refused, capsys):
    rows, named = examples_for("dpo"), PLAINLY | {"exp_name": "mine"}
    run = train("dpo", rows, named)
    before = snapshot(run.folder)
    train("dpo", rows, named | {"model.tokens_per_microbatch": 50, "model.attention": "padded"})
    assert "already finished" in capsys.readouterr().out
    assert "loss.beta (0.1 then, 0.2 now)" in refused("dpo", rows, named | {"loss.beta": 0.2})
    assert "the data" in refused("dpo", rows[::-1], named)
    assert "would delete" in refused("dpo", rows, named | {"overwrite": True, "model.load_from": run.folder / "FINAL"})
    assert snapshot(run.folder) == before
    assert len(train("dpo", rows[:4], named | {"overwrite": True}).steps) == 1


def test_the_derived_name_follows_the_content_of_the_data_and_the_model(train, tmp_path, llama):
    folder = shutil.copytree(llama, tmp_path / "tiny")
    unnamed = PLAINLY | {"exp_name": None, "model.name_or_path": folder}

    def names_after(rows):
        train("sft", rows, unnamed)
        return [path.name for path in (tmp_path / "runs").iterdir()]

    (name,) = names_after(examples_for("sft"))
    assert name.startswith("sft-tiny-") and names_after(examples_for("sft")) == [name]
    tiny.save_model(folder, seed=5)
    assert len(names_after(examples_for("sft"))) == 2


def test_a_folder_that_is_not_a_run_is_never_overwritten(refused, tmp_path):
    (tmp_path / "runs" / "mine" / "FINAL").mkdir(parents=True)
    assert "no halotune run" in refused("sft", examples_for("sft"), {"exp_name": "mine", "overwrite": True})
