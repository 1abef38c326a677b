"""Tokenizes examples in batches and appends them to a corpus's files, so that memory does not grow with the data."""

import json
import os
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from halotune.core.console import Progress
from halotune.core.errors import UsageError
from halotune.dataloaders.conversations import LINK, links_of
from halotune.dataloaders.example import BadRow, Dropped, Example, Kind, canonical_texts, is_scored
from halotune.dataloaders.formats.parser import UNRATED
from halotune.dataloaders.sources import Split, SplitName
from halotune.dataloaders.store.corpus import ARRAYS, METADATA, ROW
from halotune.dataloaders.tokenization.encoding import Encoder, RenderedExample
from halotune.dataloaders.tokenization.truncation import Limits, truncate
from halotune.dataloaders.tokens import Encoded, Tokens, count_scored, ids_of
from halotune.settings import Feedback

BATCH_BYTES = 1 << 19

# For each kind of feedback that a loss may need: the kinds of row that it cannot use, and what to do about them.
_WRONG_FEEDBACK: dict[Feedback, dict[Kind, str]] = {
    "demonstrations": {Kind.SCORED: "has a score. Say which scores are good enough to imitate: labels.threshold=N"},
    "scores": {Kind.DEMONSTRATION: "has no feedback, but this loss needs scores, labels or pairs. Use loss=sft"},
    "labels": {
        Kind.DEMONSTRATION: "has no feedback, but this loss needs a 'label' column, or pairs. "
        "Use loss=sft, or columns.label=NAME",
        Kind.SCORED: "has a score, but this loss needs labels. Say which scores are good: labels.threshold=N",
    },
    "pairs": {
        Kind.DEMONSTRATION: "has no feedback, but this loss needs 'chosen' and 'rejected' replies. Use loss=sft",
        Kind.BINARY: "is one reply with a label, but this loss needs pairs. Use loss=kto, which learns from labels",
        Kind.SCORED: "is one reply with a score, but this loss needs pairs. "
        "Use loss=grpo, or loss=kto with labels.threshold=N",
    },
}


@dataclass(frozen=True)
class LossNeeds:
    feedback: Feedback
    scores_only_ends: bool = False
    """For a reward model: a placeholder token follows each reply, and only that token is scored."""


@dataclass(slots=True)
class _Pending:
    place: str
    side: SplitName
    keys: list[int]
    """The prompt's, then each reply's."""
    example: Example
    rendered: RenderedExample | None


def write_corpus(folder: Path, splits: list[Split], encoder: Encoder, limits: Limits, needs: LossNeeds) -> None:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in ARRAYS}
        progress = stack.enter_context(Progress("Reading data", None, "rows"))
        writer = _Writer(files, stack.enter_context(ThreadPoolExecutor(1)), encoder, limits, needs)
        for split in splits:
            n_templated, n_rows = 0, 0
            for place, item in split:
                if needs.feedback != "demonstrations" and getattr(item, "kind", None) is Kind.DEMONSTRATION:
                    item = _without_feedback(place, item, split, needs)
                n_templated += writer.add(place, item, split.side)
                n_rows += 1
                progress.advance()
                if n_rows == 1000:
                    check_not_templated(split.table.name, n_templated, n_rows)
            check_not_templated(split.table.name, n_templated, n_rows)
        unused = list(dict.fromkeys(str(column) for split in splits for column in split.unused_columns))
        (folder / METADATA).write_text(json.dumps(writer.finish() | {"unused_columns": unused}))
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())


def _without_feedback(place: str, item: Example | Dropped, split: Split, needs: LossNeeds) -> Example | Dropped:
    """In a file that has a label or score column, a row without it is unrated."""
    if not split.fields.keys().isdisjoint(("label", "score")):
        return UNRATED
    if needs.feedback != "pairs" and (columns := split.scan_first_rows().possible_labels()):
        raise UsageError(
            f"{place}: this row has no feedback, which this loss needs. If it is in the column "
            f"{' or '.join(map(repr, columns))}, say so: {next(iter(columns.values()))}."
        )
    return item


class _Writer:
    def __init__(
        self, files: dict[str, Any], pool: ThreadPoolExecutor, encoder: Encoder, limits: Limits, needs: LossNeeds
    ) -> None:
        self.files, self.pool, self.encoder, self.limits, self.needs = files, pool, encoder, limits, needs
        self.digest = xxhash.xxh3_64()
        self.dropped: dict[str, Counter[str]] = {"train": Counter(), "test": Counter()}
        self.pending: list[_Pending] = []
        self.links: list[tuple[int, int, bool]] = []
        self.in_flight: tuple[list[_Pending], Future[Any]] | None = None
        self.pending_bytes = self.n_pieces = self.n_tokens = self.highest_token = 0
        files["piece_starts"].write(np.zeros(1, np.int64).tobytes())

    def add(self, place: str, item: Example | Dropped, side: SplitName) -> bool:
        """Returns whether the prompt seems to have the chat template applied already."""
        if isinstance(item, Dropped):
            self._drop(item.reason, side)
            return False
        try:
            if mismatch := _WRONG_FEEDBACK[self.needs.feedback].get(item.kind):
                raise BadRow(f"this row {mismatch}.")
            texts = canonical_texts(item)
            keys = list(map(xxhash.xxh3_64_intdigest, texts))
            labels = [(reply.desirable, reply.score) for reply in item.replies]
            self.digest.update(repr((keys, int(side), int(item.kind), labels)).encode())
            self.links += links_of(item, texts[0], keys[0])
            if self.needs.feedback == "demonstrations":
                item = replace(item, replies=item.replies[:1])
            is_used = item.replies[0].desirable or self.needs.feedback != "demonstrations"
            rendered = self.encoder.render(item) if is_used else None
        except BadRow as problem:
            raise UsageError(problem.at(place)) from None
        self.pending.append(_Pending(place, side, keys, item, rendered))
        self.pending_bytes += sum(map(len, texts))
        if self.pending_bytes >= BATCH_BYTES:
            self._flush()
        return self.encoder.looks_templated(item)

    def finish(self) -> dict[str, Any]:
        self._flush()
        self._flush()  # Each flush writes the batch before it.
        metadata = {"dropped": self.dropped, "digest": self.digest.hexdigest(), "highest_token": self.highest_token}
        return metadata | {"max_length": self.limits.max_length + self.needs.scores_only_ends}

    def _drop(self, reason: str, side: SplitName) -> None:
        self.dropped["test" if side is SplitName.TEST else "train"][reason] += 1

    def _flush(self) -> None:
        """The tokenizer releases the GIL, so it works on this batch while the next is read and rendered."""
        rendered = [item.rendered for item in self.pending if item.rendered]
        previous, self.in_flight = (
            self.in_flight,
            (self.pending, self.pool.submit(self.encoder.run_tokenizer, rendered)),
        )
        self.files["links"].write(np.array(self.links, LINK).tobytes())
        self.pending, self.links, self.pending_bytes = [], [], 0
        if previous:
            self._write(previous[0], previous[1].result())

    def _write(self, batch: list[_Pending], encodings: Any) -> None:
        pieces: list[Tokens] = []
        rows: list[tuple[Any, ...]] = []
        results = iter(self.encoder.apply_masks([item.rendered for item in batch if item.rendered], encodings))
        for item in batch:
            rows += self._rows(item, next(results) if item.rendered else None, pieces)
        self.files["rows"].write(np.array(rows, ROW).tobytes())
        if pieces:
            tokens = np.concatenate(pieces)
            self.files["tokens"].write(tokens.tobytes())
            ends = self.n_tokens + np.cumsum([len(piece) for piece in pieces], dtype=np.int64)
            self.files["piece_starts"].write(ends.tobytes())
            self.highest_token = max(self.highest_token, int(tokens.max()), int(~tokens.min()))
            self.n_pieces, self.n_tokens = self.n_pieces + len(pieces), self.n_tokens + len(tokens)

    def _rows(self, item: _Pending, uncut: Encoded | None, pieces: list[Tokens]) -> list[tuple[Any, ...]]:
        """The example's rows of the table. Its tokens are added to `pieces`."""
        example, heads = item.example, []
        for key, reply in zip(item.keys[1:], example.replies, strict=False):
            score = reply.desirable if reply.score is None else reply.score
            heads.append((item.keys[0], key, item.side, example.kind, reply.desirable, score))
        if uncut is None:  # An unused row stays in the table, so that the held-out split is the same for every loss.
            return [heads[0] + (0,) * (len(ROW.descr) - len(heads[0]))]
        try:
            truncated = truncate(example, uncut, self.encoder.encode, self.limits)
        except BadRow as problem:
            raise UsageError(problem.at(item.place)) from None
        prompt, replies = truncated.encoded.prompt, truncated.encoded.replies
        n_scored = list(map(count_scored, replies))
        if not (len(prompt) and all(n_scored)):
            self._drop("nothing_to_score", item.side)
            return []
        if self.needs.scores_only_ends:
            replies = [[np.append(~ids_of(reply[-1]), np.int32(0))] for reply in replies]
            n_scored = [1] * len(n_scored)
        rows, prompt_piece = [], self.n_pieces + len(pieces)
        pieces.append(prompt)
        for i, branches in enumerate(replies):
            where = (prompt_piece, self.n_pieces + len(pieces), len(branches))
            sizes = (n_scored[i], len(uncut.prompt), len(uncut.prompt) + max(map(len, uncut.replies[i])))
            cuts = (truncated.prompt_was_cut, sum(map(is_scored, example.replies[i].turns)), truncated.turns_cut[i])
            rows.append((*heads[i], *where, *sizes, *cuts, 0))
            pieces += branches
        return rows


def check_not_templated(name: str, n_templated: int, n_rows: int) -> None:
    if 2 * n_templated > n_rows:
        raise UsageError(
            f"{name}: {n_templated:,} of {n_rows:,} prompts already hold the chat template's tokens, and would "
            "be templated a second time. Use template=plain to take them as they are."
        )
