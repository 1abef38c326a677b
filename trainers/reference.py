"""The reference model's log-probabilities. For a fixed dataset, all are computed before the first update."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
import torch
import xxhash

from halotune.core.atomic import atomic_path
from halotune.core.console import Progress, log
from halotune.dataloaders.dataset import Dataset
from halotune.models.scorer import logps_of
from halotune.runtime.world import World
from halotune.storage.run_folder import RunFolder
from halotune.trainers.batches import BatchSource, StepBatch
from halotune.trainers.engine.engine import Rows, ranges
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.objective import LogProbs
from halotune.trainers.state import State

SECONDS_BETWEEN_SAVES = 30
TOKENS = "tokens.json"


class Reference(Protocol):
    is_policy: bool  # Whether it equals the policy before the first update.

    def logprobs(self, batch: StepBatch) -> LogProbs | None:
        """[scored tokens] of the matched rows, then of the mismatched rows. None: the policy is its own reference."""

    def evaluation(self) -> LogProbs:
        """The same for the held-out batch."""


class ReferenceTable:
    """A `Reference` on disk. Entry 0 is the held-out batch, and entry n is the batch of step n, counting from 1.

    Only the first epoch's entries hold matched rows; later epochs look theirs up there. `values.f32` concatenates the
    entries, and `ends.i64` has their end offsets, written once the values are on disk. `tokens.json` has digests of the
    scored tokens, since a run's identity covers only their text.
    """

    def __init__(self, data: Dataset, folder: Path, world: World, n_steps: int, is_policy: bool) -> None:
        self.data, self.world, self.n_steps, self.is_policy = data, world, n_steps, is_policy
        self.folder = RunFolder(folder)
        self.values_path, self.ends_path = folder / "values.f32", folder / "ends.i64"

    def fill(self, retry: OutOfMemoryRetry, should_stop: Callable[[], bool]) -> bool:
        """Scores the entries that are not saved yet. Returns whether the table is complete."""
        if self.world.is_rank_zero:
            self._discard_if_stale()
        ends = self.world.gather(self._saved_ends())[0]
        is_fp32 = retry.engine.backend.policy.scorer.dtype == torch.float32
        path = self.values_path if self.world.is_rank_zero else Path(os.devnull)
        n_entries = self.n_steps + 1
        with path.open("ab") as file, Progress("Scoring the reference", n_entries, "steps", len(ends)) as progress:
            if self.world.is_rank_zero:
                file.truncate(4 * (ends[-1] if ends else 0))
            last_save, passes = time.monotonic(), self._passes(len(ends), is_fp32)
            while len(ends) < n_entries and not should_stop():
                values = torch.cat([logps_of(retry.score(rows)) for rows in passes])
                passes = self._passes(len(ends) + 1, is_fp32)
                retry.engine.prepare(*passes)
                file.write(values.cpu().numpy().tobytes())
                ends.append((ends[-1] if ends else 0) + len(values))
                if time.monotonic() - last_save > SECONDS_BETWEEN_SAVES:
                    self._save(file, ends)
                    last_save = time.monotonic()
                progress.advance()
            self._save(file, ends)
        self.world.wait()
        return len(ends) >= n_entries

    def open(self) -> None:
        sampler, n_scored = self.data.sampler, self.data.corpus.rows["n_scored"]
        self.starts = np.array([0, *self._saved_ends()])
        self.values = np.memmap(self.values_path, np.float32, mode="r") if self.starts[-1] else np.zeros(0, np.float32)
        self.row_starts = np.zeros(len(n_scored), np.int64)
        for index in range(min(self.n_steps, sampler.steps_per_epoch)):
            rows = sampler.examples_of(index).ravel()
            self.row_starts[rows] = self.starts[index + 1] + np.cumsum(n_scored[rows]) - n_scored[rows]

    def evaluation(self) -> LogProbs:
        return np.array(self.values[: self.starts[1]])

    def logprobs(self, batch: StepBatch) -> LogProbs | None:
        if batch.step == 0 and self.is_policy:
            return None
        rows, end = self.data.sampler.examples_of(batch.step).ravel(), self.starts[batch.step + 2]
        matched = self.values[ranges(self.data.corpus.rows["n_scored"], rows, self.row_starts)]
        return np.concatenate([matched, self.values[end - batch.mismatched.n_scored : end]])

    def _passes(self, entry: int, is_fp32: bool) -> list[Rows]:
        corpus, sampler = self.data.corpus, self.data.sampler
        step = None if entry > self.n_steps else sampler[entry - 1] if entry else self.data.evaluation
        is_known = entry == 1 and self.is_policy
        if step is None or (is_known and self.n_steps <= sampler.steps_per_epoch):
            return [Rows([])]
        matched = Rows.matched(corpus, step) if entry <= sampler.steps_per_epoch else Rows([])
        mismatched = Rows([]) if is_known else Rows.mismatched(corpus, step)
        # One pass for both computes each prompt once. But training uses two, so keep its packing wherever a rounding
        # difference would show: in 16 bits, and at step 1, where the reference may equal the policy.
        return [matched + mismatched] if entry == 0 or (is_fp32 and entry > 1) else [matched, mismatched]

    def _discard_if_stale(self) -> None:
        corpus, sampler = self.data.corpus, self.data.sampler
        # Hash the arrays that the rows are built from, since building every row would be slow.
        digest = xxhash.xxh3_64(seed=corpus.max_length)
        pieces = (corpus.rows[name] for name in ("prompt", "first_branch", "n_branches"))
        steps = (rows for step in map(sampler.__getitem__, range(self.n_steps)) for rows in (step.rows, step.kl_rows))
        for array in chain([corpus.tokens, corpus.piece_starts], pieces, steps):
            digest.update(np.ascontiguousarray(array).data)
        digests = {"steps": digest.hexdigest()}
        if self.data.evaluation:  # A resumed run that no longer evaluates can still use the table.
            digests["evaluation"] = digest_of(*self._passes(0, is_fp32=True))
        if not digests.items() <= self.folder.read(TOKENS).items():
            if self.ends_path.exists():
                log("The stored reference scores may belong to different tokens, so they are scored again.")
                self.ends_path.unlink()
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.write(TOKENS, digests)

    def _saved_ends(self) -> list[int]:
        if not (self.ends_path.exists() and self.values_path.exists()):
            return []
        ends = np.fromfile(self.ends_path, np.int64)
        return ends[ends * 4 <= self.values_path.stat().st_size].tolist()

    def _save(self, file: BinaryIO, ends: list[int]) -> None:
        if self.world.is_rank_zero:
            file.flush()
            os.fsync(file.fileno())
            with atomic_path(self.ends_path) as temporary:
                np.array(ends, np.int64).tofile(temporary)


@dataclass
class LaggedReference:
    """Humanline's `Reference`: the policy before its last update. So it scores each batch one step early."""

    initial: Reference
    batches: BatchSource
    retry: OutOfMemoryRetry
    state: State
    is_policy = True

    def evaluation(self) -> LogProbs:
        return self.initial.evaluation()

    def logprobs(self, batch: StepBatch) -> LogProbs | None:
        state, both = self.state, batch.matched + batch.mismatched
        values = np.array(state.next_reference, np.float32)
        if batch.step and (state.next_reference_tokens not in (None, digest_of(both)) or len(values) != both.n_scored):
            values = self._score(batch)  # The earlier policy never scored these tokens, so use the current one.
        if upcoming := self.batches.peek(batch.step + 1):
            state.next_reference = self._score(upcoming).tolist()
            state.next_reference_tokens = digest_of(upcoming.matched, upcoming.mismatched)
        return values if batch.step else None

    def _score(self, batch: StepBatch) -> LogProbs:
        return logps_of(torch.cat([self.retry.score(batch.matched), self.retry.score(batch.mismatched)])).cpu().numpy()


def digest_of(*groups: Rows) -> str:
    """Covers the tokens, and which of them are scored."""
    sequences = (sequence for group in groups for row in group.rows for sequence in row)
    return xxhash.xxh3_64_hexdigest(b"|".join(sequence.tobytes() for sequence in sequences))
