"""Splits a step's batch into micro-batches of about equal token counts."""

import heapq
from collections.abc import Sequence
from functools import reduce

import numpy as np

from halotune.dataloaders.batching.packing import Packer
from halotune.dataloaders.tokens import Row, common_prefix, ids_of

Item = Sequence[Row]
"""Rows that must share a micro-batch: one row, or a pair."""

# Splitting a prompt's rows computes the prompt again. That is done only where it saves a real share of the memory.
WORTH_SPLITTING = 1.5


def split_microbatches(items: Sequence[Item], packer: Packer, budget: int, multiple_of: int = 1) -> list[list[int]]:
    """The item indices of each micro-batch. Empty micro-batches pad their count to a multiple of `multiple_of`."""
    batches = _balanced(items, packer, budget, multiple_of) if packer.shares_prefixes else _by_length(items, budget)
    return batches + [[] for _ in range(-len(batches) % multiple_of)]


def _balanced(items: Sequence[Item], packer: Packer, budget: int, multiple_of: int) -> list[list[int]]:
    bundles = _bundles(items, packer, budget)
    # What every bundle starts with, such as a system message, is computed once in each micro-batch.
    prompts = (_prompt(items[bundle[0]]) for bundle, _ in bundles)
    prefix = len(reduce(lambda a, b: a[: common_prefix(a, b)], prompts))
    sized = sorted(((cost - prefix, bundle) for bundle, cost in bundles), key=lambda entry: -entry[0])
    room = max(1, budget - prefix)

    count = -(-sum(min(size, room) for size, _ in sized) // room) or 1
    while True:
        count += -count % multiple_of
        bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
        for size, bundle in sized:
            load, number, members = bins[0]
            if members and load + size > room:
                break
            heapq.heapreplace(bins, (load + max(1, size), number, members + bundle))
        else:
            return [sorted(members) for _, _, members in sorted(bins, reverse=True) if members]
        count += 1 + count // 20


def _bundles(items: Sequence[Item], packer: Packer, budget: int) -> list[tuple[list[int], int]]:
    """Bundles the items that share a prompt. Returns each bundle with its cost in tokens."""

    def cost(members: list[int]) -> int:
        return packer.cost([row for i in members for row in items[i]])

    by_prompt: dict[bytes, list[int]] = {}
    for i, item in enumerate(items):
        by_prompt.setdefault(_prompt(item).tobytes(), []).append(i)
    bundles, pending = [], list(by_prompt.values())
    while pending:
        members = pending.pop()
        size, halves = cost(members), [members[: len(members) // 2], members[len(members) // 2 :]]
        if size > budget and len(members) > 1 and size > WORTH_SPLITTING * max(cost([i]) for i in members):
            pending += halves
        else:
            bundles.append((members, size))
    return bundles


def _prompt(item: Item) -> np.ndarray:
    sequence = item[0][0]
    return ids_of(sequence[: np.argmax(sequence >= 0)])


def _by_length(items: Sequence[Item], budget: int) -> list[list[int]]:
    """Groups items of similar length, which minimizes padding."""
    lengths = [[len(sequence) for row in item for sequence in row] for item in items]
    batches: list[list[int]] = []
    width = height = 0
    for i in sorted(range(len(items)), key=lambda i: -max(lengths[i])):
        if not batches or width * (height + len(lengths[i])) > budget:
            batches.append([])
            width, height = max(lengths[i]), 0
        batches[-1].append(i)
        height += len(lengths[i])
    return batches
