"""Splits rows into micro-batches, runs those on the ranks, and gathers the outputs in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halotune.dataloaders.batching.microbatches import split_microbatches
from halotune.dataloaders.batching.packing import PackedBatch, Packer
from halotune.dataloaders.batching.sampler import Step
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.tokens import Indices, Row, count_scored
from halotune.runtime.devices import to_device
from halotune.trainers.backends.single import FILLER_ROW, Backend


@dataclass(frozen=True)
class Rows:
    """Rows to score, in items that must each stay in one micro-batch."""

    items: Sequence[Sequence[Row]]
    packed: dict[tuple[Packer, int], list["MicroBatch"]] = field(default_factory=dict, compare=False)
    """Caches this rank's micro-batches, by packer and token budget."""

    @staticmethod
    def matched(corpus: Corpus, step: Step) -> "Rows":
        return Rows([[corpus.row(row) for row in example] for example in step.examples])

    @staticmethod
    def mismatched(corpus: Corpus, step: Step) -> "Rows":
        return Rows([[corpus.row(row, reply_of)] for row, reply_of in zip(step.rows, step.kl_rows, strict=False)])

    def __add__(self, other: "Rows") -> "Rows":
        return Rows([*self.items, *other.items])

    @cached_property
    def rows(self) -> list[Row]:
        return [row for item in self.items for row in item]

    @cached_property
    def lengths(self) -> Indices:
        return np.array([count_scored(row) for row in self.rows], np.int64)

    @property
    def n_scored(self) -> int:
        return int(self.lengths.sum())


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch, and which of the batch's rows and scored tokens it holds."""

    batch: PackedBatch
    items: list[Sequence[Row]]
    rows: Indices
    tokens: Indices


class Engine:
    """A pass returns the outputs for all scored tokens, row after row. It is a collective: run it on every rank."""

    def __init__(self, backend: Backend, tokens_per_microbatch: int) -> None:
        self.backend, self.world = backend, backend.world
        self.tokens_per_microbatch = tokens_per_microbatch
        self.packer = backend.policy.scorer.packer()
        self.latest: list[Sequence[Row]] = []
        """The items of the micro-batch that ran last, or is running."""

    def prepare(self, *groups: Rows) -> None:
        """Packs them in advance. This costs nothing while a GPU is still working on a queued pass."""
        for rows in groups:
            self._microbatches(rows)

    @torch.no_grad()
    def score(self, rows: Rows, advance: Callable[[int], None] = lambda _: None) -> Tensor:
        def forward(part: MicroBatch, _is_last: bool) -> Tensor:
            scores = self.backend.score(part.batch)
            advance(len(part.rows) * self.world.size)
            return scores

        return self._run(rows, forward)

    def train(self, rows: Rows, loss_of: Callable[[Tensor, MicroBatch], Tensor]) -> Tensor:
        def forward_backward(part: MicroBatch, is_last: bool) -> Tensor:
            with self.backend.microbatch(is_last):
                scores = self.backend.score(part.batch)
                self.backend.backward(loss_of(scores, part) if len(part.rows) else scores.sum() * 0)
            return scores.detach()

        return self._run(rows, forward_backward)

    def _run(self, rows: Rows, compute: Callable[[MicroBatch, bool], Tensor]) -> Tensor:
        outputs = torch.zeros(rows.n_scored, *self.backend.policy.scorer.output_shape, device=self.world.device)
        for part in (parts := self._microbatches(rows)):
            self.latest = part.items
            scores = compute(part, part is parts[-1])
            if len(part.rows):
                outputs.index_copy_(0, to_device(part.tokens, outputs.device), scores)
        return self.world.sum(outputs) if parts else outputs

    def _microbatches(self, group: Rows) -> list[MicroBatch]:
        key, world = (self.packer, self.tokens_per_microbatch), self.world
        if group.items and key not in group.packed:
            item_sizes, parts = np.array([len(item) for item in group.items]), []
            for items in split_microbatches(group.items, *key, world.size)[world.rank :: world.size]:
                rows = ranges(item_sizes, np.array(items, np.int64))
                batch = self.packer.pack([group.rows[row] for row in rows] or [FILLER_ROW])
                parts.append(MicroBatch(batch, [group.items[i] for i in items], rows, ranges(group.lengths, rows)))
            group.packed[key] = parts
        return group.packed.get(key, [])


def ranges(sizes: Indices, chosen: Indices, starts: Indices | None = None) -> Indices:
    """The concatenated indices of the chosen ranges. Without `starts`, each range starts where the previous ends."""
    starts = np.cumsum(sizes) - sizes if starts is None else starts
    lengths = sizes[chosen].astype(np.int64)
    return np.arange(lengths.sum()) + np.repeat(starts[chosen] - (np.cumsum(lengths) - lengths), lengths)
