"""The counts in data_report.json."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halotune.dataloaders.example import Kind
from halotune.dataloaders.tokens import Indices

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def count_split(table: NDArray, examples: Indices, shared_prompts: NDArray, dropped: dict[str, int]) -> dict[str, Any]:
    def column(name: str) -> NDArray:
        return table[name][examples]

    is_labelled = column("kind") != Kind.SCORED
    was_cut = column("prompt_was_cut") | (column("turns_cut") > 0)
    duplicates, contradictory = _repeats(table, examples.ravel())
    return {
        "examples": len(examples),
        "pairs": int(np.sum((column("kind") == Kind.PAIR) & column("desirable"))),
        "desirable": int(np.sum(column("desirable") & is_labelled)),
        "undesirable": int(np.sum(~column("desirable") & is_labelled)),
        "truncated": int(np.sum(was_cut.any(axis=1))),
        "truncated_prompts": int(np.sum(column("prompt_was_cut").any(axis=1))),
        "truncated_replies": int(np.sum(column("turns_cut"))),
        "duplicates": duplicates,
        "contradictory": contradictory,
        "shared_prompts": len(np.intersect1d(column("prompt_key"), shared_prompts)),
        "dropped": dropped,
    }


def pair_positions(table: NDArray, rows: Indices) -> Indices:
    """The positions in `rows` of each chosen row that is followed by its pair's rejected row."""
    from_pair, desirable = table["kind"][rows] == Kind.PAIR, table["desirable"][rows]
    return np.flatnonzero((from_pair & desirable)[:-1] & (from_pair & ~desirable)[1:] & (np.diff(rows) == 1))


def _repeats(table: NDArray, rows: Indices) -> tuple[int, int]:
    """How many rows or pairs repeat an earlier one, and how many occur with contradictory labels."""
    prompts, replies, scores = (table[name][rows] for name in ("prompt_key", "reply_key", "score"))
    chosen = pair_positions(table, rows)
    # A pair counts as one item: its key ignores the order of the replies, and its label is which of them won.
    scores[chosen] = replies[chosen] > replies[chosen + 1]
    replies[chosen] += replies[chosen + 1]
    keys, scores = (np.delete(values, chosen + 1) for values in (prompts * _MIXER + replies, scores))
    order = np.lexsort((scores, keys))
    keys, scores = keys[order], scores[order]
    same_key, same_score = keys[1:] == keys[:-1], scores[1:] == scores[:-1]
    return int(np.sum(same_key & same_score)), len(np.unique(keys[1:][same_key & ~same_score]))
