"""What makes a step fast, counted and not timed: its arithmetic, its waits for the device, and its compiled graphs."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

from halotune.dataloaders.batching.packing import Packer
from halotune.models.fused import compiling, head, operations
from halotune.models.probe import sample_rows
from halotune.models.scorer import ForwardMode, Scorer
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine import loading
from halotune.trainers.engine.engine import Engine
from scripts.timing.flops import forward_flops, needed_flops
from tests.support import plain, tiny
from tests.support.runs import PLAINLY, assert_same_steps

pytestmark = pytest.mark.cpu
PAIRS = tiny.sample_pairs(12)
LOSSES = sorted(path.stem for path in (tiny.ROOT / "config/loss").glob("*.yaml"))


class Operators(TorchDispatchMode):
    """Counts them, those among them that make the host wait for a GPU, and the arithmetic of matrix products."""

    def __init__(self):
        super().__init__()
        self.counts, self.waits, self.flops, self.most_logits = Counter(), [], 0, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name, result = operator.overloadpacket.__name__, operator(*args, **kwargs or {})
        self.counts[name] += not operator.is_view
        is_masked = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(i is not None and i.dtype == torch.bool for i in args[1])
        )
        is_sized = name.startswith("index") or (kwargs or {}).get("output_size")
        tags = set(operator.tags)
        if (
            is_masked
            or torch.Tag.data_dependent_output in tags
            or (torch.Tag.dynamic_output_shape in tags and not is_sized)
        ):
            self.waits.append(name)
        if name in ("mm", "addmm", "addmm_"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        if name in ("mm", "addmm") and result.shape[1] == tiny.VOCABULARY:
            self.most_logits = max(self.most_logits, len(result))
        return result


class Copies(TorchFunctionMode):
    """Those to the host, which are no operators on a CPU."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in ("cpu", "tolist", "numpy"):
            self.waits.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.fixture
def in_passes(monkeypatch):
    seen = Operators()

    def watched(run):
        def within(*args):
            with seen, Copies(seen.waits):
                return run(*args)

        return within

    for name in ("train", "score"):
        monkeypatch.setattr(Engine, name, watched(getattr(Engine, name)))
    return seen


@pytest.mark.parametrize(
    ("loss", "settings"),
    [*((loss, {}) for loss in LOSSES), ("kto", {"precision": "bf16", "model.use_peft": True, "humanline": True})],
)
def test_no_pass_makes_the_host_wait(train, in_passes, loss, settings):
    train(loss, PAIRS[:8], PLAINLY | {"model.tokens_per_microbatch": 200, "lr": 1e-3} | settings)
    assert in_passes.counts["mm"] > 100 and in_passes.waits == []


def test_waits_are_detected():
    values = torch.arange(3)
    with Operators() as seen, Copies(seen.waits):
        values.sum().item(), values[values > 0], values.repeat_interleave(values), values.tolist()
    assert seen.waits == ["_local_scalar_dense", "index", "repeat_interleave", "tolist"]


def test_the_next_step_is_packed_before_the_host_waits(train, monkeypatch):
    events = []

    def noted(run):
        return lambda *args: events.append(run.__name__) or run(*args)

    for owner, name in ((Packer, "pack"), (Backend, "score"), (Backend, "update")):
        monkeypatch.setattr(owner, name, noted(getattr(owner, name)))
    train("kto", PAIRS[:6], PLAINLY)
    assert events[events.index("update") :] == [
        "update",
        "score",
        "score",
        "pack",
        "pack",
        "update",
        "score",
        "score",
        "update",
    ]


@pytest.mark.parametrize("loss", ["sft", "dpo", "kto"])
def test_a_run_does_only_the_matmuls_that_it_needs(train, read, in_passes, monkeypatch, loss):
    """The benchmark's count of what is needed, against what ran."""
    train(loss, PAIRS, PLAINLY)
    monkeypatch.setattr("scripts.timing.flops.forward_flops", lambda *args: (forward_flops(*args)[0], 0))
    assert in_passes.flops == needed_flops(read(loss, PAIRS, PLAINLY).job)


def test_the_reference_is_scored_once_for_all_epochs(train, in_passes):
    costs = []
    for n_epochs in (2, 3):
        before = in_passes.flops
        train("dpo", PAIRS[:4], PLAINLY | {"n_epochs": n_epochs})
        costs.append(in_passes.flops - before)
    assert [cost / costs[0] for cost in costs] == [1, 10 / 7]  # One pass for the reference, and three an epoch.


def test_no_tensor_holds_the_vocabulary_times_the_tokens(train, in_passes, monkeypatch):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 100 * tiny.VOCABULARY)
    train("dpo", [{"prompt": "Hi", "chosen": "a b " * 100, "rejected": "c d " * 100}], PLAINLY)
    assert 50 < in_passes.most_logits <= 100


def test_a_named_reference_is_gone_before_the_policy_loads(train, llama, monkeypatch):
    models, prepare = [], loading.prepare_model

    def noted(*args, **kwargs):
        assert not any(model() for model in models)
        policy = prepare(*args, **kwargs)
        models.append(weakref.ref(policy.blocks[0]))
        return policy

    monkeypatch.setattr(loading, "prepare_model", noted)
    gc.disable()
    try:
        train("dpo", PAIRS[:4], PLAINLY | {"model.reference": llama})
    finally:
        gc.enable()
    assert len(models) == 2


def passes_of(model, fused_ops):
    """Its operators, the bytes that it keeps for the backward pass, and the gradients."""
    scorer, kept = Scorer(model, model, torch.float32, fused_ops), {}
    scorer.set_path(ForwardMode("sdpa"))
    weights = {weight.data_ptr() for weight in model.parameters()}

    def keep(tensor):
        if tensor.data_ptr() not in weights and tensor.shape[-1:] != (tiny.VOCABULARY,):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with Operators() as seen, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        gradients = torch.autograd.grad(scorer(Packer().pack(sample_rows(tiny.VOCABULARY))).sum(), model.parameters())
    return seen.counts, sum(kept.values()), gradients


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"])
def test_fused_ops_are_used_and_save_less_for_backward(architecture):
    ours, kept, gradients = passes_of(tiny.make_model(architecture), fused_ops=True)
    theirs, usual, expected = passes_of(tiny.make_model(architecture), fused_ops=False)
    assert ours.total() < theirs.total() and kept < 0.8 * usual
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


def test_a_module_that_only_looks_standard_is_not_fused(monkeypatch):
    def clamped(mlp, states):  # At a size that the short rows of a probe would never reach.
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(states).clamp(max=10)) * mlp.up_proj(states))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", clamped)
    assert passes_of(tiny.make_model(), fused_ops=True)[0]["clamp"] == 2


@pytest.fixture
def compile_with(monkeypatch):
    """Has the CPU go through torch.compile as a GPU does, with this in place of the code generator."""

    def use(backend):
        torch.compiler.reset()
        monkeypatch.setitem(compiling.COMPILERS, "cpu", backend)
        monkeypatch.setattr(compiling, "LEAST_VALUES", 256)
        for function in (*vars(operations).values(), *vars(head).values()):
            if isinstance(function, compiling.compiled):
                monkeypatch.setattr(function, "chosen", {})

    return use


def test_new_lengths_compile_nothing_new(train, compile_with, capsys):
    graphs = []
    compile_with(lambda graph, _inputs: graphs.append(graph) or graph)
    settings = PLAINLY | {"precision": "bf16", "lr": 1e-3}
    train("kto", PAIRS[:4], settings)
    n_graphs = len(graphs)
    train("kto", tiny.sample_pairs(18, start=20), settings | {"model.batch_size": 7})
    assert 7 <= n_graphs == len(graphs) <= 16 and "uncompiled" not in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_a_compiler_that_fails_is_not_used(train, llama, compile_with, capsys, fault):
    def backend(graph, _inputs):
        assert fault == "wrong"
        return lambda *inputs: [1.01 * output for output in graph(*inputs)]

    compile_with(backend)
    assert_same_steps(train("dpo", PAIRS, PLAINLY).steps, plain.train(llama, plain.dpo, PAIRS, 4, 0.05)[1])
    assert "gate runs uncompiled" in capsys.readouterr().out
