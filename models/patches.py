"""Replaces the `forward` of a model's modules for as long as it is in use, and restores them afterwards.

These patches outlast a forward pass because activation checkpointing runs the blocks again in the backward pass. Three
others last for one call: in attention/rotary.py, adapters/loreft.py and generation/generator.py.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from halotune.core.patching import patch
from halotune.models.fused.fuse import APPLY_ROTARY, Forward, FusedOps, fused_rotary, has_standard_rotary
from halotune.models.quantization import dequantizing_forward, quantized_layers


class Patches(ExitStack):
    """Undone by `close`, or when this object is dropped. Create it once for a model, before any sharding."""

    def __init__(self, model: nn.Module, fused: FusedOps | None) -> None:
        super().__init__()
        self.checkpointing, blocks = Checkpointing(), find_blocks(model)
        for layer in quantized_layers(model).values():
            self.enter_context(patch(layer, "forward", partial(dequantizing_forward, layer)))
        if fused:
            self._fuse(blocks, fused)
        for block in blocks:
            self._wrap(block, self.checkpointing.run)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # At exit, the globals of this module and of contextlib may already be None.
            self.close()

    def _fuse(self, blocks: list[nn.Module], fused: FusedOps) -> None:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():  # Each fused form is checked on random inputs.
            torch.manual_seed(0)
            for module in (module for block in blocks for module in block.modules()):
                if fast := fused.forward_for(module, is_last=module in blocks[-1].children()):
                    self._wrap(module, _fused_or_original, fused, fast)
                elif has_standard_rotary(module):
                    self._wrap(module, _with_fused_rotary, fused, sys.modules[type(module).__module__])

    def _wrap(self, module: nn.Module, wrapper: Forward, *args: Any) -> None:
        self.enter_context(patch(module, "forward", partial(wrapper, *args, module.forward)))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The module list with the most weights. Its members are the units of checkpointing, sharding and LoReFT."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


class Checkpointing:
    """While enabled, each block keeps only its input and is recomputed in the backward pass.

    It is non-reentrant, so it needs no input that requires a gradient, and frozen embeddings cannot cut the graph.
    It wraps `forward`, not `__call__`, so a block's hooks run once, outside of what is recomputed.
    """

    enabled = False

    def run(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if self.enabled and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
        return forward(*args, **kwargs)


def _fused_or_original(fused: FusedOps, fast: Forward, original: Forward, *args: Any, **kwargs: Any) -> Any:
    return fast(*args) if fused.enabled and len(args) == 1 and not kwargs else original(*args, **kwargs)


def _with_fused_rotary(fused: FusedOps, modeling: Any, attention: Forward, *args: Any, **kwargs: Any) -> Any:
    """Attention calls a global of its modeling file, which other models share, so it is swapped for this call only."""
    original = getattr(modeling, APPLY_ROTARY)
    with patch(modeling, APPLY_ROTARY, partial(fused_rotary, original) if fused.enabled else original):
        return attention(*args, **kwargs)
