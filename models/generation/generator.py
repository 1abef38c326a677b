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

from halotune.dataloaders.tokens import Tokens
from halotune.models.attention.rotary import rope_switch
from halotune.models.generation.decoding import Decoding
from halotune.runtime.devices import to_device

# Taking rows out copies the cache, so it waits until this share of them have ended.
WORTH_DROPPING = 1 / 8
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
    agreed: Callable[[Tensor], Tensor]
    """Gives every process the same tokens, where they must stay in step."""

    def __call__(self, model: Any) -> list[list[int]]:
        """Each request's reply, with its stop token if it reached one."""
        generators = [np.random.default_rng(request.seed) for request in self.requests]
        cache = _plain_cache(model)
        return self._by_generate(model, generators) if cache is None else self._by_steps(model, cache, generators)

    def _by_steps(self, model: Any, cache: Any, generators: list[np.random.Generator]) -> list[list[int]]:
        takes = inspect.signature(model.forward).parameters
        options = {"cache" if "cache" in takes else "past_key_values": cache, "use_cache": True}
        options |= {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

        def logits_after(tokens: Tensor, mask: Tensor) -> Tensor:
            positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            return model(input_ids=tokens, attention_mask=mask, position_ids=positions, **options).logits[:, -1]

        def only(kept: list[int], *tensors: Tensor) -> list[Tensor]:
            index = to_device(np.array(kept), self.device)
            cache.batch_select_indices(index)
            return [tensor[index] for tensor in tensors]

        distinct = {request.prompt.tobytes(): request.prompt for request in self.requests}
        tokens, mask = self._padded(list(distinct.values()))
        logits = logits_after(tokens, mask)
        if len(distinct) < len(self.requests):
            numbers = {key: number for number, key in enumerate(distinct)}
            logits, mask = only([numbers[request.prompt.tobytes()] for request in self.requests], logits, mask)

        replies: list[list[int]] = [[] for _ in self.requests]
        rows = list(range(len(replies)))
        while True:
            tokens = self.agreed(self.decoding.pick(logits, [generators[row] for row in rows]))
            for row, token in zip(rows, tokens.tolist(), strict=True):
                replies[row] += [] if self._has_ended(replies[row]) else [token]
            going = [place for place, row in enumerate(rows) if not self._has_ended(replies[row])]
            if not going:
                return replies
            if len(going) <= (1 - WORTH_DROPPING) * len(rows):
                rows, (tokens, mask) = [rows[place] for place in going], only(going, tokens, mask)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = logits_after(tokens[:, None], mask)

    def _by_generate(self, model: Any, generators: list[np.random.Generator]) -> list[list[int]]:
        """For a model with a state of its own kind, which only its `generate` knows how to carry."""

        def choose(_so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = self.agreed(self.decoding.pick(logits, generators))
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        tokens, mask = self._padded([request.prompt for request in self.requests])
        stops = list(self.decoding.stops)
        usual, model.generation_config = model.generation_config, GenerationConfig(eos_token_id=stops or None)
        try:
            options = {"max_new_tokens": self.max_new_tokens, "pad_token_id": next(iter(stops), 0)}
            whole = model.generate(tokens, attention_mask=mask, logits_processor=[choose], **options)
        finally:
            model.generation_config = usual
        replies = whole[:, tokens.shape[1] :].tolist()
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
    """None unless keys and values are all that the model remembers, and they stay valid as a row grows."""
    takes = inspect.signature(model.forward).parameters
    is_usual = "position_ids" in takes and takes.keys() & {"cache", "past_key_values"}
    if not is_usual or getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        return None
    cache = DynamicCache(config=model.config)
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    if not is_plain or rope_switch(model.config.get_text_config(decoder=True)):
        return None
    cache.layers = [_RoomyLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _RoomyLayer(DynamicLayer):
    """Writes each new position into spare room, where transformers' own copies the whole cache at every token."""

    rooms: Sequence[Tensor] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if not self.rooms:
            self.lazy_initialization(keys, values)
            self.rooms = [keys[:, :, :0], values[:, :, :0]]
        if end > self.rooms[0].shape[2]:
            more = end + SPARE_POSITIONS - self.rooms[0].shape[2]
            self.rooms = [torch.nn.functional.pad(room, (0, 0, 0, more)) for room in self.rooms]
        for room, new in zip(self.rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        return self._show(end)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.rooms:
            self.rooms = [room.index_select(0, indices) for room in self.rooms]
            self._show(self.get_seq_length())

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (room[:, :, :length] for room in self.rooms)
        return self.keys, self.values
