"""What every labeler does. Verdicts go into a journal under their content's key, so that none is paid for twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from halotune.core.console import Progress
from halotune.dataloaders.prompts import Prompt
from halotune.runtime.signals import Stopped
from halotune.storage.journal import Entry, Journal

ShouldStop = Callable[[], bool]
Verdicts = Iterator[Entry]
"""Each has an `id` and a `score`, which is None if it could not be read."""


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: Prompt
    text: str
    cut_off: bool = False
    score: float | None = None
    """As the data has it."""

    @property
    def key(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{self.prompt.key} {self.text}".encode())


class Labeler:
    natural_threshold: float | None = None
    """Where its scores pass from bad to good, if they have such a point."""

    def identity(self) -> Any:
        """Whatever decides its verdicts."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises now for a mistake that would otherwise show only after some training."""

    def verdicts(self, samples: Mapping[str, Sample], should_stop: ShouldStop) -> Verdicts:
        raise NotImplementedError

    def scores(self, samples: Sequence[Sample], journal: Journal, should_stop: ShouldStop) -> list[float | None]:
        return through_journal([(sample.key, sample) for sample in samples], self.verdicts, journal, should_stop)

    def outcomes(
        self, contests: Sequence[tuple[Sample, Sample]], journal: Journal, should_stop: ShouldStop
    ) -> list[float | None]:
        """1 where the first reply is better, 0 where the second is, and a half for a tie."""
        scores = self.scores([sample for contest in contests for sample in contest], journal, should_stop)
        return [
            None if first is None or second is None else (first > second) + (first == second) / 2
            for first, second in zip(scores[0::2], scores[1::2], strict=True)
        ]


def through_journal[T](
    items: Sequence[tuple[str, T]],
    decide: Callable[[Mapping[str, T], ShouldStop], Verdicts],
    journal: Journal,
    should_stop: ShouldStop,
) -> list[float | None]:
    distinct = dict(items)
    if missing := {key: item for key, item in distinct.items() if key not in journal}:
        with Progress("Labelling", len(distinct), "verdicts", len(distinct) - len(missing)) as progress:
            journal.add(progress.over(decide(missing, should_stop)))
    if any(key not in journal for key in missing):
        raise Stopped(f"Stopped. The verdicts so far are in {journal.path}, and the same command resumes.")
    return [entry["score"] for entry in journal.entries(key for key, _ in items)]
