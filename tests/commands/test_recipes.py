"""The cases of docs/recipes.md, on tiny models."""

import copy
import math

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.support import plain, tiny
from tests.support.runs import PLAINLY, assert_same_steps, examples_for


def test_kto_on_binary_rows_with_a_qwen_model_and_checkpointing(train, tmp_path):
    folder = tiny.save_model(tmp_path / "qwen", "qwen2")
    run = train("kto", examples_for("kto", 40), {"model.name_or_path": folder, "model.activation_checkpointing": True})
    assert run.summary["activation_checkpointing"]
    assert not any(
        new.equal(old) for new, old in zip(run.model.parameters(), plain.load(folder).parameters(), strict=True)
    )


def test_qlora_sft_with_new_tokens_a_plateau_schedule_and_early_stopping(train, llama, tmp_path):
    pairs = [
        pair | {"prompt": f"<ask>{pair['prompt']}", "chosen": f"<say>{pair['chosen']}"}
        for pair in tiny.sample_pairs(24)
    ]
    settings = {
        "test_datasets": [tiny.write_jsonl(tmp_path / "test.jsonl", pairs[8:])],
        "model.use_peft": True,
        "model.quantization": "4bit",
        "model.added_tokens": ["'<ask>'", "'<say>'"],
        "optimizer": "PagedAdamW8bit",
        "schedule": "plateau",
        "early_stopping_patience": 4,
        **{"lr": 0.01, "warmup": 0, "n_epochs": 100, "eval_every": 8},
    }
    run = train("sft", pairs[:8], settings)

    losses = [record["eval/loss"] for record in run.evaluations]
    best = losses.index(min(losses))
    assert run.summary["stopped_early"] and 0 < best == run.summary["saved_step"] == run.summary["steps"] - 4
    assert run.steps[-1]["lr"] == run.steps[best]["lr"] / 2
    assert [record["eval/perplexity"] for record in run.evaluations] == pytest.approx(
        list(map(math.exp, losses)), rel=1e-5
    )
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "FINAL")
    assert plain.sft(run.model, None, tokenizer, pairs[8:])[0].item() == pytest.approx(losses[best], rel=1e-5)

    from_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter").merge_and_unload()
    for table in ("get_input_embeddings", "get_output_embeddings"):
        merged, adapted, start = (
            getattr(model, table)().weight for model in (run.model, from_adapter, plain.load(llama))
        )
        torch.testing.assert_close(adapted[420:], merged[420:])
        assert (merged[420:] - start.mean(0)).abs().amax(1).min() > 1e-3


def test_dpo_from_an_sft_adapter_uses_the_loaded_adapter_as_its_reference(train, llama):
    adapter = train("sft", examples_for("sft"), PLAINLY | {"model.use_peft": True, "lr": 1}).folder / "adapter"
    rows, base = examples_for("dpo", 8), plain.load(llama)
    start = peft.PeftModel.from_pretrained(plain.load(llama), adapter, is_trainable=True).eval()
    _, against_base = plain.train(llama, plain.dpo, rows, 4, 0.05, model=copy.deepcopy(start), reference=base)
    model, steps = plain.train(llama, plain.dpo, rows, 4, 0.05, model=start)
    merged = model.merge_and_unload()

    for use_peft in (False, True):
        settings = {"model.load_from": adapter, "model.use_peft": use_peft, "model.activation_checkpointing": True}
        run = train("dpo", rows, PLAINLY | settings)
        # Step 1 does not score the reference. Step 2 shows that it is the adapted model, and not its base.
        assert abs(run.steps[1]["loss"] - against_base[1]["loss"]) > 1e-2
        assert_same_steps(run.steps, steps)
        assert plain.largest_difference(run.model, merged) < 1e-6


def test_kto_from_a_csv_with_text_labels_in_fp16(train, tmp_path):
    lines = [
        f'"{pair["prompt"]}","{pair["rejected" if i % 4 else "chosen"]}",{"Bad" if i % 4 else "Good"}'
        for i, pair in enumerate(pair for pair in tiny.sample_pairs(200) if '"' not in "".join(pair.values()))
    ][:160]
    (tmp_path / "feedback.csv").write_text("\n".join(["prompt,completion,label", *lines]))
    settings = {"precision": "fp16", "test_fraction": 0.2, "lr": 3e-3, "model.batch_size": 16, "n_epochs": 2}
    run = train("kto", tmp_path / "feedback.csv", settings | {"report_replies": 0, "eval_every": 256})
    assert [(side["desirable"], side["undesirable"]) for side in run.json("data_report.json").values()] == [
        (32, 96),
        (8, 24),
    ]
    first, last = run.steps[0], run.steps[-1]
    assert first["loss_scale"] > 1 and run.summary["skipped_steps"] == 0
    assert last["loss"] < first["loss"] - 0.05 and 0 < last["grad_norm"] != first["grad_norm"]
    assert last["rewards/margin"] > 0
