"""Rotary scaling that switches with the longest row, made to switch row by row instead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def rope_switch(config: Any) -> int | None:
    """Dynamic scaling needs nothing: it starts past the model's maximum length, where no row gets."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else None


@contextmanager
def switching_by_row(model: nn.Module, switch: int, is_long: Tensor) -> Iterator[None]:
    """`is_long`: [batch, tokens]."""
    rotaries = [module for module in model.modules() if type(module).__name__.endswith("RotaryEmbedding")]
    for rotary in rotaries:
        rotary.forward = partial(_both_ways, rotary.forward, switch, is_long)
    try:
        yield
    finally:
        for rotary in rotaries:
            del rotary.forward


def _both_ways(
    forward: Callable[..., Any], switch: int, is_long: Tensor, states: Tensor, position_ids: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    short = forward(states, position_ids.clamp(max=switch - 1), **options)
    long = forward(states, nn.functional.pad(position_ids, (0, 1), value=switch), **options)
    return tuple(torch.where(is_long[..., None], far[:, :-1], near) for far, near in zip(long, short, strict=True))
