"""Patches leave nothing behind, and model.fused_ops=false applies no fused one."""

import gc
import sys
from collections import Counter

import pytest
import torch
from transformers.models.llama import modeling_llama

from halotune.models import patches
from halotune.models.fused import operations
from halotune.models.fused.linear import Products
from halotune.models.prepare import prepare_model
from halotune.models.probe import sample_rows
from halotune.models.scorer import ForwardMode, Scorer
from halotune.models.source import find_model
from halotune.settings import ModelSettings
from tests.support import tiny
from tests.support.runs import PLAINLY, assert_same_steps, assert_same_weights


def prepared(folder, **settings):
    source = find_model(ModelSettings(name_or_path=str(folder), **settings))
    policy = prepare_model(source, device=torch.device("cpu"), dtype=torch.float32)
    policy.scorer.set_path(ForwardMode("sdpa"))
    return policy


def logps_of(scorer):
    return scorer(scorer.packer().pack(sample_rows(tiny.VOCABULARY)))


def patched(model):
    return {module for module in model.modules() if "forward" in vars(module)}


def definitions(modeling):
    """The file's globals, and the methods of its classes."""
    classes = [value for value in vars(modeling).values() if isinstance(value, type)]
    methods = {(owner, name): value for owner in classes for name, value in vars(owner).items() if callable(value)}
    return vars(modeling) | methods


@pytest.fixture
def fused_calls(monkeypatch):
    """Counts the calls of each fused operation, and of the wrappers that choose them."""
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.update([name]) or original(*args, **kwargs))

    for name in ("rms_norm", "gated", "rotated"):
        count(operations, name)
    count(Products, "lora")
    count(patches, "_fused_or_original")
    return calls


def test_a_run_leaves_the_modeling_file_and_its_models_unpatched(train, monkeypatch, fused_calls):
    models = []
    monkeypatch.setattr(
        "halotune.models.scorer.Patches", lambda model, fused: models.append(model) or patches.Patches(model, fused)
    )
    before = definitions(modeling_llama)
    train("dpo", tiny.sample_pairs(4), PLAINLY)
    assert fused_calls["rotated"]
    assert definitions(modeling_llama) == before
    gc.collect()
    assert models and not any(map(patched, models))


def test_a_failed_forward_pass_restores_the_modeling_file(llama):
    policy, original, seen = prepared(llama), modeling_llama.apply_rotary_pos_emb, []

    def fail(*_):
        seen.append(modeling_llama.apply_rotary_pos_emb)
        raise MemoryError

    policy.blocks[0].self_attn.o_proj.register_forward_hook(fail)
    with pytest.raises(MemoryError):
        logps_of(policy.scorer)
    assert seen[0] is not original
    assert modeling_llama.apply_rotary_pos_emb is original


@pytest.mark.parametrize("architecture", ["gemma2", "phi3"])  # phi3's rotary embedding is patched at every call.
@pytest.mark.parametrize("ending", ["closed", "released", "dropped"])
def test_no_module_keeps_a_replaced_forward(architecture, ending):
    model = tiny.make_model(architecture).eval()
    modeling = sys.modules[type(model).__module__]
    before, scorer = definitions(modeling), Scorer(model, model, torch.float32)
    scorer.set_path(ForwardMode("sdpa"))
    logps_of(scorer).sum().backward()
    assert patched(model) > set(model.model.layers)
    if ending == "closed":
        scorer.patches.close()
    elif ending == "released":
        scorer.release()
        tokens = torch.arange(4, 20)[None]
        torch.testing.assert_close(model(tokens).logits, tiny.make_model(architecture).eval()(tokens).logits)
    else:
        del scorer
    assert not patched(model)
    assert definitions(modeling) == before


def test_a_forward_that_another_library_replaced_is_restored():
    model = tiny.make_model()
    block = model.model.layers[0]
    block.forward = theirs = lambda states, **_: states
    with patches.Patches(model, None):
        assert block.forward is not theirs
    assert block.forward is theirs


@pytest.mark.parametrize("settings", [{}, {"use_peft": True}], ids=["full", "lora"])
def test_without_fused_ops_nothing_is_fused_and_the_gradients_are_the_same(llama, fused_calls, settings):
    def results(policy):
        torch.manual_seed(0)
        for weight in policy.trainable().values():  # LoRA's B starts at zero, which leaves A without a gradient.
            weight.data += 0.02 * torch.randn_like(weight)
        fused_calls.clear()
        logps = logps_of(policy.scorer)
        logps.mean().backward()
        return {"logps": logps} | {name: weight.grad for name, weight in policy.trainable().items()}

    expected = results(prepared(llama, **settings))
    assert {"rms_norm", "gated", "rotated"} <= set(fused_calls) and ("lora" in fused_calls) == bool(settings)
    unfused = prepared(llama, fused_ops=False, **settings)
    assert patched(unfused.model) == set(unfused.blocks)  # For activation checkpointing.
    torch.testing.assert_close(results(unfused), expected)
    assert not fused_calls


def test_a_run_without_fused_ops_has_the_same_losses_and_weights(train, fused_calls):
    unfused = train("dpo", tiny.sample_pairs(8), PLAINLY | {"model.fused_ops": False})
    assert not fused_calls
    fused = train("dpo", tiny.sample_pairs(8), PLAINLY)
    assert fused_calls
    assert_same_steps(unfused.steps, fused.steps)
    assert_same_weights(unfused, fused)
