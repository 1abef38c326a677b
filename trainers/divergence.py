"""Detects a model that training has ruined, as opposed to one that has only changed a lot.

A preference loss can improve while the model collapses, and perplexity can rise a lot in a healthy run. So this tracks
the NLL per token of the desirable replies, against its initial value and against uniform guessing. A high NLL on the
current batch may only mean a hard batch, so it is confirmed by scoring the first batch again.
"""

import math
from enum import IntEnum

from torch import Tensor

from halotune.models.scorer import logps_of
from halotune.settings import HumanlineSettings
from halotune.trainers.backends.single import squared_norm
from halotune.trainers.batches import StepBatch
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.loss import Loss
from halotune.trainers.objective import Metrics, Objective
from halotune.trainers.state import State


class Damage(IntEnum):
    NONE = 0
    SEVERE = 1  # Perplexity is up tenfold, the NLL is over half that of guessing, and the loss has not improved.
    TOTAL = 2  # The NLL has tripled, and is no better than guessing.


# How many consecutive steps must show the damage, since a run can recover from a spike.
PATIENCE = {Damage.SEVERE: 10, Damage.TOTAL: 2}
PATIENCE_AT_THE_END = 3
GOOD_WITHIN = 1.0  # Weights count as good while their NLL is within this of the initial NLL.
MIN_GAIN = 0.05  # The fraction by which the loss must fall to count as improved.
MAX_WEIGHT_GROWTH = 5
MAX_LOST = 0.75  # Past this fraction of the way from the initial NLL to guessing, an improved loss is no excuse.


class Divergence:
    """Its methods are collectives: call them on every rank. It runs a forward pass only when a step looks bad."""

    def __init__(
        self, loss: Loss, humanline: HumanlineSettings, first_batch: StepBatch, retry: OutOfMemoryRetry, state: State
    ) -> None:
        """The model must still have its initial weights, even when the run is resumed."""
        self.loss, self.humanline, self.first_batch, self.retry, self.state = loss, humanline, first_batch, retry, state
        self.is_reward, self.backend = loss.head == "reward", retry.engine.backend
        self.guessing = math.log(2 if self.is_reward else self.backend.policy.scorer.config.vocab_size)
        self.first_rms = self._weight_rms()
        self.evidence = ""  # What the last `check` found, for the error message.
        if state.step:
            self._set_baseline(retry.score(first_batch.matched))

    def after_step(self, metrics: Metrics, outputs: Tensor) -> bool:
        """Whether the run has diverged. A step's metrics describe the weights before its update."""
        state = self.state
        if state.step == 1:
            self._set_baseline(outputs)
        nll = self._nll(metrics, outputs)
        damage = self._damage(nll, metrics["loss"])
        state.suspect_steps = state.suspect_steps + 1 if damage else 0
        if nll < self.start + GOOD_WITHIN:
            state.good_step = state.step - 1
        if not damage or state.suspect_steps < PATIENCE[damage]:
            return False
        if damage := self.check():
            return state.suspect_steps >= PATIENCE[damage]
        state.suspect_steps = 0
        return False

    def at_the_end(self) -> bool:
        """No step has measured the last update, which matters if it was the only one or followed a bad one."""
        state, has_grown = self.state, self._has_grown()
        if state.good_step >= max(1, state.step - 1) and not has_grown:
            return False
        damage = self.check()
        has_lasted = has_grown or state.suspect_steps >= min(PATIENCE_AT_THE_END, state.step - 1)
        return damage is Damage.TOTAL or (damage is Damage.SEVERE and (has_lasted or self._nearly_guesses(self.latest)))

    def check(self) -> Damage:
        """Scores the first batch with the current weights."""
        outputs = self.retry.score(self.first_batch.matched).cpu()
        metrics = self.objective.metrics(outputs)
        self.latest = nll = self._nll(metrics, outputs)
        self.evidence = (
            f"on the first batch, the {'loss' if self.is_reward else 'loss per token'} went from {self.first_nll:.3g} "
            f"to {nll:.3g}, where guessing gives {self.guessing:.3g}"
        )
        if has_grown := self._has_grown():
            self.evidence += f", and the weights grew from an RMS of {self.first_rms:.2g} to {self._weight_rms():.2g}"
        return self._damage(nll, metrics["loss"], has_grown)

    def _set_baseline(self, outputs: Tensor) -> None:
        self.objective = Objective(self.loss, self.humanline, self.first_batch, logps_of(outputs.cpu()).numpy())
        metrics = self.objective.metrics(outputs)
        self.first_loss, self.first_nll = metrics["loss"], self._nll(metrics, outputs)
        # Allow more where a rise is normal: on undesirable replies, and for a reward model on new preferences.
        self.start = self.first_nll if "perplexity" in metrics else max(self.first_nll, self.guessing)

    def _nll(self, metrics: Metrics, outputs: Tensor) -> float:
        if self.is_reward:
            return metrics["loss"]
        perplexity = metrics.get("perplexity")
        return math.log(perplexity) if perplexity else -logps_of(outputs).mean().item()

    def _damage(self, nll: float, loss: float, has_grown: bool = False) -> Damage:
        if not math.isfinite(self.start):  # Training cannot be the cause.
            return Damage.NONE
        if math.isnan(nll) or nll > max(3 * self.start, 0.99 * self.guessing):
            return Damage.TOTAL
        if has_grown and self.is_reward:  # It has no token probabilities to judge by.
            return Damage.SEVERE
        has_gained = loss < self.first_loss - MIN_GAIN * abs(self.first_loss)
        is_far_off = has_grown or (self._beat_guessing and nll > max(self.start + math.log(10), self.guessing / 2))
        return Damage.SEVERE if is_far_off and (not has_gained or self._nearly_guesses(nll)) else Damage.NONE

    @property
    def _beat_guessing(self) -> bool:
        """False for a randomly initialized model, which has nothing to lose."""
        return self.start < 0.9 * self.guessing

    def _nearly_guesses(self, nll: float) -> bool:
        return self._beat_guessing and nll > self.start + MAX_LOST * (self.guessing - self.start)

    def _has_grown(self) -> bool:
        """Huge weights can give every token or reply the same score, which is no worse than a random model's."""
        return not self._weight_rms() <= max(1, MAX_WEIGHT_GROWTH * self.first_rms)

    def _weight_rms(self) -> float:
        world, shards = self.backend.world, [self.backend.local(weight) for weight in self.backend.weights.values()]
        parts = world.gather((squared_norm(shards, world.device).item(), sum(shard.numel() for shard in shards)))
        return math.sqrt(sum(square for square, _ in parts) / sum(count for _, count in parts))
