"""LongRoPE picks its scaling from the batch's longest row. Here each row picks its own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halotune.core.patching import patch


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE rescales. Dynamic scaling needs none: no row exceeds the model's maximum."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else None


def scale_rope_by_row(stack: ExitStack, model: nn.Module, switch: int, is_long: Tensor) -> None:
    """Until `stack` closes. `is_long`: [batch, tokens]."""
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            stack.enter_context(patch(module, "forward", partial(_short_or_long, module.forward, switch, is_long)))


def _short_or_long(
    forward: Callable[..., Any], switch: int, is_long: Tensor, states: Tensor, position_ids: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    short = forward(states, position_ids.clamp(max=switch - 1), **options)
    long = forward(states, nn.functional.pad(position_ids, (0, 1), value=switch), **options)
    return tuple(torch.where(is_long[..., None], far[:, :-1], near) for far, near in zip(long, short, strict=True))
