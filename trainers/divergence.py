"""Tells a model that training has ruined from one that it has merely moved.

A preference loss may improve while the model falls apart, and may raise perplexity a lot in a good run. So the measure
is the good replies' loss per token, against where it started and against guessing among all tokens. A step's own rows
only raise suspicion, since they may be hard. The first step's rows, scored again, decide.
"""

import math
from enum import IntEnum

import torch
from torch import Tensor

from halotune.dataloaders.dataset import Dataset
from halotune.models.scorer import logps_of
from halotune.runs.settings import Settings
from halotune.trainers.backends.single import squared_norm
from halotune.trainers.engine.engine import Engine, Rows
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.objective import Metrics, Objective
from halotune.trainers.state import State


class Damage(IntEnum):
    NONE = 0
    SEVERE = 1
    """Perplexity is up tenfold, the loss per token is over half of guessing's, and no gain in the loss excuses it."""
    TOTAL = 2
    """The loss per token has tripled, and is no better than guessing."""


# How many steps in a row must show it. A run may recover from a spike.
PATIENCE = {Damage.SEVERE: 10, Damage.TOTAL: 2}
PATIENCE_AT_THE_END = 3
# Weights count as good while their loss per token is within this of the start's.
GOOD_WITHIN = 1.0
# The share by which the run's own loss must have fallen, and the factor by which weights may grow.
LEAST_GAIN, WEIGHT_GROWTH = 0.05, 5
# No gain in its own loss excuses going this share of the way from the starting loss per token to guessing's.
MOST_LOST = 0.75


class Divergence:
    """Every process must enter each method. A run whose figures raise no suspicion pays for no pass."""

    def __init__(
        self, settings: Settings, data: Dataset, engine: Engine, retry: OutOfMemoryRetry, state: State
    ) -> None:
        """The weights must be the starting ones, also when the run is resumed."""
        self.settings, self.data, self.engine, self.retry, self.state = settings, data, engine, retry, state
        self.is_reward = settings.loss.head == "reward"
        self.guessing = math.log(2 if self.is_reward else engine.backend.policy.scorer.config.vocab_size)
        self.first_size = self._size_of_weights()
        self.evidence = ""
        """What the latest look at the first step's rows found."""
        if state.step:
            self._begin(self._score_first_rows())

    def after_step(self, figures: Metrics, outputs: Tensor) -> bool:
        """Whether the run has diverged. A step's figures are those of the weights before its update."""
        state = self.state
        if state.step == 1:
            self._begin(outputs)
        measure = self._measure(figures, outputs)
        damage = self._damage(measure, figures["loss"])
        state.suspect_steps = state.suspect_steps + 1 if damage else 0
        if measure < self.start + GOOD_WITHIN:
            state.good_step = state.step - 1
        if not damage or state.suspect_steps < PATIENCE[damage]:
            return False
        if damage := self.look():
            return state.suspect_steps >= PATIENCE[damage]
        state.suspect_steps = 0
        return False

    def at_the_end(self) -> bool:
        """No step has shown what the last update did, which matters if it was the only one, or followed a bad one."""
        state = self.state
        has_grown = self._has_grown()
        if state.good_step >= max(1, state.step - 1) and not has_grown:
            return False
        damage = self.look()
        has_lasted = has_grown or state.suspect_steps >= min(PATIENCE_AT_THE_END, state.step - 1)
        return damage is Damage.TOTAL or (damage is Damage.SEVERE and (has_lasted or self._nearly_guesses(self.latest)))

    def look(self) -> Damage:
        """Scores the first step's rows with the weights as they are now."""
        outputs = self._score_first_rows()
        figures = self.objective.figures(outputs)
        self.latest = measure = self._measure(figures, outputs)
        what = "loss" if self.is_reward else "loss per token"
        self.evidence = (
            f"on the first step's rows, the {what} went from {self.first_measure:.3g} to {measure:.3g}, "
            f"where guessing gives {self.guessing:.3g}"
        )
        if has_grown := self._has_grown():
            self.evidence += (
                f", and the weights grew from a size of {self.first_size:.2g} to {self._size_of_weights():.2g}"
            )
        return self._damage(measure, figures["loss"], has_grown)

    def _begin(self, outputs: Tensor) -> None:
        rows, outputs = self.data.plan[0].rows, outputs.cpu()
        reference = logps_of(outputs).numpy()
        self.objective = Objective.of(self.settings, self.data.corpus.rows, rows, reference, torch.zeros(()))
        figures = self.objective.figures(outputs)
        self.first_loss, self.first_measure = figures["loss"], self._measure(figures, outputs)
        # Bad replies are meant to become unlikely, and a reward model may meet other tastes. Both get the most room.
        has_good_replies = "perplexity" in figures
        self.start = self.first_measure if has_good_replies else max(self.first_measure, self.guessing)

    def _measure(self, figures: Metrics, outputs: Tensor) -> float:
        if self.is_reward:
            return figures["loss"]
        perplexity = figures.get("perplexity")
        return math.log(perplexity) if perplexity else -logps_of(outputs).mean().item()

    def _damage(self, measure: float, loss: float, has_grown: bool = False) -> Damage:
        if not math.isfinite(self.start):  # Training cannot be the cause.
            return Damage.NONE
        if math.isnan(measure) or measure > max(3 * self.start, 0.99 * self.guessing):
            return Damage.TOTAL
        if has_grown and self.is_reward:  # It has no tokens to show what it has lost.
            return Damage.SEVERE
        has_gained = loss < self.first_loss - LEAST_GAIN * abs(self.first_loss)
        is_far_off = has_grown or (self._knew_something and measure > max(self.start + math.log(10), self.guessing / 2))
        return Damage.SEVERE if is_far_off and (not has_gained or self._nearly_guesses(measure)) else Damage.NONE

    @property
    def _knew_something(self) -> bool:
        """A random model has nothing to lose."""
        return self.start < 0.9 * self.guessing

    def _nearly_guesses(self, measure: float) -> bool:
        return self._knew_something and measure > self.start + MOST_LOST * (self.guessing - self.start)

    def _has_grown(self) -> bool:
        """Huge weights can give every token or reply the same score, which is no worse than a random model's."""
        return not self._size_of_weights() <= max(1, WEIGHT_GROWTH * self.first_size)

    def _size_of_weights(self) -> float:
        """Their root mean square."""
        backend = self.engine.backend
        shares = [backend.local(weight) for weight in backend.weights.values()]
        parts = backend.world.gather((squared_norm(shares, backend.world.device).item(), sum(map(torch.numel, shares))))
        return math.sqrt(sum(square for square, _ in parts) / sum(count for _, count in parts))

    def _score_first_rows(self) -> Tensor:
        work = Rows.matched(self.data.corpus, self.data.plan[0])
        return self.retry(lambda: self.engine.score(work)).cpu()
