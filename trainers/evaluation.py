"""Held-out figures, and what they decide: the plateau schedule, the best model and early stopping."""

import math

import numpy as np
import torch

from halotune.core.console import Progress
from halotune.core.errors import TrainingError, UsageError
from halotune.dataloaders.batching.sampler import Step
from halotune.dataloaders.store.corpus import Corpus
from halotune.runs.settings import Settings
from halotune.trainers.engine.engine import Engine, Rows
from halotune.trainers.objective import Metrics, Objective, kl_estimate
from halotune.trainers.reference import Values
from halotune.trainers.state import State

_LOWER_IS_BETTER = ("loss", "perplexity", "kl", "kl_raw", "rejected")
HEADLINE = [
    f"eval/{name}" for name in ("loss", "accuracy", "rewards/margin", "perplexity", "win_rate", "bleu", "rougeL")
]


class MissingFigure(TrainingError):
    """The figure that steers the training could not be taken. Going on without it would change the result."""


class Evaluation:
    def __init__(self, settings: Settings, corpus: Corpus, step: Step) -> None:
        self.settings, self.corpus, self.step = settings, corpus, step
        matched = Rows.matched(corpus, step)
        self.n_matched = matched.n_scored
        self.work = matched + Rows.mismatched(corpus, step)

    def score(self, engine: Engine) -> torch.Tensor:
        with Progress("Evaluating", len(self.work.rows), "rows") as progress:
            return engine.score(self.work, lambda count: progress.advance(min(count, progress.total - progress.done)))  # type: ignore[operator]

    def figures(self, outputs: torch.Tensor, reference: Values | None) -> Metrics:
        reference = np.zeros(len(outputs), np.float32) if reference is None else reference
        n = self.n_matched
        kl_raw = kl_estimate(self.settings, outputs[n:], reference[n:], len(self.step.partners))
        objective = Objective.of(self.settings, self.corpus.rows, self.step.rows, reference[:n], kl_raw)
        return {f"eval/{name}": value for name, value in objective.figures(outputs[:n]).items()}

    def check_has(self, metric: str, others: list[str]) -> None:
        """Needs no model: which figures exist depends on the loss and the data alone."""
        names = [*self.figures(torch.zeros(self.work.n_scored), None), *others]
        if metric not in names:
            raise UsageError(
                f"eval_metric={metric} is not a figure of this run. It has: {', '.join(names)}. text_metrics=true "
                "adds BLEU and the like, and a labeler the win rate."
            )


def follow(figures: Metrics, state: State, settings: Settings) -> bool:
    """Updates the state after an evaluation of trained weights. Returns whether they are the best so far."""
    figure = figures[settings.eval_metric]
    if math.isfinite(figure) and (
        state.best_figure is None or is_better(settings.eval_metric, figure, state.best_figure)
    ):
        state.best_step, state.best_figure, state.evaluations_since_best = state.step, figure, 0
        state.evaluations["best"] = figures
        return True
    state.evaluations_since_best += 1
    if settings.schedule == "plateau" and state.evaluations_since_best % settings.plateau_patience == 0:
        state.lr_factor *= settings.plateau_factor
    state.stopped_early = state.evaluations_since_best == settings.early_stopping_patience
    return False


def is_better(metric: str, figure: float, other: float) -> bool:
    return figure < other if metric.rpartition("/")[2] in _LOWER_IS_BETTER else figure > other
