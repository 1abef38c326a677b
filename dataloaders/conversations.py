"""Finds rows that must stay in one split: one's prompt is a prefix of another's, or they share a `columns.group`."""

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
"""An edge from a prompt to the prompt of one of its earlier assistant turns, or to its value of `columns.group`."""

# Inside a JSON string a quote has a backslash before it, so this matches only between two turns.
_BEFORE_REPLY = re.compile(rb', \{"role": "assistant"')
# A change of speaker in a transcript that is written as one string: `User:`, `<|assistant|>` or `[/INST]`.
_SPEAKER = re.compile(
    rb"(\\n(?:\\n)?)([# ]{0,4}[A-Z]\w{0,15}:)(\\n| )?|(<\||<start_|\[/)[\w|]{1,30}[>\]]\w{0,10}(\\n\\n|\\n| )?"
)

# A prompt that over half of all prompts continue, and at least this many, is a greeting: it links no conversations.
MIN_GREETING_CONTINUATIONS = 20


def _no_keys() -> Keys:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True)
class History:
    """The prompt keys that a model's earlier runs trained on and held out."""

    trained: Keys = field(default_factory=_no_keys)
    contexts: Keys = field(default_factory=_no_keys)
    """The earlier turns and the groups that the trained prompts link to."""
    held_out: Keys = field(default_factory=_no_keys)
    """Prompts and groups."""
    lacks_last_run: bool = False
    """Runs by 0.1.0 recorded none of this."""
    expected: Keys = field(default_factory=_no_keys)
    """Prompts that 0.2.0 read from these same files. It misread some formats, whose rows now have other keys."""

    def is_outdated(self, prompt_keys: Keys) -> bool:
        return not np.isin(self.expected, prompt_keys).all()


def links_of(example: Example, text: bytes, key: int) -> Iterator[tuple[int, int, bool]]:
    """`text` is the canonical text of its prompt and tools, and `key` the hash of that."""
    if example.group is not None:
        yield key, xxhash.xxh3_64_intdigest(canonical(example.group)), True
    ending, so_far, done = b"], %b]" % canonical(example.tools), xxhash.xxh3_64(), 0
    if len(example.prompt) > 2:
        cuts = [match.start() for match in _BEFORE_REPLY.finditer(text)]
    else:  # An earlier prompt may end before the next speaker's name or after it, with or without the space there.
        ending = b'"}' + ending
        cuts = sorted({cut for match in _SPEAKER.finditer(text) for i in range(6) for cut in match.span(i)} - {-1})
    for cut in cuts:
        so_far.update(text[done:cut])
        earlier, done = so_far.copy(), cut
        earlier.update(ending)
        yield key, earlier.intdigest(), False


class Conversations:
    def __init__(self, prompt_keys: Keys, links: NDArray, history: History) -> None:
        # A prefix that is no row's own prompt, such as few-shot examples, links nothing.
        known = np.concatenate([prompt_keys, history.trained, history.held_out])
        links = links[np.isin(links["prompt_key"], prompt_keys) & (links["is_group"] | np.isin(links["other"], known))]
        greetings = _greetings(links[~links["is_group"]], len(np.unique(prompt_keys)))
        links = links[~np.isin(links["other"], greetings)]
        self.is_greeting = np.isin(prompt_keys, greetings)
        """Such a row must be trained on, since training rows contain it."""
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

    def containing(self, *keys: Keys) -> Mask:
        """The rows whose conversation holds one of these prompts or groups."""
        return np.isin(self.of_row, self._of_key[np.isin(self._keys, np.concatenate(keys))])


def _greetings(links: NDArray, n_prompts: int) -> list[np.uint64]:
    least = max(MIN_GREETING_CONTINUATIONS, n_prompts // 2 + 1)
    earlier, counts = np.unique(links["other"], return_counts=True)
    common = earlier[counts >= least]
    return [key for key in common if len(np.unique(links["prompt_key"][links["other"] == key])) >= least]
