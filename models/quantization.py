"""Frozen 4-bit and 8-bit weights, through bitsandbytes."""

__lazy_modules__ = ["transformers"]

import logging
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from halotune.core.errors import UsageError
from halotune.core.patching import patch
from halotune.runtime.devices import working_dtype


def require_bitsandbytes(setting: str) -> None:
    if not find_spec("bitsandbytes"):
        raise UsageError(f"{setting} needs bitsandbytes. Install it: pip install bitsandbytes")
    import_bitsandbytes_offline()


def import_bitsandbytes_offline() -> None:
    """Call it before anything else imports bitsandbytes, as peft does for every adapter.

    On some CPUs the import fetches a kernel from the Hub and runs it, or warns that it could not. None is used here.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with patch(sys.modules, "kernels", None), patch(logger, "disabled", True):  # None makes that import fail.
        import_module("bitsandbytes")


def loading_options(bits: str | None, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    config = BitsAndBytesConfig(
        load_in_4bit=bits == "4bit",
        load_in_8bit=bits == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


def quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = (item for item in model.named_modules() if type(item[1]).__module__.startswith("bitsandbytes"))
    return {name: layer for name, layer in layers if type(layer).__name__ in ("Linear4bit", "Linear8bitLt")}


def dequantized(layer: Any) -> Tensor:
    """[out, in]"""
    from bitsandbytes import functional

    if hasattr(layer.weight, "quant_state"):
        return functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)


def dequantizing_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Multiplies by the dequantized weight, which is what a merged model will hold.

    bitsandbytes' own 8-bit matmul also rounds the activations, in a way that depends on the other rows of the batch,
    and on some CPUs its 4-bit layer repacks the weights into a form that has no backward pass.
    """
    dtype = working_dtype(inputs)
    outputs = _FrozenLinear.apply(inputs.to(dtype), partial(dequantized, layer))
    return outputs if layer.bias is None else outputs + layer.bias.to(dtype)


class _FrozenLinear(torch.autograd.Function):
    """Dequantizes again in the backward pass, so that only one layer is ever held at full size."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Callable[[], Tensor]) -> Tensor:
        ctx.weight = weight
        return nn.functional.linear(inputs, weight().to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight().to(gradient.dtype), None
