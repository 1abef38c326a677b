"""The training loop, shared by all losses and all sources of batches."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch
from torch import Tensor

from halotune.core.console import Progress, log
from halotune.core.errors import TrainingError
from halotune.runtime.signals import Stopped
from halotune.settings import HumanlineSettings, LoopSettings
from halotune.trainers.batches import BatchSource, StepBatch
from halotune.trainers.checkpoints import Checkpoints
from halotune.trainers.divergence import Divergence
from halotune.trainers.engine.engine import MicroBatch, Rows
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.evaluation import HEADLINE, Evaluation, MissingMetric, track_best
from halotune.trainers.guards import Guards
from halotune.trainers.loss import Loss
from halotune.trainers.metrics import MetricsLog
from halotune.trainers.objective import Metrics, Objective
from halotune.trainers.reference import Reference, digest_of
from halotune.trainers.schedule import Schedule
from halotune.trainers.state import State

SECONDS_BETWEEN_CHECKPOINTS = 30 * 60

# fp16's loss scale starts high, is halved on each overflow, and doubles after a long stretch without one.
FIRST_LOSS_SCALE, MIN_LOSS_SCALE, STEPS_TO_DOUBLE = 2.0**14, 2.0**-6, 200


@dataclass
class Trainer:
    """Every rank runs all of this, and sees the same metrics."""

    settings: LoopSettings  # With `lr` and `eval_every` resolved.
    loss: Loss
    humanline: HumanlineSettings
    max_grad_norm: float | None
    batches: BatchSource
    reference: Reference | None
    retry: OutOfMemoryRetry
    evaluation: Evaluation | None
    measure_replies: Callable[[int], Metrics]  # The metrics of replies generated after a step, if any are requested.
    divergence: Divergence
    checkpoints: Checkpoints
    metrics_log: MetricsLog
    should_stop: Callable[[], bool]
    state: State
    last_checkpoint: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.engine, self.backend = self.retry.engine, self.retry.engine.backend

    def train(self) -> None:
        n_steps, state, guards = len(self.batches), self.state, Guards(self.backend)
        self._forget_other_evaluations()
        if self.evaluation and state.is_evaluation_due:
            state.is_evaluation_due = False
            self._evaluate(self.evaluation)
            self.save()  # Otherwise a later resume would repeat this evaluation.
        elif self.evaluation and not state.evaluations:
            self._evaluate(self.evaluation)
        with Progress("Training", n_steps, "steps", state.step) as progress:
            while state.step < n_steps and not state.stopped_early:
                record = self._guarded_step(guards)
                progress.advance(note=f"loss {record['loss']:.4f}, {record['tokens_per_second']:,.0f} tokens/s")
                if state.stopped_early:
                    break
                if self.evaluation and (state.step == n_steps or self._has_passed(self.settings.eval_every)):
                    self._evaluate(self.evaluation)
                self._save_if_due()
        if not self._has_good_best() and self.divergence.at_the_end():
            self._fail_for_divergence()

    def save(self) -> str:
        self.metrics_log.sync()
        is_kept = self.settings.keep_epochs and self.batches.ends_epoch(self.state.step)
        path = self.checkpoints.save(self.backend, self.state, is_kept)
        self.last_checkpoint = time.monotonic()
        return str(path)

    def _guarded_step(self, guards: Guards) -> Metrics:
        state, schedule = self.state, Schedule(self.settings.schedule, len(self.batches), self.settings.warmup)
        lr_fraction = schedule.lr_fraction(state.step) * state.lr_factor
        lr = (self.settings.lr or 0.0) * lr_fraction
        started = time.perf_counter()
        batch = self.batches.get(state.step)
        objective, outputs, norm = self._step(batch, lr)
        metrics = objective.metrics(outputs)
        seconds = time.perf_counter() - started

        state.step += 1
        n_examples = self.batches.examples_after(state.step)
        n_tokens = sum(len(sequence) for row in batch.matched.rows for sequence in row)
        record = {"step": state.step, **metrics, "grad_norm": norm, "lr": lr, "examples": n_examples}
        record |= {"seconds": seconds, "tokens_per_second": n_tokens / seconds}
        if self.backend.policy.scorer.dtype == torch.float16:
            record["loss_scale"] = state.loss_scale
        if not math.isfinite(norm):
            state.skipped_steps += 1
            record["skipped"] = True
            log(f"Step {state.step} was skipped: its loss or gradient is NaN or infinite.")
        self.metrics_log.write(record)
        has_diverged = self.divergence.after_step(metrics, outputs)
        try:
            guards.after_step(state.step, norm, lr, lr_fraction, lambda: objective.is_saturated(outputs))
        except TrainingError as error:
            has_diverged = has_diverged or bool(self.divergence.check())
            if not has_diverged:
                self._fail(f"{error}\nThe weights after the last update are in {self.save()}.", state.step)
        if has_diverged:
            if not self._has_good_best():
                self._fail_for_divergence()
            log(f"Training diverged by step {state.step}, so it stops early. Try a lower lr.")
            state.stopped_early = True
        return record

    def _has_good_best(self) -> bool:
        """Whether early stopping keeps weights from before any divergence."""
        return bool(self.settings.early_stopping_patience) and 0 < (self.state.best_step or 0) <= self.state.good_step

    def _fail_for_divergence(self) -> NoReturn:
        message = f"Training diverged by step {self.state.step}: {self.divergence.evidence}. "
        message += f"Lower lr (now {self.settings.lr:g})."
        if checkpoint := self.checkpoints.newest(up_to=self.state.good_step):
            message += f"\nThe last checkpoint from before that is {checkpoint}."
        self._fail(message, self.state.good_step)

    def _fail(self, message: str, good_step: int) -> NoReturn:
        self.checkpoints.record_failure(message, good_step)
        raise TrainingError(message) from None

    def _step(self, batch: StepBatch, lr: float) -> tuple[Objective, Tensor, float]:
        """Updates the weights. Returns the objective, the model's outputs on the CPU, and the gradient norm."""
        state, backend = self.state, self.backend
        reference = self.reference.logprobs(batch) if self.reference else None
        # Every row's gradient depends on the whole batch's KL estimate, so that comes first. With no reference it is 0.
        mismatched_outputs = self.retry.score(Rows([]) if reference is None else batch.mismatched)
        objective = Objective(self.loss, self.humanline, batch, reference).with_kl(mismatched_outputs)
        is_fp16 = backend.policy.scorer.dtype == torch.float16
        scale = state.loss_scale if is_fp16 else 1.0

        def scaled_loss(outputs: Tensor, part: MicroBatch) -> Tensor:
            loss = objective.microbatch_loss(outputs, part)
            # 0 * inf is NaN, so a non-finite loss or output reaches every rank through the gradient norm.
            return loss * (scale + 0 * (loss.detach() + outputs.detach().sum()))

        while True:
            outputs = self.retry(lambda: self.engine.train(batch.matched, scaled_loss))
            if upcoming := self.batches.peek(state.step + 1):
                self.engine.prepare(upcoming.matched, upcoming.mismatched)
            # These copies finish before `update` returns: it waits for the gradient norm, though not for the optimizer.
            outputs, kl_raw = (tensor.to("cpu", non_blocking=True) for tensor in (outputs, objective.kl_raw))
            norm = backend.update(lr, self.max_grad_norm, scale)
            if math.isfinite(norm) or not is_fp16 or scale <= MIN_LOSS_SCALE or not outputs.isfinite().all():
                break
            scale /= 2
        if is_fp16 and math.isfinite(norm):
            state.steps_at_this_scale = state.steps_at_this_scale + 1 if scale == state.loss_scale else 0
            state.loss_scale = scale
            if state.steps_at_this_scale == STEPS_TO_DOUBLE:
                state.loss_scale, state.steps_at_this_scale = min(2 * scale, 2.0**24), 0
        return replace(objective, kl_raw=kl_raw), outputs, norm

    def _forget_other_evaluations(self) -> None:
        """A resumed run may evaluate different rows, or none. The earlier metrics are then not comparable."""
        state, tokens = self.state, digest_of(self.evaluation.rows) if self.evaluation else ""
        if not tokens or state.evaluated_tokens not in (None, tokens):
            state.evaluations = {name: state.evaluations[name] for name in state.evaluations.keys() & {"best"}}
        state.evaluated_tokens = tokens

    def _evaluate(self, evaluation: Evaluation) -> None:
        state = self.state
        reference = self.reference.evaluation() if self.reference else None
        is_scored = state.step == 0 and self.reference and self.reference.is_policy
        if reference is not None and is_scored and self.loss.head != "values":  # A reference has no critic values.
            outputs = torch.from_numpy(reference)
        else:
            outputs = self.retry(lambda: evaluation.score(self.engine))
        try:
            metrics = evaluation.metrics(outputs, reference) | self.measure_replies(state.step)
        except MissingMetric as error:
            state.is_evaluation_due = True
            raise TrainingError(f"{error}\nSaved {self.save()}. The same command resumes there.") from None
        self.metrics_log.write({"step": state.step, **metrics})
        shown = (f"{name.removeprefix('eval/')} {metrics[name]:.4f}" for name in HEADLINE if name in metrics)
        log(f"Held out, step {state.step}: {', '.join(shown)}")
        state.evaluations["last" if state.step else "first"] = metrics
        if state.step and self.settings.follows_evaluation:
            is_best = track_best(metrics, state, self.settings)
            if is_best and self.settings.early_stopping_patience:
                self.checkpoints.save_best(self.backend, state.step)

    def _save_if_due(self) -> None:
        is_over = self.state.step == len(self.batches) or self.state.stopped_early
        if not is_over and self.should_stop():
            raise Stopped(f"Stopped after step {self.state.step}, and saved {self.save()}. The same command resumes.")
        if self.settings.save_every:
            is_due = self._has_passed(self.settings.save_every)
        else:
            is_due = self.engine.world.any(time.monotonic() - self.last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS)
        is_due |= self.settings.keep_epochs and self.batches.ends_epoch(self.state.step)
        # Do not let checkpoints of diverged weights replace the good ones.
        if is_due and not (self.state.suspect_steps and self.divergence.check()):
            self.save()

    def _has_passed(self, interval: int | None) -> bool:
        """Whether the last step took the count of examples past a multiple of `interval`."""
        before, after = (self.batches.examples_after(self.state.step + offset) for offset in (-1, 0))
        return interval is not None and before // interval < after // interval
