"""A sequence is one int32 array. A scored token is stored as its id, and any other as ~id, which is negative.

The sign is the loss mask, so the mask survives concatenation and truncation, and never depends on a token's id.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]

Row = list[Tokens]
"""The sequences, prompt included, that score one reply. There is one, unless its turns must be scored apart."""


@dataclass(slots=True)
class Encoded:
    """A tokenized example: the prompt and, for each reply, its branches (continuations of that prompt)."""

    prompt: Tokens
    replies: list[list[Tokens]]

    def longest_reply(self) -> int:
        return max(len(branch) for branches in self.replies for branch in branches)

    def __len__(self) -> int:
        return len(self.prompt) + self.longest_reply()


def ids_of(tokens: Tokens) -> Tokens:
    return np.where(tokens < 0, ~tokens, tokens)


def count_scored(row: Row) -> int:
    return sum(int(np.count_nonzero(sequence >= 0)) for sequence in row)


def common_prefix(first: NDArray, second: NDArray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length
