"""The base class of labelers. Verdicts are cached in a journal by content hash, so that none is computed twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import xxhash

from halotune.core.console import Progress
from halotune.dataloaders.prompts import Prompt
from halotune.runtime.signals import Stopped
from halotune.storage.journal import Entry, Journal

ShouldStop = Callable[[], bool]
Verdicts = Iterator[Entry]  # Each has an `id`, and a `score` that is None if the verdict could not be parsed.


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: Prompt
    text: str
    cut_off: bool = False
    score: float | None = None  # From the dataset, if it has scores.

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.prompt.key} {self.text}".encode())


Pair = tuple[Sample, Sample]


class Labeler:
    default_threshold: float | None = None  # The score that separates good from bad, if there is a natural one.

    def identity(self) -> Any:
        """Everything that affects the verdicts. It is hashed into the run's identity."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises for a wrong setting that would otherwise be found only after some training."""

    def verdicts(self, samples: Mapping[str, Sample], should_stop: ShouldStop) -> Verdicts:
        raise NotImplementedError

    def scores(self, samples: Sequence[Sample], journal: Journal, should_stop: ShouldStop) -> list[float | None]:
        return cached_scores([(sample.key, sample) for sample in samples], self.verdicts, journal, should_stop)

    def compare(self, pairs: Sequence[Pair], journal: Journal, should_stop: ShouldStop) -> list[float | None]:
        """For each pair: 1 if the first reply is better, 0 if the second is, and 0.5 for a tie."""
        scores = self.scores([sample for pair in pairs for sample in pair], journal, should_stop)
        return [None if a is None or b is None else (a > b) + (a == b) / 2 for a, b in batched(scores, 2)]


def cached_scores[T](
    items: Sequence[tuple[str, T]],
    compute: Callable[[Mapping[str, T], ShouldStop], Verdicts],
    journal: Journal,
    should_stop: ShouldStop,
) -> list[float | None]:
    distinct = dict(items)
    if missing := {key: item for key, item in distinct.items() if key not in journal}:
        with Progress("Labelling", len(distinct), "verdicts", len(distinct) - len(missing)) as progress:
            journal.add(progress.over(compute(missing, should_stop)))
    if any(key not in journal for key in missing):
        raise Stopped(f"Stopped. The verdicts so far are in {journal.path}, and the same command resumes.")
    return [entry["score"] for entry in journal.entries(key for key, _ in items)]
