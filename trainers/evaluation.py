"""Held-out metrics, and what depends on them: the plateau schedule, the best model and early stopping."""

import math

import torch

from halotune.core.console import Progress
from halotune.core.errors import TrainingError, UsageError
from halotune.settings import EvaluationSettings, HumanlineSettings
from halotune.trainers.batches import StepBatch
from halotune.trainers.engine.engine import Engine
from halotune.trainers.loss import Loss
from halotune.trainers.objective import LogProbs, Metrics, Objective
from halotune.trainers.state import State

_LOWER_IS_BETTER = ("loss", "perplexity", "kl", "kl_raw", "rejected")
HEADLINE = [f"eval/{x}" for x in ("loss", "accuracy", "rewards/margin", "perplexity", "win_rate", "bleu", "rougeL")]


class MissingMetric(TrainingError):
    """The metric that steers training could not be computed. Continuing without it would change the result."""


class Evaluation:
    def __init__(self, loss: Loss, humanline: HumanlineSettings, batch: StepBatch) -> None:
        self.loss, self.humanline, self.batch = loss, humanline, batch
        self.rows = batch.matched + batch.mismatched

    def score(self, engine: Engine) -> torch.Tensor:
        with Progress("Evaluating", n_rows := len(self.rows.rows), "rows") as progress:
            return engine.score(self.rows, lambda count: progress.advance(min(count, n_rows - progress.done)))

    def metrics(self, outputs: torch.Tensor, reference: LogProbs | None) -> Metrics:
        n_matched = self.batch.matched.n_scored
        objective = Objective(self.loss, self.humanline, self.batch, reference).with_kl(outputs[n_matched:])
        return {f"eval/{name}": value for name, value in objective.metrics(outputs[:n_matched]).items()}

    def check_has(self, metric: str, others: list[str]) -> None:
        """Needs no model, since only the loss and the data determine which metrics exist."""
        names = [*self.metrics(torch.zeros(self.rows.n_scored), None), *others]
        if metric not in names:
            raise UsageError(
                f"eval_metric={metric} is not a metric of this run. It has: {', '.join(names)}. text_metrics=true "
                "adds BLEU and similar metrics, and a labeler adds the win rate."
            )


def track_best(metrics: Metrics, state: State, settings: EvaluationSettings) -> bool:
    """Updates the state after an evaluation of trained weights. Returns whether they are the best so far."""
    value, best = metrics[settings.eval_metric], state.best_figure
    if math.isfinite(value) and (best is None or is_better(settings.eval_metric, value, best)):
        state.best_step, state.best_figure, state.evaluations_since_best = state.step, value, 0
        state.evaluations["best"] = metrics
        return True
    state.evaluations_since_best += 1
    if settings.schedule == "plateau" and state.evaluations_since_best % settings.plateau_patience == 0:
        state.lr_factor *= settings.plateau_factor
    state.stopped_early = state.evaluations_since_best == settings.early_stopping_patience
    return False


def is_better(metric: str, value: float, other: float) -> bool:
    return value < other if metric.rpartition("/")[2] in _LOWER_IS_BETTER else value > other
