"""Generates replies to held-out prompts, for metrics and for the examples in the report."""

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
from halotune.inference.local import LocalSampler, reply_id
from halotune.labelers.labeler import Labeler, Sample, ShouldStop
from halotune.runs.identity import digest
from halotune.runtime.world import World
from halotune.settings import BackendSettings, ReplyEvaluationSettings
from halotune.storage.journal import Journal
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.loading import load_backend
from halotune.trainers.objective import Metrics

SMALL_MODEL_PARAMETERS = {"cpu": 0.7e9, "cuda": 15e9}


@dataclass
class HeldOutReplies:
    """The methods that take a back end or a world are collectives: call them on every rank."""

    settings: ReplyEvaluationSettings
    backend_settings: BackendSettings  # For loading the opponent.
    required_metric: str | None  # The metric that early stopping or the plateau schedule follows.
    sampling_identity: dict[str, Any]
    sampler: LocalSampler
    opponent: LocalSampler | None
    labeler: Labeler | None
    text_metrics: TextMetrics | None
    opponents: list[Sample] = field(default_factory=list)  # The replies that the model's are compared with.

    def __post_init__(self) -> None:
        prompts = self.sampler.prompts
        if self.text_metrics and not any(prompt.references for prompt in prompts):
            raise UsageError("text_metrics=true needs reference replies, but no held-out prompt has a good one.")
        if self.settings.opponent == "data":
            if missing := [prompt for prompt in prompts if not prompt.references]:
                raise UsageError(f"opponent=data, but the prompt in {missing[0].place} has no good reply.")
            self.opponents = [Sample(prompt, prompt.references[0]) for prompt in prompts]

    @property
    def names(self) -> list[str]:
        names = ["reply_length"] if self.text_metrics or self.labeler else []
        names += self.text_metrics.names if self.text_metrics else []
        names += [*win_rate.NAMES, "opponent_length"] if self.labeler else []
        return [f"eval/{name}" for name in names]

    @cached_property
    def identity(self) -> dict[str, Any]:
        opponent = self.opponent.preprocessor.source.fingerprint() if self.opponent else self.settings.opponent
        return self.sampling_identity | {
            "text_metrics": self.text_metrics and self.text_metrics.names,
            "the labeler": self.labeler and digest(self.labeler.identity()),
            "the opponent": opponent,
        }

    def is_worth_generating(self, backend: Backend) -> bool:
        """Unless the user asked for replies, they are generated only if that takes seconds."""
        is_small = backend.policy.scorer.base.num_parameters() <= SMALL_MODEL_PARAMETERS[backend.world.device.type]
        return bool(self.names) or self.settings.report_replies != "auto" or (is_small and backend.n_shards == 1)

    def sample_opponent(self, world: World, folder: Path, should_stop: ShouldStop) -> None:
        if self.opponent:
            backend = load_backend(self.opponent.preprocessor.source, self.backend_settings, world)
            self.opponents = _generate(self.opponent, backend, folder / "opponent.jsonl", should_stop)

    def generate(self, backend: Backend, path: Path, should_stop: ShouldStop = lambda: False) -> list[Sample]:
        """If only the report needs the replies, rank 0 generates them alone, and a failure returns none."""
        if self.names or backend.n_shards > 1:
            return _generate(self.sampler, backend, path, should_stop)
        if not backend.world.is_rank_zero:
            return []
        alone = copy(backend)
        alone.world = backend.world.alone()
        try:
            return _generate(self.sampler, alone, path, lambda: False)
        except Exception as error:  # Some models can be trained but cannot generate.
            log(f"The report will show no replies, because generating them failed: {first_line(error)}")
            return []

    def gather_metrics(
        self, ours: list[Sample], world: World, folder: Path, stop: ShouldStop = lambda: False
    ) -> Metrics:
        return world.gather(self.metrics(ours, folder, stop) if world.is_rank_zero else {})[0] if self.names else {}

    def metrics(self, ours: list[Sample], folder: Path, should_stop: ShouldStop = lambda: False) -> Metrics:
        metrics = {"reply_length": fmean(len(sample.text) for sample in ours)}
        if self.text_metrics:
            compared = [sample for sample in ours if sample.prompt.references]
            metrics |= self.text_metrics.of([one.text for one in compared], [one.prompt.references for one in compared])
        if self.labeler:
            journal = Journal(folder / "verdicts.jsonl")
            outcomes = self.labeler.compare(list(zip(ours, self.opponents, strict=True)), journal, should_stop)
            if all(outcome is None for outcome in outcomes):
                raise TrainingError(f"No verdict could be parsed. {journal.path} has the labeler's output.")
            metrics |= win_rate.win_rate(outcomes)
            metrics["opponent_length"] = fmean(len(sample.text) for sample in self.opponents)
        return {f"eval/{name}": value for name, value in metrics.items()}


def _generate(sampler: LocalSampler, backend: Backend, path: Path, should_stop: ShouldStop) -> list[Sample]:
    journal, prompts = sampler.generate(backend, path, should_stop), sampler.prompts
    ids = (reply_id((index, 0)) for index in range(len(prompts)))
    entries = backend.world.gather(list(journal.entries(ids)) if journal else [])[0]
    return [Sample(prompt, one["completion"], one["cut_off"]) for prompt, one in zip(prompts, entries, strict=True)]


def side_by_side(columns: dict[str, list[Sample]], count: int) -> dict[str, Any]:
    """The report's table of replies to the first `count` prompts. Empty columns are left out."""
    columns = {title: samples[:count] for title, samples in columns.items() if samples}
    rows = [
        {"prompt": row[0].prompt.example.prompt, "replies": [{"text": one.text, "cut_off": one.cut_off} for one in row]}
        for row in zip(*columns.values(), strict=True)
    ]
    return {"titles": list(columns), "rows": rows}
