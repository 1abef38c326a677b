"""Linear layers and LoRA with custom backward passes, and their cached 16-bit weights."""

from collections import Counter

import pytest
import torch
from torch import nn

from halotune.models.fused import linear, operations
from halotune.models.fused.linear import Products
from halotune.trainers.backends.single import Backend
from tests.support import tiny
from tests.support.runs import PLAINLY, assert_same_steps

PAIRS = tiny.sample_pairs(8)
IN_BF16 = PLAINLY | {"precision": "bf16", "model.tokens_per_microbatch": 150}


@pytest.mark.parametrize("adds_in_place", [False, True])
def test_lora_gives_the_outputs_and_gradients_of_its_merged_weight(adds_in_place):
    torch.manual_seed(0)
    with tiny.DEVICE:
        frozen, bias = torch.randn(5, 6), torch.randn(5)
        gate, up, a, b = leaves = [nn.Parameter(torch.randn(shape)) for shape in ((3, 6), (3, 6), (2, 6), (5, 2))]
    expected = nn.functional.linear(nn.functional.silu(gate) * up, frozen + 1.5 * b @ a, bias)
    for _ in range(2):
        outputs = Products(adds_in_place).lora(operations.gated(gate, up, "silu"), lambda: frozen, bias, a, b, 1.5)
        outputs.square().sum().backward()
    torch.testing.assert_close(outputs, expected)
    gradients = torch.autograd.grad(2 * expected.square().sum(), leaves)
    torch.testing.assert_close([leaf.grad for leaf in leaves], gradients, rtol=1e-4, atol=1e-4)


def test_no_cast_of_a_weight_is_saved_for_the_backward_pass():
    weight, saved = nn.Parameter(torch.randn(5, 6)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        Products().linear(torch.randn(3, 6, requires_grad=True), weight, None)
    assert saved == [(3, 6)]


def test_a_gpu_is_asked_for_the_gradient_in_fp32(monkeypatch):
    """On tensors without values, since only a GPU has that product."""
    monkeypatch.setattr(linear, "is_ampere_or_later", lambda _: True)
    with torch.device("meta"):
        weight, halves = nn.Parameter(torch.empty(5, 6)), [torch.empty(3, n, dtype=torch.bfloat16) for n in (5, 6)]
    gradient = Products().gradient_of(weight, *halves)
    assert (gradient.shape, gradient.dtype) == ((5, 6), torch.float32)


@pytest.mark.cpu
@pytest.mark.parametrize("settings", [{}, {"model.use_peft": True, "optimizer": "AdamW", "lr": 1e-3}])
def test_each_weight_is_cast_once_a_step_and_the_run_is_the_same(train, monkeypatch, settings):
    cast, update, copies, counts = Products.cast, Backend.update, {}, []

    def noted_cast(self, weight, dtype):
        result = cast(self, weight, dtype)
        copies[id(result)] = (id(weight), result)
        return result

    def noted_update(*args):
        counts.append(set(Counter(weight for weight, _ in copies.values()).values()))
        copies.clear()
        return update(*args)

    monkeypatch.setattr(Products, "cast", noted_cast)
    monkeypatch.setattr(Backend, "update", noted_update)
    run = train("kto", PAIRS, IN_BF16 | settings)
    assert counts[1:] == [{1}] * 3
    monkeypatch.setattr(Products, "cast", lambda _, weight, dtype: weight.detach().to(dtype))
    assert_same_steps(run.steps, train("kto", PAIRS, IN_BF16 | settings).steps, tolerance=0)


@pytest.mark.cpu
def test_a_resumed_run_does_not_use_the_starting_weights_casts(train):
    settings = IN_BF16 | {"save_every": 12, "exp_name": "mine"}
    expected = (run := train("kto", PAIRS, settings)).steps
    (run.folder / "summary.json").unlink()
    assert_same_steps(train("kto", PAIRS, settings).steps, expected, tolerance=0)
