"""Linear and LoRA layers with custom backward passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halotune.models.attention.kernels import is_ampere_or_later
from halotune.models.fused.operations import restore_inputs, save_inputs
from halotune.runtime.devices import working_dtype


@dataclass
class Products:
    """Runs the layers. A back end enables the optimizations that its handling of weights and gradients allows."""

    adds_in_place: bool = False
    """Whether a gradient goes straight into its weight's `grad`, where no hook sees it."""
    keeps_casts: bool = False
    """Whether a weight's 16-bit copy is cached. Whoever changes the weights must then call `drop_casts`."""

    def __post_init__(self) -> None:
        self._casts: dict[Tensor, Tensor] = {}

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _apply_layer(_Linear, inputs, bias, self, weight)

    def lora(
        self, inputs: Tensor, frozen: Callable[[], Tensor], bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        """inputs @ (frozen() + scale * b @ a).T + bias. `frozen` is called again in the backward pass."""
        return _apply_layer(_Lora, inputs, bias, self, a, b, frozen, scale)

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight.dtype == dtype or not self.keeps_casts:
            return weight.to(dtype)
        if weight not in self._casts or self._casts[weight].dtype != dtype:
            self._casts[weight] = weight.detach().to(dtype)
        return self._casts[weight]

    def drop_casts(self) -> None:
        self._casts.clear()

    def gradient_of(self, weight: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor | None:
        """The weight's gradient, or None if it was accumulated in place."""
        # A recent GPU can write the matmul's fp32 accumulator out directly, which saves a rounding and a pass.
        is_widened = weight.dtype != inputs.dtype and is_ampere_or_later(inputs.device)
        options: dict[str, Any] = {"out_dtype": weight.dtype} if is_widened else {}
        if not self.adds_in_place:
            return torch.mm(grad_output.T, inputs, **options)
        if weight.grad is None:
            weight.grad = torch.mm(grad_output.T, inputs, **options).to(weight.dtype)
        elif is_widened or weight.dtype == inputs.dtype:
            torch.addmm(weight.grad, grad_output.T, inputs, **options, out=weight.grad)
        else:
            weight.grad.add_(grad_output.T @ inputs)
        return None


def _apply_layer(function: Any, inputs: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    dtype = working_dtype(inputs)
    outputs = function.apply(inputs.flatten(0, -2).to(dtype), getattr(inputs, "made_from", None), *arguments)
    outputs = outputs if bias is None else outputs.add_(bias.to(dtype))
    return outputs if inputs.ndim == 2 else outputs.unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    """It saves no cast of the weight: under ZeRO-3 those would add up to a whole model on every process."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, made_from: Any, products: Products, weight: Tensor) -> Tensor:
        ctx.save_for_backward(*save_inputs(ctx, inputs, made_from) if weight.requires_grad else ())
        ctx.products, ctx.weight = products, weight
        return inputs @ products.cast(weight, inputs.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        products, weight = ctx.products, ctx.weight
        grad_input = gradient @ products.cast(weight, gradient.dtype) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[3]:
            return grad_input, None, None, None
        inputs = restore_inputs(ctx, ctx.saved_tensors).to(gradient.dtype)
        return grad_input, None, None, products.gradient_of(weight, gradient, inputs)


class _Lora(torch.autograd.Function):
    """The frozen matmul accumulates into the low-rank result with addmm, which saves a separate addition."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        made_from: Any,
        products: Products,
        a: Tensor,
        b: Tensor,
        frozen: Callable[[], Tensor],
        scale: float,
    ) -> Tensor:
        dtype = inputs.dtype
        low_rank = (inputs @ products.cast(a, dtype).T).mul_(scale)
        ctx.save_for_backward(low_rank, *save_inputs(ctx, inputs, made_from))
        ctx.others = products, a, b, frozen, scale
        return (low_rank @ products.cast(b, dtype).T).addmm_(inputs, frozen().to(dtype).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (products, a, b, frozen, scale), (low_rank, *saved), dtype = ctx.others, ctx.saved_tensors, gradient.dtype
        grad_low_rank = (gradient @ products.cast(b, dtype)).mul_(scale)
        grad_input = grad_a = grad_b = None
        if ctx.needs_input_grad[0]:
            grad_input = (grad_low_rank @ products.cast(a, dtype)).addmm_(gradient, frozen().to(dtype))
        if ctx.needs_input_grad[3]:
            grad_a = products.gradient_of(a, grad_low_rank, restore_inputs(ctx, saved).to(dtype))
        if ctx.needs_input_grad[4]:
            grad_b = products.gradient_of(b, gradient, low_rank)
        return grad_input, None, None, grad_a, grad_b, None, None
