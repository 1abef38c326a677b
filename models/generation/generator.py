"""Generates a batch of replies: each prompt is computed once, and a row that has ended leaves the batch."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from halotune.core import compat
from halotune.core.patching import patch
from halotune.dataloaders.tokens import Tokens
from halotune.models.attention.rotary import rope_switch
from halotune.models.generation.decoding import Decoding
from halotune.runtime.devices import to_device

# Dropping finished rows copies the cache, so it waits until this share of them have finished.
MIN_SHARE_TO_DROP = 1 / 8
SPARE_POSITIONS = 64


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    requests: Sequence[Request]
    max_new_tokens: int
    decoding: Decoding
    device: torch.device
    broadcast: Callable[[Tensor], Tensor]
    """Gives every rank the same tokens, where sharded weights keep the ranks in lockstep."""

    def __call__(self, model: Any) -> list[list[int]]:
        """Each request's reply, with its stop token if it reached one."""
        generators = [np.random.default_rng(request.seed) for request in self.requests]
        cache = _plain_cache(model)
        return self._call_generate(model, generators) if cache is None else self._decode(model, cache, generators)

    def _decode(self, model: Any, cache: Any, generators: list[np.random.Generator]) -> list[list[int]]:
        accepted = inspect.signature(model.forward).parameters
        options = {"cache" if "cache" in accepted else "past_key_values": cache, "use_cache": True}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

        def logits_after(tokens: Tensor, mask: Tensor) -> Tensor:
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            return model(input_ids=tokens, attention_mask=mask, position_ids=positions, **options).logits[:, -1]

        def keep_rows(kept: list[int], *tensors: Tensor) -> list[Tensor]:
            index = to_device(np.array(kept), self.device)
            cache.batch_select_indices(index)
            return [tensor[index] for tensor in tensors]

        distinct = {request.prompt.tobytes(): request.prompt for request in self.requests}
        tokens, mask = self._padded(list(distinct.values()))
        logits = logits_after(tokens, mask)
        if len(distinct) < len(self.requests):
            numbers = {key: number for number, key in enumerate(distinct)}
            logits, mask = keep_rows([numbers[request.prompt.tobytes()] for request in self.requests], logits, mask)

        replies: list[list[int]] = [[] for _ in self.requests]
        rows = list(range(len(replies)))
        while True:
            tokens = self.broadcast(self.decoding.pick(logits, [generators[row] for row in rows]))
            for row, token in zip(rows, tokens.tolist(), strict=True):
                replies[row] += [] if self._has_ended(replies[row]) else [token]
            active = [i for i, row in enumerate(rows) if not self._has_ended(replies[row])]
            if not active:
                return replies
            if len(active) <= (1 - MIN_SHARE_TO_DROP) * len(rows):
                rows, (tokens, mask) = [rows[i] for i in active], keep_rows(active, tokens, mask)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = logits_after(tokens[:, None], mask)

    def _call_generate(self, model: Any, generators: list[np.random.Generator]) -> list[list[int]]:
        """For a model with a custom cache or state, which only its own `generate` can handle."""

        def choose(_so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = self.broadcast(self.decoding.pick(logits, generators))
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        tokens, mask = self._padded([request.prompt for request in self.requests])
        stops = list(self.decoding.stops)
        options = {"max_new_tokens": self.max_new_tokens, "pad_token_id": next(iter(stops), 0)}
        with patch(model, "generation_config", GenerationConfig(eos_token_id=stops or None)):
            sequences = model.generate(tokens, attention_mask=mask, logits_processor=[choose], **options)
        replies = sequences[:, tokens.shape[1] :].tolist()
        return [reply[: next((i + 1 for i, token in enumerate(reply) if token in stops), None)] for reply in replies]

    def _has_ended(self, reply: list[int]) -> bool:
        return len(reply) == self.max_new_tokens or (bool(reply) and reply[-1] in self.decoding.stops)

    def _padded(self, prompts: list[Tokens]) -> tuple[Tensor, Tensor]:
        """Tokens and mask, padded on the left."""
        lengths = np.array([len(prompt) for prompt in prompts])
        mask = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = np.concatenate(prompts)
        return to_device(tokens, self.device), to_device(mask.astype(np.int64), self.device)


def _plain_cache(model: Any) -> Any:
    """None unless the model's only state is its key-value cache, and that stays valid as a row grows."""
    accepted = inspect.signature(model.forward).parameters
    is_standard = "position_ids" in accepted and accepted.keys() & {"cache", "past_key_values"}
    if not is_standard or compat.is_stateful(model) or not compat.supports_dynamic_cache(model):
        return None
    cache = DynamicCache(config=model.config)
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    if not is_plain or rope_switch(model.config.get_text_config(decoder=True)):
        return None
    cache.layers = [_PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _PreallocatedLayer(DynamicLayer):
    """Writes new positions into preallocated buffers. DynamicLayer copies the sequences cache at every token."""

    buffers: Sequence[Tensor] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.buffers:
            self.lazy_initialization(keys, values)
            self.buffers = [keys[:, :, :0], values[:, :, :0]]
        if end > self.buffers[0].shape[2]:
            more = end + SPARE_POSITIONS - self.buffers[0].shape[2]
            self.buffers = [torch.nn.functional.pad(buffer, (0, 0, 0, more)) for buffer in self.buffers]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, start:end] = new
        return self._expose(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.buffers:
            self.buffers = [buffer.index_select(0, indices) for buffer in self.buffers]
            self._expose(self.get_seq_length())

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)
        return self.keys, self.values
