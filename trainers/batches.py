"""What the loop trains on: one batch for each optimizer step, from any source."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from numpy.typing import NDArray

from halotune.dataloaders.batching.sampler import BatchSampler, Step
from halotune.dataloaders.report import pair_positions
from halotune.dataloaders.store.corpus import Corpus
from halotune.dataloaders.tokens import Indices
from halotune.trainers.engine.engine import Rows


@dataclass(frozen=True)
class StepBatch:
    """A whole step's batch, the same on every rank. `Scores` explains the three [rows] arrays."""

    step: int  # Counts from 0.
    matched: Rows
    mismatched: Rows  # Each prompt with another prompt's reply, for KTO's KL estimate. Otherwise empty.
    desirable: NDArray
    score: NDArray
    advantage: NDArray
    pairs: Indices  # The positions of the chosen rows that are followed by their rejected row.

    @staticmethod
    def of(corpus: Corpus, indices: Step, step: int = 0) -> "StepBatch":
        table, pairs = corpus.rows[indices.rows], pair_positions(corpus.rows, indices.rows)
        matched, mismatched = Rows.matched(corpus, indices), Rows.mismatched(corpus, indices)
        return StepBatch(step, matched, mismatched, table["desirable"], table["score"], table["advantage"], pairs)


class BatchSource(Protocol):
    def __len__(self) -> int: ...

    def get(self, step: int) -> StepBatch:
        """Steps come in order, but every run and resume first asks for step 0, which the divergence check keeps."""

    def peek(self, step: int) -> StepBatch | None:
        """The object that `get` will return, before the previous step's update. None if it does not exist yet."""

    def examples_after(self, n_steps: int) -> int: ...

    def ends_epoch(self, n_steps: int) -> bool: ...


class CorpusBatches:
    """The `BatchSource` of a fixed dataset."""

    def __init__(self, corpus: Corpus, sampler: BatchSampler) -> None:
        self.sampler, self.examples_after = sampler, sampler.examples_after
        self.get = lru_cache(maxsize=1)(lambda step: StepBatch.of(corpus, sampler[step], step))

    def __len__(self) -> int:
        return len(self.sampler)

    def peek(self, step: int) -> StepBatch | None:
        return self.get(step) if step < len(self) else None

    def ends_epoch(self, n_steps: int) -> bool:
        return self.examples_after(n_steps) % len(self.sampler.examples) == 0
