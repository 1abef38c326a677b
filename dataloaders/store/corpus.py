"""All of a run's tokens in a few flat, memory-mapped arrays, with one table row for each reply."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halotune.dataloaders.conversations import LINK
from halotune.dataloaders.tokens import Indices, Row, Tokens

ROW = np.dtype(
    [
        ("prompt_key", np.uint64),
        ("reply_key", np.uint64),
        ("side", np.uint8),
        ("kind", np.uint8),
        ("desirable", np.bool_),
        ("score", np.float64),
        ("prompt", np.int64),  # This and the next index `piece_starts`. A piece is a prompt or a branch.
        ("first_branch", np.int64),
        ("n_branches", np.int32),  # 0 for a row that the loss does not use.
        ("n_scored", np.int32),
        ("prompt_length", np.int32),  # This and the next are measured before truncation.
        ("uncut_length", np.int32),
        ("prompt_was_cut", np.bool_),
        ("turns", np.int32),
        ("turns_cut", np.int32),
        ("advantage", np.float32),  # It depends on the split, so it is filled in later, on a copy.
    ]
)
ARRAYS: dict[str, np.dtype] = {
    "tokens": np.dtype(np.int32),
    "piece_starts": np.dtype(np.int64),
    "rows": ROW,
    "links": LINK,
}
METADATA = "metadata.json"


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    piece_starts: Indices
    rows: NDArray
    links: NDArray
    dropped: dict[str, dict[str, int]]
    digest: str
    """A hash of the parsed examples, so it does not depend on their file or format."""
    highest_token: int
    max_length: int
    unused_columns: list[str]

    @staticmethod
    def open(folder: Path) -> "Corpus":
        def mapped(name: str) -> NDArray:
            is_empty = not (folder / name).stat().st_size
            return np.zeros(0, ARRAYS[name]) if is_empty else np.asarray(np.memmap(folder / name, ARRAYS[name], "r"))

        return Corpus(**{name: mapped(name) for name in ARRAYS} | json.loads((folder / METADATA).read_text()))

    def row(self, index: int, reply_of: int | None = None) -> Row:
        """Row `index`, or its prompt followed by the reply of row `reply_of`."""
        prompt = self._piece(self.rows["prompt"][index])
        reply = self.rows[index if reply_of is None else reply_of]
        branches = map(self._piece, range(reply["first_branch"], reply["first_branch"] + reply["n_branches"]))
        return [np.concatenate([prompt, branch[: self.max_length - len(prompt)]]) for branch in branches]

    def _piece(self, index: int) -> Tokens:
        return self.tokens[self.piece_starts[index] : self.piece_starts[index + 1]]
