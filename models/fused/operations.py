"""RMSNorm, rotary embeddings and gated activations with custom backward passes, which save time and memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halotune.models.fused.compiling import compiled
from halotune.runtime.devices import working_dtype

aten = torch.ops.aten


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the autocast dtype, or each of the following projections would cast its input again."""
    return _RMSNorm.apply(states, weight, eps, working_dtype(states))


def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotary embeddings in transformers' rotate-half layout."""
    return _Rotation.apply(states, cos, sin)


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up. The next linear layer recomputes it for its backward pass instead of saving it."""
    product = _Gated.apply(gate, up, activation)
    product.made_from = (gate, up, activation)
    return product


def save_inputs(ctx: Any, inputs: Tensor, made_from: Any) -> Sequence[Tensor]:
    """What a linear layer saves for backward. For the output of `gated` that is gate and up, which are saved anyway."""
    ctx.activation = made_from and made_from[2]
    return made_from[:2] if made_from else [inputs]


def restore_inputs(ctx: Any, saved: Sequence[Tensor]) -> Tensor:
    return _gate(*saved, ctx.activation) if ctx.activation else saved[0]


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs, scale = _normalize(states, weight, eps, dtype)
        ctx.save_for_backward(states, weight, scale)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_normalize_backward(gradient, *ctx.saved_tensors, ctx.needs_input_grad[1]), None, None


@compiled
def _normalize(states: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
    scale = (length.square() / states.shape[-1] + eps).rsqrt()
    return (states * scale).mul_(weight).to(dtype), scale


@compiled
def _normalize_backward(
    gradient: Tensor, states: Tensor, weight: Tensor, scale: Tensor, is_trained: bool
) -> tuple[Tensor, Tensor | None]:
    gradient, normal = gradient.float(), states * scale
    products = gradient * normal
    grad_weight = products.flatten(0, -2).sum(0).to(weight.dtype) if is_trained else None
    along = products.mul_(weight).mean(-1, keepdim=True)
    return normal.mul_(-along).addcmul_(gradient, weight.float()).mul_(scale).to(states.dtype), grad_weight


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(states, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(gradient, *ctx.saved_tensors, True), None, None


@compiled
def _rotate(states: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool) -> Tensor:
    half, sign = states.shape[-1] // 2, 1 if is_transposed else -1
    first, second = (sin[..., half:], sin[..., :half]) if is_transposed else (sin[..., :half], sin[..., half:])
    result = states * cos
    result[..., :half].addcmul_(states[..., half:], first, value=sign)
    result[..., half:].addcmul_(states[..., :half], second, value=-sign)
    return result.to(states.dtype)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gate(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_gate_backward(gradient, *ctx.saved_tensors, ctx.activation), None


@compiled
def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")).mul_(up)


@compiled
def _gate_backward(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    slope = aten.silu_backward(up, gate) if activation == "silu" else aten.gelu_backward(up, gate, approximate="tanh")
    return slope.mul_(gradient), _gate.plain(gate, gradient, activation)
