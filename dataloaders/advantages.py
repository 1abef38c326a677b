"""Advantages: each reply's score, standardized among the replies to the same prompt."""

import numpy as np
from numpy.typing import NDArray

from halotune.dataloaders.example import Kind
from halotune.dataloaders.tokens import Indices


def with_advantages(table: NDArray, splits: list[Indices]) -> NDArray:
    """A copy of the table. A reply that has only a score becomes desirable if it is above its prompt's mean.

    The mean is over all of a prompt's replies in the split, so it does not depend on batch boundaries.
    """
    table = table.copy()
    for rows in filter(len, splits):
        scores = table["score"][rows]
        _, first, prompt, counts = np.unique(
            table["prompt_key"][rows], return_index=True, return_inverse=True, return_counts=True
        )
        shifted = scores - scores[first][prompt]  # Equal scores are then exactly 0, whatever their mean rounds to.
        deviation = shifted - (np.bincount(prompt, shifted) / counts)[prompt]
        std = np.sqrt(np.bincount(prompt, deviation**2) / np.maximum(1, counts - 1))[prompt]
        table["advantage"][rows] = deviation / np.where(std > 0, std, 1)
        is_above = np.where(std > 0, deviation > 0, scores > scores.mean())
        table["desirable"][rows] = np.where(table["kind"][rows] == Kind.SCORED, is_above, table["desirable"][rows])
    return table
