"""The private APIs that halotune uses, tried on real objects, so that a library's new release fails here first."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from jinja2.exceptions import SecurityError, TemplateError
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import GenerationConfig

from halotune.core import compat
from halotune.models.quantization import import_bitsandbytes_offline
from tests.support import tiny

NAMEDTUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TAKE_A_NAME = {"getattr", "setattr", "hasattr", "delattr", "patch"}


def test_compile_chat_template():
    assert compat.compile_chat_template("{{ value | tojson }}").render(value={"é": "<"}) == '{"é": "<"}'
    with pytest.raises(TemplateError, match="no system role"):
        compat.compile_chat_template("{{ raise_exception('no system role') }}").render()
    with pytest.raises(SecurityError):
        compat.compile_chat_template("{{ messages.append(1) }}").render(messages=[])


def test_dataset_fingerprint():
    first, same, other = (Dataset.from_dict({"text": ["a", last]}) for last in "bbc")
    assert compat.dataset_fingerprint(first) == compat.dataset_fingerprint(same)
    assert len({compat.dataset_fingerprint(rows) for rows in (first, other, first.select([1]))}) == 3


def test_attention_implementation():
    model = tiny.make_model()
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert compat.attention_implementation(model) == name


def test_can_set_attention():
    assert compat.can_set_attention(tiny.make_model("llama"))
    assert not compat.can_set_attention(tiny.make_model("bloom"))


def test_is_stateful():
    """A release must mark recurrent layers in one of the two ways that the probe reads."""
    mamba, llama = tiny.make_model("mamba"), tiny.make_model("llama")
    assert compat.is_stateful(mamba) or "linear_attention" in mamba.config.layer_types
    assert not compat.is_stateful(llama)
    llama._is_stateful = True
    assert compat.is_stateful(llama)


def test_supports_dynamic_cache():
    assert compat.supports_dynamic_cache(tiny.make_model("llama"))
    assert not compat.supports_dynamic_cache(tiny.make_model("rwkv"))


def test_keep_generation_config(tmp_path):
    """A config that is marked as derived from the model's is rebuilt when it is loaded, and loses its own entries."""
    model = tiny.make_model()
    model.generation_config.custom_entry = 7

    def reloaded():
        model.generation_config.save_pretrained(tmp_path)
        return getattr(GenerationConfig.from_pretrained(tmp_path), "custom_entry", None)

    assert reloaded() is None
    compat.keep_generation_config(model)
    assert reloaded() == 7


def test_check_can_merge():
    import_bitsandbytes_offline()
    base = tiny.make_model()
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    compat.check_can_merge(model)
    base.quantization_method = "gptq"
    with pytest.raises(ValueError, match="Cannot merge"):
        compat.check_can_merge(model)


def test_copy_with():
    block, inputs = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.tensor([1.0, -2.0])
    layer, weight = block[0], block[0].weight
    assert compat.copy_with(block, {"0": nn.Identity()})(inputs).tolist() == [1, 0]
    changed = compat.copy_with(layer, {"weight": nn.Parameter(torch.eye(2))})
    torch.testing.assert_close(changed(inputs), inputs + layer.bias)
    assert changed.bias is layer.bias
    assert block[0] is layer and layer.weight is weight


@pytest.mark.parametrize("factor", [0.5, torch.tensor(0.5)])
def test_scale_in_place(factor):
    tensors = [torch.tensor([2.0, 4.0]), torch.tensor([[6.0]])]
    compat.scale_in_place(tensors, factor)
    assert [tensor.tolist() for tensor in tensors] == [[1, 2], [[3]]]


def test_is_view():
    whole = torch.zeros(4)
    assert [compat.is_view(tensor) for tensor in (whole, whole[:2], whole[:2].clone())] == [False, True, False]


def test_every_function_has_a_test():
    functions = inspect.getmembers(compat, inspect.isfunction)
    assert {f"test_{name}" for name, function in functions if function.__module__ == compat.__name__} <= set(globals())


def private_uses(source):
    """Each private name that is imported, or reached on another object, as `owner.name`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=owner, attr=name):
                uses = [(ast.unparse(owner), name)]
            case ast.Call(func=ast.Name(id=call), args=[owner, ast.Constant(str(name)), *_]) if call in TAKE_A_NAME:
                uses = [(ast.unparse(owner), name)]
            case ast.ImportFrom(module=module, names=names):
                uses = [(module, part) for alias in names for part in f"{module}.{alias.name}".split(".")]
            case ast.Import(names=names):
                uses = [(alias.name, part) for alias in names for part in alias.name.split(".")]
            case _:
                uses = []
        for owner, name in uses:
            is_exempt = owner in ("self", "cls", "super()") or name in NAMEDTUPLE_MEMBERS
            if re.fullmatch(r"_(?!_.*__$)\w+", name) and not is_exempt and (owner, name) != ("os", "_exit"):
                yield f"{owner}.{name}"


@pytest.mark.parametrize(
    "source", ["a._b", "self.a._b()", "getattr(a, '_b', 0)", "patch(a, '_b', 0)", "from a import _b", "import a._b"]
)
def test_a_private_use_is_found(source):
    assert len(list(private_uses(source))) == 1


def test_only_compat_uses_private_apis():
    folders = ("halotune", "dataloaders", "models", "trainers")
    files = {path.resolve() for folder in folders for path in (tiny.ROOT / folder).rglob("*.py")}
    found = {
        (path.relative_to(tiny.ROOT.resolve()).as_posix(), use)
        for path in files - {Path(compat.__file__).resolve()}
        for use in private_uses(path.read_text())
    }
    # DeepSpeed is optional, so its private names stay beside the code that needs it.
    assert found == {("trainers/backends/zero.py", use) for use in ("groups._WORLD_GROUP", "zero._release_ipg_buffers")}
