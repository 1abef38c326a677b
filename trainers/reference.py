"""The reference, as a table of log-probabilities. The plan is known, so it is filled before the first update."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from halotune.core.atomic import atomic_path
from halotune.core.console import Progress, log
from halotune.dataloaders.dataset import Dataset
from halotune.dataloaders.tokens import Indices
from halotune.models.scorer import logps_of
from halotune.runtime.world import World
from halotune.storage.run_folder import RunFolder
from halotune.trainers.engine.engine import Engine, Rows, ranges
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.state import State

SECONDS_BETWEEN_SAVES = 30
TOKENS = "tokens.json"

Values = NDArray[np.float32]


class ReferenceTable:
    """Entry 0 is the evaluation and entry n is step n. Each holds its matched rows' tokens, then its mismatched ones'.

    Only the first epoch's entries hold matched rows; later epochs look theirs up there. `values.f32` has the entries
    end to end, and `ends.i64` says where each ends, and is written only once they are on disk.
    `tokens.json` has digests of the tokens that were scored, since a run's identity holds only their text.
    """

    def __init__(self, data: Dataset, folder: Path, world: World, n_steps: int, is_policy: bool) -> None:
        """`is_policy`: whether the reference is the starting policy, whose log-ratios at step 1 need no scoring."""
        self.data, self.world, self.n_steps, self.is_policy = data, world, n_steps, is_policy
        self.folder = RunFolder(folder)
        self.values_path, self.ends_path = folder / "values.f32", folder / "ends.i64"

    def fill(self, engine: Engine, retry: OutOfMemoryRetry, should_stop: Callable[[], bool]) -> bool:
        """Goes on from what is saved. Returns whether the table is whole."""
        if self.world.is_first:
            self._discard_if_of_other_tokens()
        ends = self.world.gather(self._saved_ends())[0]
        is_exact = engine.backend.policy.scorer.dtype == torch.float32
        path = self.values_path if self.world.is_first else Path(os.devnull)
        with (
            path.open("ab") as file,
            Progress("Scoring the reference", self.n_steps + 1, "steps", len(ends)) as progress,
        ):
            if self.world.is_first:
                file.truncate(4 * (ends[-1] if ends else 0))
            last_save, works = time.monotonic(), self._works(len(ends), is_exact)
            while len(ends) <= self.n_steps and not should_stop():
                values = torch.cat([logps_of(retry(partial(engine.score, work))) for work in works])
                works = self._works(len(ends) + 1, is_exact)
                engine.prepare(*works)
                file.write(values.cpu().numpy().tobytes())
                ends.append((ends[-1] if ends else 0) + len(values))
                if time.monotonic() - last_save > SECONDS_BETWEEN_SAVES:
                    self._save(file, ends)
                    last_save = time.monotonic()
                progress.advance()
            self._save(file, ends)
        self.world.wait()
        return len(ends) > self.n_steps

    def open(self) -> None:
        plan, n_scored = self.data.plan, self.data.corpus.rows["n_scored"]
        self.starts = np.array([0, *self._saved_ends()])
        self.values = np.memmap(self.values_path, np.float32, mode="r") if self.starts[-1] else np.zeros(0, np.float32)
        self.row_starts = np.zeros(len(n_scored), np.int64)
        for index in range(min(self.n_steps, plan.steps_per_epoch)):
            rows = plan.examples_of(index).ravel()
            self.row_starts[rows] = self.starts[index + 1] + np.cumsum(n_scored[rows]) - n_scored[rows]

    def evaluation(self) -> Values:
        return np.array(self.values[: self.starts[1]])

    def of_step(self, index: int, rows: Indices, n_mismatched: int) -> Values:
        """The matched rows' tokens, then the mismatched ones'."""
        n_scored = self.data.corpus.rows["n_scored"]
        if index == 0 and self.is_policy:
            return np.zeros(n_scored[rows].sum() + n_mismatched, np.float32)  # They are not read.
        matched = self.values[ranges(n_scored, rows, self.row_starts)]
        end = self.starts[index + 2]
        return np.concatenate([matched, self.values[end - n_mismatched : end]])

    def _works(self, entry: int, is_exact: bool) -> list[Rows]:
        corpus, plan = self.data.corpus, self.data.plan
        step = None if entry > self.n_steps else plan[entry - 1] if entry else self.data.evaluation
        is_known = entry == 1 and self.is_policy
        if step is None or (is_known and self.n_steps <= plan.steps_per_epoch):
            return [Rows([])]
        matched = Rows.matched(corpus, step) if entry <= plan.steps_per_epoch else Rows([])
        mismatched = Rows([]) if is_known else Rows.mismatched(corpus, step)
        # Scoring both at once computes each prompt once. Training scores them apart, and the same packing is kept
        # wherever its rounding would show: in 16 bits, and at step 1, where a reference may equal the policy.
        return [matched + mismatched] if entry == 0 or (is_exact and entry > 1) else [matched, mismatched]

    def _discard_if_of_other_tokens(self) -> None:
        corpus, plan = self.data.corpus, self.data.plan
        # The arrays that the rows are cut from, since building every row would take long.
        digest = xxhash.xxh3_64(seed=corpus.max_length)
        pieces = (corpus.rows[name] for name in ("prompt", "first_branch", "n_branches"))
        steps = (rows for step in map(plan.__getitem__, range(self.n_steps)) for rows in (step.rows, step.partners))
        for array in chain([corpus.tokens, corpus.piece_starts], pieces, steps):
            digest.update(np.ascontiguousarray(array).data)
        digests = {"steps": digest.hexdigest()}
        if self.data.evaluation:  # A resumed run that no longer evaluates can use the table all the same.
            digests["evaluation"] = digest_of(*self._works(0, is_exact=True))
        if not digests.items() <= self.folder.read(TOKENS).items():
            if self.ends_path.exists():
                log("The stored reference scores may be of other tokens, so they are scored again.")
                self.ends_path.unlink()
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.write(TOKENS, digests)

    def _saved_ends(self) -> list[int]:
        if not (self.ends_path.exists() and self.values_path.exists()):
            return []
        ends = np.fromfile(self.ends_path, np.int64)
        return ends[ends * 4 <= self.values_path.stat().st_size].tolist()

    def _save(self, file: BinaryIO, ends: list[int]) -> None:
        if self.world.is_first:
            file.flush()
            os.fsync(file.fileno())
            with atomic_path(self.ends_path) as draft:
                np.array(ends, np.int64).tofile(draft)


@dataclass(frozen=True)
class LaggedReference:
    """Humanline's: the policy as it was before its last update. It scores each step's rows one step early."""

    start: ReferenceTable
    engine: Engine
    retry: OutOfMemoryRetry
    state: State

    def evaluation(self) -> Values:
        return self.start.evaluation()

    def of_step(self, index: int, rows: Indices, n_mismatched: int) -> Values:
        state = self.state
        values = np.array(state.next_reference, np.float32) if index else self.start.of_step(0, rows, n_mismatched)
        works = self._works(index)
        is_stale = state.next_reference_tokens not in (None, digest_of(*works))
        if index and (is_stale or len(values) != sum(work.n_scored for work in works)):
            values = self._score(works)  # The earlier policy is gone, so for this step the present one stands in.
        if index + 1 < len(self.start.data.plan):
            works = self._works(index + 1)
            state.next_reference, state.next_reference_tokens = self._score(works).tolist(), digest_of(*works)
        return values

    def _works(self, index: int) -> list[Rows]:
        corpus, step = self.start.data.corpus, self.start.data.plan[index]
        return [Rows.matched(corpus, step), Rows.mismatched(corpus, step)]

    def _score(self, works: list[Rows]) -> Values:
        return logps_of(torch.cat([self.retry(partial(self.engine.score, work)) for work in works])).cpu().numpy()


def digest_of(*works: Rows) -> str:
    """Of their tokens, and of which are scored."""
    sequences = (sequence for work in works for row in work.rows for sequence in row)
    return xxhash.xxh3_64_hexdigest(b"|".join(sequence.tobytes() for sequence in sequences))
