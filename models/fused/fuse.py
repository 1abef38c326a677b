"""Finds a fused `forward` for each module that has one, and checks it against the original. patches.py applies it."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halotune.core import compat
from halotune.models.fused import operations
from halotune.models.fused.compiling import agree
from halotune.models.fused.linear import Products
from halotune.models.quantization import dequantized, quantized_layers

Forward = Callable[..., Any]

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
APPLY_ROTARY = "apply_rotary_pos_emb"


class FusedOps:
    def __init__(self) -> None:
        self.enabled = True
        self.products = Products()
        self.scored_positions: Tensor | None = None
        """The only flat positions at which the last block's output is read, if they are known."""

    def forward_for(self, module: nn.Module, is_last: bool) -> Forward | None:
        """`is_last`: whether the module is a child of the last block."""
        if type(module) is nn.Linear and module.weight.requires_grad:
            return partial(self.linear, module)
        return self._lora(module) or _norm(module) or self._mlp(module, is_last)

    def linear(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        return self.products.linear(inputs, layer.weight, layer.bias)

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
        if dict(module.named_children()).keys() >= set(_PROJECTIONS):
            small = compat.copy_with(module, {name: nn.Linear(16, 16) for name in _PROJECTIONS})
            for activation in ("silu", "gelu"):
                if _matches(partial(_gated_mlp, small, activation), small.forward, (8, 16)):
                    return partial(self._last_mlp if is_last else _gated_mlp, module, activation)
        return None

    def _last_mlp(self, mlp: nn.Module, activation: str, states: Tensor) -> Tensor:
        if self.scored_positions is None:
            return _gated_mlp(mlp, activation, states)
        flat = states.flatten(0, -2)
        outputs = _gated_mlp(mlp, activation, flat.index_select(0, self.scored_positions))
        return outputs.new_zeros(flat.shape).index_copy(0, self.scored_positions, outputs).view(states.shape)


def _gated_mlp(mlp: Any, activation: str, states: Tensor) -> Tensor:
    flat = states.flatten(0, -2)
    return mlp.down_proj(operations.gated(mlp.gate_proj(flat), mlp.up_proj(flat), activation)).view(states.shape)


def _norm(module: Any) -> Forward | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or eps is None or getattr(module, "weight", None) is None:
        return None
    if list(dict(module.named_parameters(recurse=False))) != ["weight"] or module.weight.ndim != 1:
        return None
    trial = compat.copy_with(module, {"weight": nn.Parameter(torch.randn(module.weight.shape))})

    def norm(owner: Any, adds_one: bool, states: Tensor) -> Tensor:
        return operations.rms_norm(states, 1 + owner.weight.float() if adds_one else owner.weight, eps)

    for adds_one in (False, True):
        if _matches(partial(norm, trial, adds_one), trial.forward, (4, len(module.weight))):
            return partial(norm, module, adds_one)
    return None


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


def has_standard_rotary(module: nn.Module) -> bool:
    """Whether it is an attention layer, and `fused_rotary` matches the function in its modeling file."""
    original = getattr(sys.modules[type(module).__module__], APPLY_ROTARY, None)
    if not type(module).__name__.endswith("Attention") or original is None:
        return False
    cos, sin = torch.randn(2, 2, 3, 8)

    def both(rotate: Forward, states: Tensor) -> Tensor:
        return torch.cat(rotate(states, states[:, :1], cos, sin), dim=1)

    return _matches(partial(both, partial(fused_rotary, original)), partial(both, original), (2, 4, 3, 8))


def fused_rotary(original: Forward, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or args[2].shape[-1] != args[0].shape[-1] or args[2].requires_grad:
        return original(*args, **kwargs)
    *both, cos, sin = args
    return tuple(operations.rotated(states, cos.unsqueeze(1), sin.unsqueeze(1)) for states in both)


def _matches(fast: Forward, original: Forward, shape: tuple[int, ...]) -> bool:
    """Compares outputs and gradients, on inputs small enough to show an epsilon, and large enough to show a clamp."""
    for size in (1e-3, 1, 100):
        inputs = (size * torch.randn(shape)).requires_grad_()
        try:
            outputs = fast(inputs), original(inputs)
            direction = torch.randn_like(outputs[0])
            gradients = [torch.autograd.grad(output, inputs, direction)[0] for output in outputs]
        except Exception:  # It takes other arguments, or has no gradient.
            return False
        if not (agree(*outputs) and agree(*gradients)):
            return False
    return True
