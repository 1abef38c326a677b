"""Gives a block's modules faster forms. A module gets one only if it computes the same, whatever it is called."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from halotune.models.fused import operations
from halotune.models.fused.compiling import agree
from halotune.models.fused.linear import Products
from halotune.models.quantization import dequantized, quantized_layers

Forward = Callable[..., Any]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_ROTATE = "apply_rotary_pos_emb"


class Shortcuts:
    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        """Once for a model, and before any sharding."""
        self.enabled = True
        self.products = Products()
        self.read_positions: Tensor | None = None
        """The only flat positions at which the last block's output is read, if they are known."""
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(0)
            for block in blocks:
                for module in block.modules():
                    is_last = block is blocks[-1] and module in block.children()
                    if (
                        fast := self._linear(module)
                        or self._lora(module)
                        or _norm(module)
                        or self._mlp(module, is_last)
                    ):
                        module.forward = partial(self._either, fast, module.forward)
                    elif home := _home_of_usual_rotation(module):
                        module.forward = partial(self._with_our_rotation, home, module.forward)

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        return self.products.linear(inputs, layer.weight, layer.bias)

    def _either(self, fast: Forward, own: Forward, *args: Any, **kwargs: Any) -> Any:
        return fast(*args) if self.enabled and len(args) == 1 and not kwargs else own(*args, **kwargs)

    def _with_our_rotation(self, home: ModuleType, attend: Forward, *args: Any, **kwargs: Any) -> Any:
        """Attention finds that function among its file's globals, so it is swapped there for just this call."""
        own = getattr(home, _ROTATE)
        setattr(home, _ROTATE, partial(_rotate, own) if self.enabled else own)
        try:
            return attend(*args, **kwargs)
        finally:
            setattr(home, _ROTATE, own)

    def _linear(self, module: nn.Module) -> Forward | None:
        return partial(self.linear, module) if type(module) is nn.Linear and module.weight.requires_grad else None

    def _lora(self, module: Any) -> Forward | None:
        if not _is_plain_lora(module):
            return None
        base = module.base_layer
        frozen = partial(dequantized, base) if quantized_layers(base) else lambda: base.weight

        def adapted(states: Tensor) -> Tensor:
            a, b = module.lora_A.default.weight, module.lora_B.default.weight
            return self.products.lora(states, frozen, base.bias, a, b, module.scaling["default"])

        return adapted

    def _mlp(self, module: nn.Module, is_last: bool) -> Forward | None:
        if not all(name in module._modules for name in _PROJECTIONS):
            return None
        stand_in = copy.copy(module)
        stand_in._modules = module._modules | {name: nn.Linear(16, 16) for name in _PROJECTIONS}
        forms = (
            name for name in ("silu", "gelu") if _same(partial(_gated_mlp, stand_in, name), stand_in.forward, (8, 16))
        )
        if activation := next(forms, None):
            return partial(self._where_read if is_last else _gated_mlp, module, activation)
        return None

    def _where_read(self, mlp: nn.Module, activation: str, states: Tensor) -> Tensor:
        if self.read_positions is None:
            return _gated_mlp(mlp, activation, states)
        flat = states.flatten(0, -2)
        outputs = _gated_mlp(mlp, activation, flat.index_select(0, self.read_positions))
        return outputs.new_zeros(flat.shape).index_copy(0, self.read_positions, outputs).view(states.shape)


def _gated_mlp(mlp: Any, activation: str, states: Tensor) -> Tensor:
    flat = states.flatten(0, -2)
    return mlp.down_proj(operations.gated(mlp.gate_proj(flat), mlp.up_proj(flat), activation)).view(states.shape)


def _norm(module: Any) -> Forward | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None or getattr(module, "weight", None) is None:
        return None
    if list(module._parameters) != ["weight"] or module.weight.ndim != 1:
        return None
    stand_in = copy.copy(module)
    stand_in._parameters = {"weight": nn.Parameter(torch.randn(module.weight.shape))}

    def norm(owner: Any, is_offset: bool, states: Tensor) -> Tensor:
        return operations.rms_norm(states, 1 + owner.weight.float() if is_offset else owner.weight, eps)

    shape = (4, len(module.weight))
    forms = (
        is_offset for is_offset in (False, True) if _same(partial(norm, stand_in, is_offset), stand_in.forward, shape)
    )
    return next((partial(norm, module, is_offset) for is_offset in forms), None)


def _is_plain_lora(module: Any) -> bool:
    if not (type(module).__module__.startswith("peft.tuners.lora") and type(module).__name__.startswith("Linear")):
        return False
    base = module.base_layer
    return (
        (type(base) is nn.Linear or (isinstance(base, nn.Linear) and bool(quantized_layers(base))))
        and not (base.weight.requires_grad or module.lora_variant)
        and list(module.lora_B) == ["default"]
        and module.lora_B.default.bias is None
    )


def _home_of_usual_rotation(module: nn.Module) -> ModuleType | None:
    home = sys.modules[type(module).__module__]
    if not type(module).__name__.endswith("Attention") or not hasattr(home, _ROTATE):
        return None
    cos, sin = torch.randn(2, 2, 3, 8)

    def both(rotate: Forward, states: Tensor) -> Tensor:
        return torch.cat(rotate(states, states[:, :1], cos, sin), dim=1)

    own = getattr(home, _ROTATE)
    is_usual = _same(partial(both, partial(_rotate, own)), partial(both, own), (2, 4, 3, 8))
    return home if is_usual else None


def _rotate(own: Forward, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or args[2].shape[-1] != args[0].shape[-1] or args[2].requires_grad:
        return own(*args, **kwargs)
    *both, cos, sin = args
    return tuple(operations.rotated(states, cos.unsqueeze(1), sin.unsqueeze(1)) for states in both)


def _same(fast: Forward, own: Forward, shape: tuple[int, ...]) -> bool:
    """In outputs and gradients: on inputs small enough to show an epsilon, and large enough to show a clamp."""
    for size in (1e-3, 1, 100):
        inputs = (size * torch.randn(shape)).requires_grad_()
        try:
            outputs = fast(inputs), own(inputs)
            direction = torch.randn_like(outputs[0])
            gradients = [torch.autograd.grad(output, inputs, direction)[0] for output in outputs]
        except Exception:  # It takes other arguments, or has no gradient.
            return False
        if not (agree(*outputs) and agree(*gradients)):
            return False
    return True
