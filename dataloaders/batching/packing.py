"""Lays rows out for one forward pass: packed with their prefixes shared, or padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from halotune.dataloaders.tokens import Indices, Row, Tokens, common_prefix, ids_of

# Two sequences share a position only if the model treats it the same in both, so flags are part of the token.
_ID = (1 << 32) - 1
_LONG = 1 << 32
_EDITED = 1 << 33


@dataclass(frozen=True)
class Chains:
    """A chain is the part of a sequence that no earlier one in the batch has. It attends to its whole sequence."""

    lengths: list[int]
    sequence_lengths: list[int]
    key_index: Indices
    """The batch positions of each chain's whole sequence, concatenated: its attention keys."""


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Indices
    """[1, tokens] when packed; [sequences, longest] when padded."""
    position_ids: Indices
    chains: Chains | None
    sources: Indices
    """[scored]: the flat position that predicts each scored token, row after row."""
    targets: Indices
    """[scored]"""
    is_long: NDArray[np.bool_]
    """Shaped as `input_ids`: whether the token's sequence is longer than `Packer.rope_switch`."""
    edited: Indices
    """The flat positions that LoReFT edits."""


@dataclass(frozen=True)
class Packer:
    shares_prefixes: bool = True
    rope_switch: int | None = None
    """The length past which the model uses other rotary frequencies."""
    edited_ends: tuple[int, int] = (0, 0)
    """How many of a prompt's first and last positions LoReFT edits."""

    def pack(self, rows: Sequence[Row]) -> PackedBatch:
        sequences = [sequence for row in rows for sequence in row]
        inputs = [self._inputs(sequence) for sequence in sequences]
        flagged, position_ids, places, chains = _shared(inputs) if self.shares_prefixes else _padded(inputs)
        scored = [np.flatnonzero(sequence >= 0) for sequence in sequences]
        return PackedBatch(
            input_ids=flagged & _ID,
            position_ids=position_ids,
            chains=chains,
            sources=np.concatenate([place[at - 1] for place, at in zip(places, scored, strict=True)]),
            targets=np.concatenate([tokens[at] for tokens, at in zip(sequences, scored, strict=True)]).astype(np.int64),
            is_long=flagged & _LONG > 0,
            edited=np.flatnonzero(flagged & _EDITED),
        )

    def cost(self, rows: Sequence[Row]) -> int:
        """The number of positions that one forward pass over these rows computes."""
        inputs = [self._inputs(sequence) for row in rows for sequence in row]
        if not self.shares_prefixes:
            return len(inputs) * max(map(len, inputs))
        inputs.sort(key=np.ndarray.tobytes)
        return sum(map(len, inputs)) - sum(common_prefix(*neighbours) for neighbours in pairwise(inputs))

    def _inputs(self, sequence: Tokens) -> Indices:
        inputs = ids_of(sequence[:-1]).astype(np.int64)  # The last token predicts nothing.
        if self.rope_switch is not None and len(sequence) > self.rope_switch:
            inputs |= _LONG
        if any(self.edited_ends):
            first, last = self.edited_ends
            prompt = inputs[: np.argmax(sequence >= 0)]
            prompt[:first] |= _EDITED
            prompt[max(0, len(prompt) - last) :] |= _EDITED
        return inputs


def _shared(inputs: list[Indices]) -> tuple[Indices, Indices, list[Indices], Chains]:
    """In sorted order a sequence shares the most with the one before it, so this walks their trie depth first."""
    places: list[Indices] = [np.zeros(0, np.int64)] * len(inputs)
    new_tokens, positions, keys = [], [], []
    total, previous = 0, None
    for i in sorted(range(len(inputs)), key=lambda i: inputs[i].tobytes()):
        shared = 0 if previous is None else common_prefix(inputs[previous], inputs[i])
        n_new = len(inputs[i]) - shared
        places[i] = np.concatenate([places[previous or 0][:shared], np.arange(total, total + n_new)])
        if n_new:
            new_tokens.append(inputs[i][shared:])
            positions.append(np.arange(shared, len(inputs[i])))
            keys.append(places[i])
        total, previous = total + n_new, i
    chains = Chains([len(chain) for chain in new_tokens], [len(key) for key in keys], np.concatenate(keys))
    return np.concatenate(new_tokens)[None], np.concatenate(positions)[None], places, chains


def _padded(inputs: list[Indices]) -> tuple[Indices, Indices, list[Indices], None]:
    """Padding goes on the right, where a causal model cannot see it, so it needs no mask and no pad token."""
    width = max(map(len, inputs))
    input_ids = np.stack([np.pad(tokens, (0, width - len(tokens)), mode="edge") for tokens in inputs])
    places = [i * width + np.arange(len(tokens)) for i, tokens in enumerate(inputs)]
    return input_ids, np.tile(np.arange(width), (len(inputs), 1)), places, None
