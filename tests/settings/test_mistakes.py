"""A mistake in the settings or the data ends with status 2 and a message, before any weights load."""

import json
import subprocess
import sys

import pytest

from tests.support import tiny

PAIR = json.dumps(tiny.sample_pairs(1)[0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"n_epoch": 2}, "Did you mean n_epochs?"),
        ({"++model.batchsize": 2}, "Did you mean model.batch_size?"),
        ({"batch_size": 2}, "Did you mean model.batch_size?"),
        ({"+loss.betta": 2}, "Did you mean loss.beta?"),
        ({"wandb.enable": True}, "Did you mean wandb.enabled?"),
        ({"train_datasets": ["hh"]}, "Here, use datasets"),
        ({"model.policy_dtype": "bfloat16"}, "Here, use precision"),
        ({"model.block_name": "LlamaDecoderLayer"}, "layer classes are found"),
        ({"loss": "ktp"}, "Did you mean kto?"),
        ({"model": "owner/name"}, "model=hf model.name_or_path=owner/name"),
        ({"lr": "fast"}, "lr=fast is not valid"),
        ({"lr": "nan"}, "lr=nan is not valid"),
        ({"lr": 0}, "lr=0 cannot change any weight"),
        ({"loss.beta": -1}, "loss.beta=-1 is not valid"),
        ({"model.batch_size": 0}, "model.batch_size=0 is not valid"),
        ({"model.tokens_per_microbatch": "many"}, "or 'auto'"),
        ({"precision": "fp8"}, "'fp32', 'bf16' or 'fp16'"),
        ({"datasets": "hh"}, "datasets=[hh]"),
        ({"datasets": "[a b"}, "Cannot read the argument datasets=[a b"),
        ({"datasets": []}, "datasets is required"),
        ({"datasets": ["missing.jsonl"]}, "no file missing.jsonl"),
        ({"datasets": ["hh@missing"]}, "no folder missing"),
        ({"optimizer": "AdmW"}, "Did you mean AdamW?"),
        ({"optimizer": "LBFGS"}, "optimizer=LBFGS cannot"),
        ({"optimizer_args.beta": 0.9}, "argument 'beta'"),
        ({"optimizer_args.betas": [0.9]}, "optimizer=AdamW cannot"),
        ({"humanline": True, "model.reference": "other"}, "follows the policy"),
        ({"template": "missing.jinja"}, "template=missing.jinja"),
        ({"model.name_or_path": "./missing"}, "no folder ./missing"),
        ({"model.name_or_path": "''"}, "needs model.name_or_path"),
        ({"model.max_length": 64, "model.max_prompt_length": 64}, "no room for a reply"),
        ({"model.quantization": "4bit"}, "Add model.use_peft=true"),
        ({"model.peft.lora_r": 8}, "Add model.use_peft=true"),
        ({"model.use_peft": True, "model.peft.type": "lorra"}, "Did you mean lora?"),
        ({"model.use_peft": True, "model.peft.use_dorra": True}, "Did you mean use_dora?"),
        ({"model.use_peft": True, "model.peft.type": "prefix_tuning"}, "cannot be merged"),
        ({"model.use_peft": True, "model.peft.type": "loreft", "model.peft.layers": [9]}, "from 0 to 1"),
        ({"schedule": "plateau", "test_fraction": 0}, "nothing is evaluated"),
        ({"early_stopping_patience": 1, "test_fraction": 0.5, "eval_metric": "eval/bleu"}, "It has: eval/loss"),
    ],
)
def test_settings(refused, settings, expected):
    message = refused("dpo", tiny.sample_pairs(4), settings)
    assert expected in message
    assert message.startswith("halotune: ") and message.count("\n") == 1


def test_the_real_program_prints_the_message_and_no_traceback(tmp_path):
    """In the tests above an exception would go to pytest, and never to standard error."""
    command = [sys.executable, tiny.ROOT / "train.py", "loss=dpo", "model=smollm135m", "datasets=[sample]", "n_epoch=2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("halotune: ") and "Did you mean n_epochs?" in line


@pytest.mark.parametrize(
    ("loss", "content", "expected"),
    [
        ("dpo", "", "is empty"),
        ("dpo", f"{PAIR}\n\n{PAIR[:-5]}\n", "row 3: not valid JSON"),
        ("dpo", f"{PAIR}\n7\n", "row 2: each row must be"),
        ("dpo", '{"prompt": "a", "chosen": 5, "rejected": "b"}', "row 1, column 'chosen'"),
        ("dpo", '{"ask": "a", "said": "b"}', "the columns ask, said match no known shape"),
        ("dpo", '{"prompt": "a", "chosen": "b", "rejected": "b"}', "1 for tie"),
        ("dpo", '{"prompt": "a", "chosen": " ", "rejected": "b"}', "1 for empty_reply"),
        ("dpo", '{"prompt": "a", "completion": "b", "label": true}', "loss=kto"),
        ("kto", '{"prompt": "a", "completion": "b", "label": 5}', "row 1, column 'label'"),
        ("kto", '{"prompt": "a", "completion": "b", "label": null}', "1 for unrated"),
        ("kto", '{"prompt": "a", "completion": "b"}', "needs a 'label' column"),
        ("sft", '{"prompt": "a", "completion": "b", "label": "False"}', "1 for undesirable"),
        ("sft", '{"prompt": "a", "completion": "\\ud83d"}', "row 1: the text holds half"),
        ("sft", '{"messages": [{"role": "robot", "content": "a"}]}', "row 1, column 'messages'"),
    ],
)
def test_data(refused, tmp_path, loss, content, expected):
    (tmp_path / "rows.jsonl").write_text(content)
    message = refused(loss, tmp_path / "rows.jsonl")
    assert expected in message
    assert "rows.jsonl" in message or "nothing is left" in message


def test_too_many_cut_replies_are_refused_with_a_length_that_fits(refused, train):
    message = refused("sft", tiny.sample_pairs(20), {"model.max_length": 40, "test_fraction": 0})
    enough = int(message.split("Set model.max_length=")[1].split(",")[0])
    run = train("sft", tiny.sample_pairs(20), {"model.max_length": enough, "test_fraction": 0})
    assert run.json("data_report.json")["train"]["truncated"] == 2


def test_a_model_that_cannot_fit_is_refused_before_it_is_fetched(refused, tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"hidden_size": 2**16, "intermediate_size": 2**20}
    (folder / "config.json").write_text(json.dumps(config))
    assert "model.use_peft=true" in refused("sft", tiny.sample_pairs(4), {"model.name_or_path": folder})


def test_a_model_or_dataset_that_cannot_be_downloaded(refused, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert "local copy" in refused("sft", tiny.sample_pairs(4), {"model.name_or_path": "no-such/model"})
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", "/nonexistent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "/nonexistent")
    assert "datasets=[hh_helpful@FOLDER]" in refused("sft", "hh_helpful")


def test_pickled_weights_load_only_when_asked(fails, train, tmp_path):
    import torch

    folder = tiny.save_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(tiny.make_model().state_dict(), folder / "pytorch_model.bin")
    assert "model.allow_pickle=true" in fails("sft", tiny.sample_pairs(4), {"model.name_or_path": folder})
    run = train("sft", tiny.sample_pairs(4), {"model.name_or_path": folder, "model.allow_pickle": True})
    assert run.summary["changed_parameters"] > 0
