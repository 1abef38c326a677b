"""The attention function that transformers calls on the shared-prefix path. The model itself stays unmodified."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from halotune.models.attention.kernels import Kernel, Layout, Options
from halotune.runtime.devices import working_dtype

IMPLEMENTATION = "halotune_chains"

# Arguments that models hand down to attention and that do not change it.
_IGNORED_ARGUMENTS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "deterministic",
    "num_items_in_batch",
}


@dataclass(frozen=True)
class Call:
    """The arguments of one layer's attention, recorded for the probe."""

    shapes: tuple[torch.Size, torch.Size, torch.Size]
    options: Options
    unknown_arguments: list[str]


@dataclass
class ChainAttention:
    """Passed to each layer as the keyword argument `chain_attention`."""

    kernel: Kernel
    layout: Layout
    calls: list[Call] | None = field(default=None)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    chain_attention: ChainAttention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] in; [1, tokens, heads, width] out."""
    if chain_attention is None:
        raise NotImplementedError("the model does not hand keyword arguments down to its attention")
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, softcap, s_aux)
    if chain_attention.calls is not None:
        given = {"attention_mask": attention_mask, "dropout": dropout or None, **others}
        unknown = [
            name
            for name, item in given.items()
            if name not in _IGNORED_ARGUMENTS and item is not None and item is not False
        ]
        chain_attention.calls.append(Call((query.shape, key.shape, value.shape), options, unknown))

    query, key, value = (states.squeeze(0).to(working_dtype(value)) for states in (query, key, value))
    return chain_attention.kernel(query, key, value, chain_attention.layout, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
