"""Attention kernels for a packed batch. Each takes [heads, tokens, width] and returns [tokens, heads, width].

A chain is a run of consecutive tokens that attends to itself and to the shared prefix before it.
"""

__lazy_modules__ = ["torch.nn.attention", "torch.nn.attention.flex_attention"]

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from halotune.core.console import log
from halotune.core.errors import first_line
from halotune.dataloaders.batching.packing import Chains
from halotune.runtime.devices import to_device


@dataclass(frozen=True)
class Options:
    scale: float
    window: int | None = None
    """How many positions a token sees, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: attention sinks, extra logits that join the softmax and have no value vector."""


@dataclass
class Layout:
    """One batch's chains on the device. Indices and masks are cached, so that all layers share them."""

    chains: Chains
    device: torch.device
    masks: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def key_index(self) -> Tensor:
        return to_device(self.chains.key_index, self.device)

    @cached_property
    def boundaries(self) -> tuple[Tensor, Tensor, int, int]:
        """Cumulative query and key counts and their maxima, as the variable-length kernels take them."""
        queries, keys = self.chains.lengths, self.chains.sequence_lengths
        query_ends, key_ends = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys))
        return to_device(query_ends, self.device), to_device(key_ends, self.device), max(queries), max(keys)

    def gathered(self, states: Tensor) -> Tensor:
        """[heads, tokens, width] to [keys, heads, width], with each chain's whole sequence in turn."""
        return states.transpose(0, 1).index_select(0, self.key_index)


Kernel = Callable[[Tensor, Tensor, Tensor, Layout, Options], Tensor]


def sdpa(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    """Chain by chain. `split` keeps the backward pass linear, where slicing would make it quadratic."""
    attend = _sdpa_chain if options.softcap is None and options.sinks is None else _plain_chain
    return _by_chain(attend, query, key, value, layout, options)


def plain(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    """Eager attention, the reference that the other kernels are checked against."""
    return _by_chain(_plain_chain, query, key, value, layout, options)


def flash(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    """One variable-length call. Those kernels align a chain with the end of its keys, which is what chains need."""
    if options.sinks is not None:
        raise NotImplementedError("the variable-length kernels have no attention sinks")
    query, key, value = query.transpose(0, 1).contiguous(), layout.gathered(key), layout.gathered(value)
    window = (options.window - 1 if options.window else -1, 0)
    if flash_attn_varlen_func := _flash_attn():
        extras = {"softmax_scale": options.scale, "causal": True, "softcap": options.softcap or 0.0}
        return flash_attn_varlen_func(query, key, value, *layout.boundaries, window_size=window, **extras)

    if options.softcap is not None:
        raise NotImplementedError("soft-capping needs the flash-attn package")
    grouped: dict[str, Any] = {"enable_gqa": True} if _has_enable_gqa(varlen.varlen_attn) else {}
    return varlen.varlen_attn(query, key, value, *layout.boundaries, scale=options.scale, window_size=window, **grouped)  # type: ignore[return-value]


def flex(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    # A Python float would become a symbol under dynamic shapes, which the kernel's template cannot take.
    softcap = torch.full((), options.softcap or 0.0, device=query.device)
    result = _flex_attention(query.is_cuda)(
        *(states[None].contiguous() for states in (query, key, value)),
        score_mod=(lambda score, *_: softcap * torch.tanh(score / softcap)) if options.softcap else None,
        block_mask=_block_mask(layout, options.window),
        scale=options.scale,
        enable_gqa=True,
        return_aux=None if options.sinks is None else AuxRequest(lse=True),
    )
    if options.sinks is None:
        return result[0].transpose(0, 1)
    output, statistics = result
    kept = torch.sigmoid(statistics.lse[0] - options.sinks[:, None].float())
    return (output[0] * kept[..., None].to(output.dtype)).transpose(0, 1)


KERNELS: dict[str, Kernel] = {"sdpa": sdpa, "flash": flash, "flex": flex}


@cache
def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _by_chain(attend: Kernel, query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    chains = layout.chains
    pieces = zip(
        query.transpose(0, 1).split(chains.lengths),
        layout.gathered(key).split(chains.sequence_lengths),
        layout.gathered(value).split(chains.sequence_lengths),
        strict=True,
    )
    return torch.cat(
        [attend(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), layout, options) for q, k, v in pieces]
    )


def _sdpa_chain(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    n_queries, n_keys = query.shape[1], key.shape[1]
    n_shared = n_keys - n_queries
    if query.is_cuda:  # With grouped heads and a mask, or in fp32, CUDA would fall back to its quadratic kernel.
        key, value = (states.repeat_interleave(len(query) // len(key), dim=0) for states in (key, value))
    # `is_causal` aligns queries with the first keys. A long chain is padded in front to fit that, and needs no mask.
    is_causal = n_keys <= (options.window or n_keys) and (n_shared == 0 or n_queries > max(n_shared, 512))
    n_padding = n_shared if is_causal else 0
    output = scaled_dot_product_attention(
        (pad(query, (0, 0, n_padding, 0)) if n_padding else query)[None],
        key[None],
        value[None],
        attn_mask=None if is_causal else _mask(layout, n_queries, n_keys, options.window, query.dtype),
        is_causal=is_causal,
        scale=options.scale,
        enable_gqa=True,
    )
    output = output.squeeze(0).transpose(0, 1)
    return output[n_padding:] if n_padding else output


def _plain_chain(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: Options) -> Tensor:
    key, value = (states.repeat_interleave(len(query) // len(key), dim=0) for states in (key, value))
    logits = (query @ key.mT).float() * options.scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    logits = logits + _mask(layout, query.shape[1], key.shape[1], options.window, logits.dtype)
    if options.sinks is not None:
        logits = torch.cat([logits, options.sinks.float()[:, None, None].expand(-1, query.shape[1], 1)], dim=-1)
    return (logits.softmax(-1)[..., : key.shape[1]].to(value.dtype) @ value).transpose(0, 1)


def _mask(layout: Layout, n_queries: int, n_keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, keys], added to the logits."""
    name = (n_queries, n_keys, window, dtype)
    if name not in layout.masks:
        positions = torch.arange(n_keys, device=layout.device)
        distance = positions[n_keys - n_queries :, None] - positions
        is_hidden = (distance < 0) | (distance >= (window or n_keys))
        layout.masks[name] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
    return layout.masks[name]


def _block_mask(layout: Layout, window: int | None) -> Any:
    """The batch is a trie laid out depth first, so a token is seen by those from itself to the end of its subtree."""
    if ("flex", window) not in layout.masks:
        chains, n_tokens = layout.chains, sum(layout.chains.lengths)
        ends, depths = np.zeros(n_tokens, np.int64), np.zeros(n_tokens, np.int64)
        np.maximum.at(ends, chains.key_index, np.repeat(np.cumsum(chains.lengths), chains.sequence_lengths))
        depths[chains.key_index] = np.concatenate([np.arange(length) for length in chains.sequence_lengths])
        end, depth = to_device(ends, layout.device), to_device(depths, layout.device)
        reach = to_device(np.array(window or n_tokens), layout.device)

        def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (depth[query] - depth[key] < reach)

        layout.masks["flex", window] = create_block_mask(
            is_visible, None, None, n_tokens, n_tokens, device=layout.device
        )
    return layout.masks["flex", window]


@cache
def _flash_attn() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError as error:
        if find_spec("flash_attn"):
            log(
                f"flash-attn does not load ({first_line(error)}), so torch's own kernel is used. It was probably built "
                "for another torch: uninstall it, then pip install --no-build-isolation --no-cache-dir flash-attn"
            )
        return None
    return flash_attn_varlen_func


@cache
def _flex_attention(compiled: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if compiled else flex_attention


@cache
def _has_enable_gqa(function: Callable[..., Any]) -> bool:
    """torch 2.11 has no `enable_gqa`, and accepts grouped heads without it."""
    return "enable_gqa" in inspect.signature(function).parameters
