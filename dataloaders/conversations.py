"""Finds the rows that belong together: those where one's prompt is an earlier part of another's, and a group's."""

__lazy_modules__ = ["scipy.sparse", "scipy.sparse.csgraph"]

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from halotune.dataloaders.example import Example, canonical

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]

LINK = np.dtype([("prompt_key", np.uint64), ("other", np.uint64), ("is_group", np.bool_)])
"""From a prompt to the prompt of one of its earlier assistant turns, or to its value of `columns.group`."""

# Inside a JSON string a quote has a backslash before it, so this matches only between two turns.
_BEFORE_A_REPLY = re.compile(rb', \{"role": "assistant"')


def _no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class History:
    """What the runs that made a model did with their data."""

    trained: Keys = field(default_factory=_no_keys)
    contexts: Keys = field(default_factory=_no_keys)
    """What the trained prompts link to."""
    held_out: Keys = field(default_factory=_no_keys)
    """Prompts and groups."""
    lacks_last_run: bool = False
    """Runs by 0.1.0 recorded none of this."""


def links_of(example: Example, text: bytes, key: int) -> Iterator[tuple[int, int, bool]]:
    """`text` is the canonical text of its prompt and tools, and `key` the hash of that."""
    if example.group is not None:
        yield key, xxhash.xxh3_64_intdigest(canonical(example.group)), True
    if len(example.prompt) < 3:
        return
    ending, so_far, done = b"], %b]" % canonical(example.tools), xxhash.xxh3_64(), 0
    for match in _BEFORE_A_REPLY.finditer(text, endpos=len(text) - len(ending)):
        so_far.update(text[done : match.start()])
        earlier, done = so_far.copy(), match.start()
        earlier.update(ending)
        yield key, earlier.intdigest(), False


class Conversations:
    def __init__(self, prompt_keys: Keys, links: NDArray, history: History) -> None:
        # Opening turns that no row is about, such as a few worked examples, join nothing.
        known = np.concatenate([prompt_keys, history.trained, history.held_out])
        links = links[np.isin(links["prompt_key"], prompt_keys) & (links["is_group"] | np.isin(links["other"], known))]
        self._keys = np.union1d(prompt_keys, links["other"])
        ends = tuple(np.searchsorted(self._keys, links[end]) for end in ("prompt_key", "other"))
        self._of_key = np.arange(len(self._keys))
        if len(links):
            graph = coo_array((np.ones(len(links), bool), ends), shape=(len(self._keys),) * 2)
            self._of_key = connected_components(graph, directed=False)[1]
        self.of_row = self._of_key[np.searchsorted(self._keys, prompt_keys)]
        """Conversations are numbered in the order of their lowest keys."""

    def with_any(self, rows: Mask) -> Mask:
        """The rows that share a conversation with one of these."""
        return np.isin(self.of_row, self.of_row[rows])

    def reaching(self, *keys: Keys) -> Mask:
        """The rows whose conversation holds one of these prompts or groups."""
        return np.isin(self.of_row, self._of_key[np.isin(self._keys, np.concatenate(keys))])
