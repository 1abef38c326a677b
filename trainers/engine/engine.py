"""Runs rows through the model: cut into micro-batches, dealt to the processes, and put back in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halotune.dataloaders.batching.microbatches import cut
from halotune.dataloaders.batching.packing import PackedBatch, Packer
from halotune.dataloaders.batching.sampler import Step
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.tokens import Indices, Row, count_scored
from halotune.runtime.devices import to_device
from halotune.trainers.backends.single import Backend

# For a process that has no rows in a micro-batch, and must still enter its collectives.
_FILLER: Row = [np.array([~0, 0], np.int32)]


@dataclass(frozen=True)
class Rows:
    """Rows to score, in items that must each stay in one micro-batch."""

    items: Sequence[Sequence[Row]]
    packed: dict[tuple[Packer, int], list["MicroBatch"]] = field(default_factory=dict, compare=False)
    """This process's micro-batches, for each way that it has been cut."""

    @staticmethod
    def matched(corpus: Corpus, step: Step) -> "Rows":
        return Rows([[corpus.row(row) for row in example] for example in step.examples])

    @staticmethod
    def mismatched(corpus: Corpus, step: Step) -> "Rows":
        return Rows([[corpus.row(row, reply_of)] for row, reply_of in zip(step.rows, step.partners, strict=False)])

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
    """One micro-batch, and which of the work's rows and scored tokens it holds."""

    batch: PackedBatch
    items: list[Sequence[Row]]
    rows: Indices
    tokens: Indices


class Engine:
    """Every process must enter each method. A pass returns the outputs for all scored tokens, row after row."""

    def __init__(self, backend: Backend, tokens_per_microbatch: int) -> None:
        self.backend, self.world = backend, backend.world
        self.tokens_per_microbatch = tokens_per_microbatch
        self.packer = backend.policy.scorer.packer()
        self.latest: list[Sequence[Row]] = []
        """The items of the micro-batch that ran last, or is running."""

    def prepare(self, *works: Rows) -> None:
        """Packs them now. A GPU runs behind the host, so between a pass and the wait for its result this is free."""
        for work in works:
            if work.items:
                self._packed(work)

    @torch.no_grad()
    def score(self, work: Rows, advance: Callable[[int], None] = lambda _: None) -> Tensor:
        outputs = torch.zeros(work.n_scored, *self.backend.policy.scorer.output_shape, device=self.world.device)
        if not work.items:
            return outputs
        for part, _ in self._parts(work):
            self._put(outputs, part, self.backend.score(part.batch))
            advance(len(part.rows) * self.world.size)
        return self.world.sum(outputs)

    def train(self, work: Rows, loss_of: Callable[[Tensor, MicroBatch], Tensor]) -> Tensor:
        outputs = torch.zeros(work.n_scored, *self.backend.policy.scorer.output_shape, device=self.world.device)
        for part, is_last in self._parts(work):
            with self.backend.microbatch(is_last):
                scores = self.backend.score(part.batch)
                self.backend.backward(loss_of(scores, part) if len(part.rows) else scores.sum() * 0)
            self._put(outputs, part, scores.detach())
        return self.world.sum(outputs)

    def _put(self, outputs: Tensor, part: MicroBatch, scores: Tensor) -> None:
        if len(part.rows):
            outputs.index_copy_(0, to_device(part.tokens, outputs.device), scores)

    def _parts(self, work: Rows) -> Iterator[tuple[MicroBatch, bool]]:
        parts = self._packed(work)
        for part in parts:
            self.latest = part.items
            yield part, part is parts[-1]

    def _packed(self, work: Rows) -> list[MicroBatch]:
        way, world = (self.packer, self.tokens_per_microbatch), self.world
        if way not in work.packed:
            item_sizes, parts = np.array([len(item) for item in work.items]), []
            for items in cut(work.items, *way, world.size)[world.rank :: world.size]:
                rows = ranges(item_sizes, np.array(items, np.int64))
                batch = self.packer.pack([work.rows[row] for row in rows] or [_FILLER])
                parts.append(MicroBatch(batch, [work.items[item] for item in items], rows, ranges(work.lengths, rows)))
            work.packed[way] = parts
        return work.packed[way]


def ranges(sizes: Indices, chosen: Indices, starts: Indices | None = None) -> Indices:
    """Given consecutive runs of these sizes (or runs at these starts), the positions in the chosen ones."""
    starts = np.cumsum(sizes) - sizes if starts is None else starts
    lengths = sizes[chosen].astype(np.int64)
    return np.arange(lengths.sum()) + np.repeat(starts[chosen] - (np.cumsum(lengths) - lengths), lengths)
