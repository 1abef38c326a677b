"""Each guard fires when its fault is injected, and none fires on a healthy run."""

from itertools import count

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama import modeling_llama

from halotune.models.scorer import Scorer
from halotune.trainers.objective import Objective
from tests.support import plain, tiny
from tests.support.runs import PLAINLY, assert_same_steps, examples_for

ROWS = examples_for("sft", 48)


def alter_output(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def inject_in_steps(monkeypatch, steps, change):
    """Changes the loss that these steps train on. Each step has one micro-batch."""
    numbers = count(1)
    alter_output(
        monkeypatch, Objective, "microbatch_loss", lambda loss: change(loss) if next(numbers) in steps else loss
    )


@pytest.mark.parametrize(
    ("owner", "change", "settings", "expected"),
    [
        (modeling_llama.LlamaRMSNorm, torch.Tensor.detach, {}, "No gradient reaches model.embed_tokens"),
        (modeling_llama.LlamaMLP, torch.Tensor.detach, {}, "No gradient reaches model.layers.0.mlp.gate_proj"),
        (modeling_llama.LlamaRMSNorm, torch.Tensor.detach, {"model.use_peft": True}, "element 0 of tensors"),
        (modeling_llama.LlamaRMSNorm, lambda x: x.detach() + 0 * x, {}, "exactly zero throughout model.layers.0"),
    ],
)
def test_a_detached_graph_is_found_before_step_one(fails, monkeypatch, tmp_path, owner, change, settings, expected):
    alter_output(monkeypatch, owner, "forward", change)
    assert expected in fails("sft", ROWS, settings, status=1)
    assert not list(tmp_path.glob("runs/*/metrics.jsonl"))


def test_everything_frozen(fails, monkeypatch):
    from halotune.models import prepare

    alter_output(monkeypatch, prepare, "load_base", lambda model: model.requires_grad_(False))
    assert "No parameter is trainable" in fails("sft", ROWS, status=1)


def test_updates_that_round_away_stop_the_run_within_a_few_steps(fails, tmp_path):
    assert "did not change in 5 updates, up to step 5" in fails("sft", ROWS, PLAINLY | {"lr": 1e-30}, status=1)
    assert "The weights did not change" in fails("sft", ROWS[:8], PLAINLY | {"lr": 1e-30}, status=1)
    assert not list(tmp_path.glob("runs/*/FINAL")) and not list(tmp_path.glob("runs/*/summary.json"))


def test_a_save_dtype_that_would_erase_everything_fails(fails, tmp_path):
    folder = tiny.save_model(tmp_path / "model", dtype=torch.bfloat16)
    settings = PLAINLY | {"model.name_or_path": folder, "save_dtype": "bf16", "lr": 1e-8}
    assert "use save_dtype=auto" in fails("sft", ROWS[:8], settings, status=1)


@pytest.mark.parametrize("fault", [lambda loss: loss * torch.nan, lambda loss: loss + torch.inf])
def test_one_bad_step_is_skipped_and_never_reaches_the_weights(train, llama, monkeypatch, fault):
    inject_in_steps(monkeypatch, {2}, fault)
    run = train("sft", ROWS[:12], PLAINLY)
    assert run.summary["skipped_steps"] == 1 and run.steps[1]["skipped"] and run.steps[1]["grad_norm"] is None
    assert plain.largest_difference(run.model, plain.train(llama, plain.sft, ROWS[:4] + ROWS[8:12], 4, 0.05)[0]) < 1e-6


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(lambda loss: loss * torch.nan, "NaN or infinite at steps 3 to 5"), (lambda loss: loss * 0, "exactly zero")],
)
def test_a_run_of_bad_steps_stops_with_the_last_good_weights_kept(fails, llama, monkeypatch, tmp_path, fault, expected):
    inject_in_steps(monkeypatch, range(3, 99), fault)
    assert expected in fails("sft", ROWS, PLAINLY, status=1)
    (path,) = tmp_path.glob("runs/*/checkpoints/step-00000005/*.safetensors")
    for name, weight in plain.train(llama, plain.sft, ROWS[:8], 4, 0.05)[0].named_parameters():
        torch.testing.assert_close(load_file(path)[f"{name}/weight"], weight.data)


def test_an_fp16_step_that_overflows_is_retried_at_a_lower_scale(train, monkeypatch):
    usual = train("sft", ROWS[:12], PLAINLY | {"precision": "fp16"})
    monkeypatch.setattr("halotune.commands.train.FIRST_LOSS_SCALE", 2.0**30)
    run = train("sft", ROWS[:12], PLAINLY | {"precision": "fp16"})
    assert run.steps[0]["loss_scale"] < 2**24 and run.summary["skipped_steps"] == 0
    assert plain.largest_difference(run.model, usual.model) < 1e-4


def test_fp16_that_overflows_at_any_scale_stops_with_the_cause(fails, monkeypatch):
    monkeypatch.setattr("halotune.commands.train.FIRST_LOSS_SCALE", 2.0**-4)  # Two halvings above the minimum.
    inject_in_steps(monkeypatch, range(1, 999), lambda loss: loss * 1e12)
    assert "use precision=bf16" in fails("sft", ROWS, PLAINLY | {"precision": "fp16"}, status=1)


def test_a_saturated_loss_is_not_an_error(train):
    settings = PLAINLY | {"loss.beta": 1000, "n_epochs": 12, "lr": 0.5}
    run = train("dpo", tiny.sample_pairs(1), settings)
    assert [step["grad_norm"] for step in run.steps[1:]] == [0] * 11


def test_the_tiny_rates_of_warm_up_and_decay_are_not_an_error(train, monkeypatch):
    monkeypatch.setattr(
        "halotune.trainers.schedule.Schedule.lr_fraction", lambda _, index: 1.0 if index == 5 else 1e-30
    )
    assert train("sft", ROWS, PLAINLY).summary["steps"] == 12


def limit_memory(monkeypatch, fits):
    """Fails as torch's allocator does, in the backward pass, once the last block's gradients have been added."""
    forward = Scorer.forward

    def limited(self, batch):
        def allocate(_gradient):
            if not fits(batch.input_ids.size):
                torch.empty(2**60, dtype=torch.uint8)

        def watch(_module, _inputs, output):
            if output.requires_grad:
                output.register_hook(allocate)

        with self.base.model.layers[0].register_forward_hook(watch):
            return forward(self, batch)

    monkeypatch.setattr(Scorer, "forward", limited)


@pytest.mark.parametrize("loss", ["sft", "kto"])
def test_running_out_of_memory_retries_in_smaller_microbatches_with_the_same_result(train, monkeypatch, loss):
    settings = PLAINLY | {"model.batch_size": 8}
    expected = train(loss, examples_for(loss, 16), settings)
    limit_memory(monkeypatch, lambda tokens: tokens < 200)
    run = train(loss, examples_for(loss, 16), settings)
    assert run.summary["tokens_per_microbatch"] < 400
    assert_same_steps(run.steps, expected.steps)
    assert plain.largest_difference(run.model, expected.model) < 1e-6


def test_where_nothing_fits_the_message_says_what_would(fails, monkeypatch):
    limit_memory(monkeypatch, lambda tokens: tokens < 40)
    assert "What would fit: model.max_length below" in fails("sft", ROWS, PLAINLY, status=1)


def test_auto_checkpoints_and_shrinks_only_when_memory_is_short(train, monkeypatch):
    def chosen(free):
        monkeypatch.setattr("halotune.trainers.engine.memory.free_memory", lambda _: 12 * 2**25 + free)
        summary = train("sft", ROWS[:4], PLAINLY).summary
        return summary["activation_checkpointing"], summary["tokens_per_microbatch"]

    assert chosen(2**32) == (False, 4096)
    is_checkpointing, tokens = chosen(2**22)
    assert not is_checkpointing and 100 < tokens < 1000
    assert chosen(2**18)[0]
