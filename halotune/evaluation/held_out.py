"""Replies to held-out prompts: the figures that are taken from them, and the few that the report shows."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from halotune.core.console import log
from halotune.core.errors import TrainingError, UsageError, first_line
from halotune.evaluation import win_rate
from halotune.evaluation.text_metrics import TextMetrics
from halotune.inference.local import LocalSampler, id_of
from halotune.labelers.labeler import Labeler, Sample
from halotune.runs.identity import digest, sampling_identity
from halotune.runs.settings import Settings
from halotune.runtime.signals import Stopped
from halotune.runtime.world import World
from halotune.storage.journal import Journal
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.loading import load_for_generating
from halotune.trainers.objective import Metrics

CHEAP_PARAMETERS = {"cpu": 0.7e9, "cuda": 15e9}


@dataclass
class HeldOutReplies:
    """Every process must enter each method that takes a back end or a world."""

    settings: Settings
    sampler: LocalSampler
    labeler: Labeler | None
    text_metrics: TextMetrics | None
    rival: LocalSampler | None
    """For the model that `opponent` names."""
    opponents: list[Sample] = field(default_factory=list)
    """The replies that ours are compared with."""

    def __post_init__(self) -> None:
        prompts, settings = self.sampler.prompts, self.settings
        if self.text_metrics and not any(prompt.references for prompt in prompts):
            raise UsageError("text_metrics=true needs reference replies, but no held-out prompt has a good one.")
        if settings.opponent == "data":
            if lacking := [prompt for prompt in prompts if not prompt.references]:
                raise UsageError(f"opponent=data, but the prompt in {lacking[0].place} has no good reply.")
            self.opponents = [Sample(prompt, prompt.references[0]) for prompt in prompts]

    @property
    def names(self) -> list[str]:
        names = ["reply_length"] if self.text_metrics or self.labeler else []
        names += self.text_metrics.names if self.text_metrics else []
        names += [*win_rate.NAMES, "opponent_length"] if self.labeler else []
        return [f"eval/{name}" for name in names]

    @cached_property
    def identity(self) -> dict[str, Any]:
        settings = self.settings
        return sampling_identity(settings, self.sampler.prompts) | {
            "text_metrics": self.text_metrics and self.text_metrics.names,
            "the labeler": self.labeler and digest(self.labeler.identity()),
            "the opponent": self.rival.preprocessor.source.fingerprint() if self.rival else settings.opponent,
        }

    def is_worth_generating(self, backend: Backend) -> bool:
        """Replies that nobody asked for are generated only where that takes seconds."""
        is_small = backend.policy.scorer.base.num_parameters() <= CHEAP_PARAMETERS[backend.world.device.type]
        return bool(self.names) or self.settings.report_replies != "auto" or (is_small and backend.n_shards == 1)

    def sample_opponent(self, world: World, folder: Path, should_stop: Callable[[], bool]) -> None:
        if self.rival:
            backend = load_for_generating(self.rival.preprocessor.source, self.settings, world)
            self.opponents = _replies_of(self.rival, backend, folder / "opponent.jsonl", should_stop)

    def generate(self, backend: Backend, path: Path, should_stop: Callable[[], bool] = bool) -> list[Sample]:
        """Replies that only the report needs are the first process's alone, and there are none if generating fails."""
        if self.names or backend.n_shards > 1:
            return _replies_of(self.sampler, backend, path, should_stop)
        if not backend.world.is_first:
            return []
        alone = copy(backend)
        alone.world = backend.world.alone()
        try:
            return _replies_of(self.sampler, alone, path, bool)
        except Exception as error:  # A model may train well and yet not generate.
            log(f"The report will show no replies, because generating them failed: {first_line(error)}")
            return []

    def figures(
        self, ours: list[Sample], world: World, folder: Path, should_stop: Callable[[], bool] = bool
    ) -> Metrics:
        if not self.names:
            return {}
        figures = self._figures(ours, folder, should_stop) if world.is_first else {}
        return {f"eval/{name}": value for name, value in world.gather(figures)[0].items()}

    def _figures(self, ours: list[Sample], folder: Path, should_stop: Callable[[], bool]) -> Metrics:
        figures = {"reply_length": fmean(len(sample.text) for sample in ours)}
        if self.text_metrics:
            compared = [sample for sample in ours if sample.prompt.references]
            figures |= self.text_metrics.of([one.text for one in compared], [one.prompt.references for one in compared])
        if self.labeler:
            journal = Journal(folder / "verdicts.jsonl")
            outcomes = self.labeler.outcomes(list(zip(ours, self.opponents, strict=True)), journal, should_stop)
            if all(outcome is None for outcome in outcomes):
                raise TrainingError(f"Not one verdict could be read. {journal.path} has what the labeler said.")
            figures |= win_rate.win_rate(outcomes)
            figures["opponent_length"] = fmean(len(sample.text) for sample in self.opponents)
        return figures


def _replies_of(sampler: LocalSampler, backend: Backend, path: Path, should_stop: Callable[[], bool]) -> list[Sample]:
    """What `path` holds already is not generated again."""
    journal, prompts = sampler.fill(backend, path, should_stop), sampler.prompts
    ids = [id_of((number, 0)) for number in range(len(prompts))]
    found = backend.world.gather(list(journal.entries(id_ for id_ in ids if id_ in journal)) if journal else [])[0]
    if len(found) < len(prompts):
        raise Stopped(f"Stopped. The replies so far are in {path}, and the same command resumes.")
    return [Sample(prompt, one["completion"], one["cut_off"]) for prompt, one in zip(prompts, found, strict=True)]


def side_by_side(columns: dict[str, list[Sample]], count: int) -> dict[str, Any]:
    """For the report. A column that has no replies is left out."""
    columns = {title: samples for title, samples in columns.items() if samples}
    rows = list(zip(*columns.values(), strict=True))[:count]
    return {
        "titles": list(columns),
        "rows": [
            {
                "prompt": list(row[0].prompt.example.prompt),
                "replies": [{"text": sample.text, "cut_off": sample.cut_off} for sample in row],
            }
            for row in rows
        ],
    }
