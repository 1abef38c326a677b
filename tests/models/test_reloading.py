"""A run's model is loaded as it was trained, whichever setting names it and from whichever folder."""

import json
import shutil
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import halotune
from halotune.cli import main
from halotune.runs.resolve import with_absolute_paths
from halotune.runs.settings import Settings
from halotune.settings import LabelerSettings, ModelSettings
from halotune.trainers.losses.paired import DPO
from tests.models.test_adapters import LORA, TOKENS
from tests.support import plain, tiny
from tests.support.runs import PLAINLY, Run, overrides

PAIRS = tiny.sample_pairs(4)
QLORA = LORA | {"model.quantization": "4bit"}


@pytest.fixture(scope="module")
def qlora(tmp_path_factory, llama):
    """Its FINAL/ is merged into the dequantized weights, so it is the model that was trained."""
    root = tmp_path_factory.mktemp("qlora")
    settings = {"loss": "sft", "model.name_or_path": llama, "datasets": [tiny.write_jsonl(root / "rows.jsonl", PAIRS)]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["halotune"])
        main(overrides(settings | PLAINLY | QLORA | {"precision": "fp32", "cache_dir": root, "exp_name": "run"}))
    return Run(root / "run")


@pytest.fixture
def copied(qlora, tmp_path):
    return shutil.copytree(qlora.folder / "adapter", tmp_path / "copied")


@pytest.fixture
def older(qlora, tmp_path):
    """As 0.2.0 wrote it: only the run's config.yaml records the quantization."""
    adapter = shutil.copytree(qlora.folder, tmp_path / "older") / "adapter"
    (adapter / "base_quantization.txt").unlink()
    return adapter


@pytest.mark.parametrize("adapter", ["copied", "older"])
def test_a_qlora_adapter_is_loaded_on_the_weights_that_it_was_trained_on(qlora, request, adapter):
    model = halotune.load(request.getfixturevalue(adapter))
    torch.testing.assert_close(model(TOKENS).logits, qlora.model(TOKENS).logits, atol=2e-5, rtol=1e-4)
    assert plain.largest_difference(model.merge_and_unload(), qlora.model) < 1e-6


def test_training_continues_from_a_qlora_adapter_on_quantized_weights(train, qlora, copied):
    run = train("sft", PAIRS, PLAINLY | {"model.load_from": copied})
    expected = plain.sft(qlora.model, None, tiny.make_tokenizer(), PAIRS)[0].item()
    assert run.steps[0]["loss"] == pytest.approx(expected, rel=1e-5)
    assert (run.folder / "adapter/base_quantization.txt").read_text() == "4bit\n"


def test_a_run_that_began_unquantized_from_a_qlora_adapter_resumes_unquantized(
    train, fails, copied, monkeypatch, capsys
):
    settings = PLAINLY | {"model.load_from": copied, "exp_name": None, "model.batch_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr("halotune.commands.job.quantization_of", lambda _: None)
        patch.setattr("halotune.runtime.signals.StopRequest.__call__", lambda _: True)
        fails("sft", PAIRS, settings, status=75)
    train("sft", PAIRS, settings)
    assert "Resuming after step 1" in capsys.readouterr().out


def test_a_qlora_adapter_is_quantized_as_policy_reference_and_opponent(run_mode, qlora, copied, tmp_path):
    data = {"test_datasets": [tiny.write_jsonl(tmp_path / "test.jsonl", PAIRS)], "max_new_tokens": 12}
    final = qlora.folder / "FINAL"
    for models in (
        {"model.load_from": copied, "model.reference": final, "opponent": final},
        {"model.load_from": final, "model.reference": copied, "opponent": copied},
    ):
        run = run_mode(
            "eval", None, data | models | {"labeler.function": "tests.support.rewards.vowels", "loss": "dpo"}
        )
        metrics = run.summary["eval_after"]
        assert [metrics["eval/rewards/chosen"], metrics["eval/rewards/rejected"]] == pytest.approx([0, 0], abs=1e-4)
        ours, theirs = (
            [line["completion"] for line in run.lines(f"replies/{name}.jsonl")] for name in ("model", "opponent")
        )
        assert ours == theirs


def test_a_qlora_reward_model_scores_on_quantized_weights(train, run_mode):
    trained = train("bradley-terry", PAIRS, PLAINLY | LORA | {"model.quantization": "8bit"})
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    run = run_mode("label", rows, {"labeler.reward_model": trained.folder / "adapter", "feedback": "scored"})
    model = AutoModelForSequenceClassification.from_pretrained(trained.folder / "FINAL")
    tokenizer = tiny.make_tokenizer()
    sequences = ([*prompt, *reply] for prompt, reply in (plain.tokenize(tokenizer, *row.values()) for row in rows))
    expected = [model(torch.tensor([tokens])).logits.item() for tokens in sequences]
    assert [line["score"] for line in run.lines("scored.jsonl")] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("way", "folder"), [({}, ""), (LORA, "adapter")])
def test_ppo_continues_with_its_critic(train, way, folder):
    first = train("ppo", PAIRS, PLAINLY | way | {"loss.critic_coef": 1})
    # With no loss of its own, the critic stays as it was loaded.
    second = train("ppo", PAIRS, PLAINLY | {"model.load_from": first.folder / folder, "loss.critic_coef": 0})
    before, after = (load_file(run.folder / "value_head.safetensors") for run in (first, second))
    assert before["weight"].abs().max() > 1e-4
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_a_run_folder_can_be_given_as_the_model(train, refused, qlora, tmp_path, capsys):
    settings = PLAINLY | {"exp_name": None, "model.name_or_path": "''"}
    train("dpo", PAIRS, settings | {"model.load_from": qlora.folder})
    (config,) = tmp_path.glob("runs/*/config.yaml")
    assert yaml.safe_load(config.read_text())["model"]["load_from"] == str(qlora.folder / "FINAL")
    for same in ({"model.load_from": qlora.folder / "FINAL"}, {"model.name_or_path": qlora.folder}):
        train("dpo", PAIRS, settings | same)
        assert "already finished" in capsys.readouterr().out

    unfinished = shutil.copytree(qlora.folder, tmp_path / "unfinished", ignore=shutil.ignore_patterns("FINAL"))
    for name in ("model.load_from", "model.reference"):
        assert "has no FINAL/ yet" in refused("dpo", PAIRS, {name: unfinished})


def test_a_run_on_relative_paths_is_evaluated_from_another_folder(train, run_mode, tmp_path, monkeypatch):
    for folder, rows in (("here", tiny.sample_pairs(10)), ("there", tiny.sample_pairs(10, start=50))):
        (tmp_path / folder).mkdir()
        tiny.write_jsonl(tmp_path / folder / "pairs.jsonl", rows)
    monkeypatch.chdir(tmp_path / "here")
    trained = train("dpo", "pairs.jsonl", {"test_fraction": 0.3, "lr": 0.003, "report_replies": 0})
    assert str(tmp_path) not in (trained.folder / "FINAL/README.md").read_text()
    monkeypatch.chdir(tmp_path / "there")
    run = run_mode("eval", None, {"model.load_from": trained.folder, "report_replies": 0})
    assert run.summary["eval_after"] == pytest.approx(trained.summary["eval_after"], rel=1e-3, abs=1e-4)


def test_paths_are_made_absolute_and_names_are_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("hh", "sample", "data", "copy", "auto", "other"):
        (tmp_path / name).mkdir()
    for name in ("mine.py", "blob"):
        (tmp_path / name).touch()
    (tmp_path / "link.csv").symlink_to("blob")  # Only the link's name tells the format.

    def saved(**given):
        return with_absolute_paths(Settings(loss=DPO(), model=ModelSettings(name_or_path="owner/model"), **given))

    names = ("hh", "sample", "owner/data:part", "package.module.rows")
    kept = saved(datasets=names, opponent="data", labeler=LabelerSettings(reward_model="owner/judge"))
    assert (kept.datasets, kept.test_datasets, kept.template, kept.opponent) == (names, None, "auto", "data")
    assert (kept.model.name_or_path, kept.labeler.reward_model) == ("owner/model", "owner/judge")

    labeler = LabelerSettings(function="mine.py:score")
    moved = saved(datasets=("hh@copy", "mine.py:rows"), test_datasets=("link.csv",), opponent="other", labeler=labeler)
    assert [*moved.datasets, *moved.test_datasets, moved.opponent, moved.labeler.function] == [
        f"hh@{tmp_path}/copy",
        *(f"{tmp_path}/{name}" for name in ("mine.py:rows", "link.csv", "other", "mine.py:score")),
    ]


def test_new_data_is_read_as_the_run_read_its_own(train, run_mode, tmp_path):
    def starred(rows):
        return [
            {"Asked": row["prompt"], "completion": row["completion"], "Stars": 2 + 3 * row["label"]} for row in rows
        ]

    reading = {"columns.prompt": "Asked", "columns.label": "Stars", "labels.threshold": 4}
    model = {"model.load_from": train("kto", starred(tiny.as_binary(PAIRS)), PLAINLY | reading).folder}
    rows = tiny.as_binary(tiny.sample_pairs(3, start=20))[:5]
    for name, new, typed in (
        ("alike", starred(rows), {}),
        ("usual", [row | {"label": int(row["label"])} for row in rows], {}),
        ("renamed", json.loads(json.dumps(starred(rows)).replace('"Asked"', '"Q"')), {"columns.prompt": "Q"}),
    ):
        data = {"test_datasets": [tiny.write_jsonl(tmp_path / f"{name}.jsonl", new)], "report_replies": 0}
        counts = run_mode("eval", None, model | data | typed).json("data_report.json")["test"]
        assert (counts["desirable"], counts["undesirable"]) == (3, 2), name


def test_a_continued_ppo_run_is_first_evaluated_with_its_critic(train, run_mode):
    rows, settings = tiny.sample_pairs(10), {"test_fraction": 0.3, "loss.critic_coef": 1, "lr": 0.01}
    first = train("ppo", rows, settings)
    second = train("ppo", rows, settings | {"model.load_from": first.folder})
    apart = run_mode("eval", None, {"model.load_from": second.folder})
    assert second.summary["eval_before"]["eval/loss"] == pytest.approx(apart.summary["eval_before"]["eval/loss"], 1e-4)


def test_a_qlora_adapter_can_be_the_reference_of_a_sharded_run(train, copied, qlora):
    sharded = train("dpo", PAIRS, PLAINLY | {"model.reference": copied, "distributed": "fsdp"})
    merged = train("dpo", PAIRS, PLAINLY | {"model.reference": qlora.folder})
    assert sharded.steps[0]["loss"] == pytest.approx(merged.steps[0]["loss"], rel=1e-4)


def test_another_safetensors_file_does_not_let_a_pickled_adapter_load(fails, copied):
    weights = copied / "adapter_model.safetensors"
    torch.save(load_file(weights), copied / "adapter_model.bin")
    weights.rename(copied / "other.safetensors")
    assert "model.allow_pickle=true" in fails("sft", PAIRS, PLAINLY | {"model.load_from": copied})


def test_new_data_is_read_with_the_runs_label_inside_a_cell(train, run_mode, tmp_path):
    rows = [
        {"prompt": row["prompt"], "completion": row["completion"], "meta": {"ok": row["label"]}}
        for row in tiny.as_binary(tiny.sample_pairs(5))
    ]
    run = train("kto", rows[:4], PLAINLY | {"columns.label": "meta.ok"})
    new = {"model.load_from": run.folder, "test_datasets": [tiny.write_jsonl(tmp_path / "new.jsonl", rows[4:])]}
    assert run_mode("eval", None, new).json("data_report.json")["test"]["undesirable"] == 3
