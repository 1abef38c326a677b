"""The one training loop. It knows what a loss declares, never which loss it is."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from halotune.core.console import Progress, log
from halotune.core.errors import TrainingError
from halotune.dataloaders.dataset import Dataset
from halotune.runs.settings import Settings
from halotune.runtime.signals import Stopped
from halotune.trainers.checkpoints import Checkpoints
from halotune.trainers.divergence import Divergence
from halotune.trainers.engine.engine import Engine, MicroBatch, Rows
from halotune.trainers.engine.memory import OutOfMemoryRetry
from halotune.trainers.evaluation import HEADLINE, Evaluation, MissingFigure, follow
from halotune.trainers.guards import Guards
from halotune.trainers.metrics import MetricsLog
from halotune.trainers.objective import Metrics, Objective, kl_estimate
from halotune.trainers.reference import LaggedReference, ReferenceTable, digest_of
from halotune.trainers.schedule import Schedule
from halotune.trainers.state import State

SECONDS_BETWEEN_CHECKPOINTS = 30 * 60

# fp16's loss scale starts high, is halved on each overflow, and doubles after a long stretch without one.
FIRST_LOSS_SCALE, LEAST_LOSS_SCALE, STEPS_TO_DOUBLE = 2.0**14, 2.0**-6, 200


@dataclass
class Trainer:
    """Every process runs all of this, and sees the same figures."""

    settings: Settings
    """With `lr`, `eval_every` and the loss's own `auto` settings filled in."""
    data: Dataset
    engine: Engine
    retry: OutOfMemoryRetry
    reference: ReferenceTable | LaggedReference | None
    evaluation: Evaluation | None
    measure_replies: Callable[[int], Metrics]
    """Gives the figures of replies that are generated after this step, if any are asked for."""
    checkpoints: Checkpoints
    metrics_log: MetricsLog
    should_stop: Callable[[], bool]
    state: State
    divergence: Divergence
    last_checkpoint: float = field(default_factory=time.monotonic)
    upcoming: tuple[Rows, Rows] | None = None
    """The next step's matched and mismatched rows, packed while the device was busy with the last."""

    def train(self) -> None:
        plan, state = self.data.plan, self.state
        guards = Guards(self.engine.backend)
        self._forget_other_evaluations()
        if self.evaluation and state.is_evaluation_due:
            state.is_evaluation_due = False
            self._evaluate(self.evaluation)
            self.save()  # Or a later resume would take this evaluation twice.
        elif self.evaluation and not state.evaluations:
            self._evaluate(self.evaluation)
        with Progress("Training", len(plan), "steps", state.step) as progress:
            while state.step < len(plan) and not state.stopped_early:
                record = self._guarded_step(guards)
                progress.advance(note=f"loss {record['loss']:.4f}, {record['tokens_per_second']:,.0f} tokens/s")
                if state.stopped_early:
                    break
                if self.evaluation and (state.step == len(plan) or self._has_passed(self.settings.eval_every)):
                    self._evaluate(self.evaluation)
                self._save_if_due()
        if not self._has_good_best() and self.divergence.at_the_end():
            self._fail_for_divergence()

    def save(self) -> str:
        self.metrics_log.sync()
        is_kept = self.settings.keep_epochs and self._ends_epoch()
        path = self.checkpoints.save(self.engine.backend, self.state, is_kept)
        self.last_checkpoint = time.monotonic()
        return str(path)

    def _guarded_step(self, guards: Guards) -> Metrics:
        plan, state = self.data.plan, self.state
        share_of_peak = (
            Schedule(self.settings.schedule, len(plan), self.settings.warmup).share_of_peak(state.step)
            * state.lr_factor
        )
        lr = (self.settings.lr or 0.0) * share_of_peak
        started = time.perf_counter()
        work, mismatched = self.upcoming or self._works(state.step)
        objective, outputs, norm = self._step(work, mismatched, lr)
        figures = objective.figures(outputs)
        seconds = time.perf_counter() - started

        state.step += 1
        record = {
            "step": state.step,
            **figures,
            "grad_norm": norm,
            "lr": lr,
            "examples": plan.examples_after(state.step),
        }
        n_tokens = sum(len(sequence) for row in work.rows for sequence in row)
        record |= {"seconds": seconds, "tokens_per_second": n_tokens / seconds}
        if self.engine.backend.policy.scorer.dtype == torch.float16:
            record["loss_scale"] = state.loss_scale
        if not math.isfinite(norm):
            state.skipped_steps += 1
            record["skipped"] = True
            log(f"Step {state.step} was skipped: its loss or gradient is NaN or infinite.")
        self.metrics_log.write(record)
        has_diverged = self.divergence.after_step(figures, outputs)
        try:
            guards.after_step(state.step, norm, lr, share_of_peak, lambda: objective.is_saturated(outputs))
        except TrainingError as error:
            has_diverged = has_diverged or bool(self.divergence.look())
            if not has_diverged:
                self._fail(f"{error}\nThe weights after the last update are in {self.save()}.", state.step)
        if has_diverged:
            if not self._has_good_best():
                self._fail_for_divergence()
            log(f"Training diverged by step {state.step}, so it stops early. A lower lr may do better.")
            state.stopped_early = True
        return record

    def _has_good_best(self) -> bool:
        """Whether early stopping keeps weights from before any divergence."""
        return bool(self.settings.early_stopping_patience) and 0 < (self.state.best_step or 0) <= self.state.good_step

    def _fail_for_divergence(self) -> NoReturn:
        checkpoint = self.checkpoints.newest(up_to=self.state.good_step)
        self._fail(
            f"Training diverged by step {self.state.step}: {self.divergence.evidence}. "
            f"Lower lr (now {self.settings.lr:g})."
            + (f"\nThe last checkpoint from before that is {checkpoint}." if checkpoint else ""),
            self.state.good_step,
        )

    def _fail(self, message: str, good_step: int) -> NoReturn:
        self.checkpoints.record_failure(message, good_step)
        raise TrainingError(message) from None

    def _works(self, index: int) -> tuple[Rows, Rows]:
        corpus, step = self.data.corpus, self.data.plan[index]
        return Rows.matched(corpus, step), Rows([]) if self._is_own_reference(index) else Rows.mismatched(corpus, step)

    def _is_own_reference(self, index: int) -> bool:
        """Before its first update, the policy is the reference."""
        return index == 0 and not self.settings.model.reference

    def _step(self, work: Rows, mismatched: Rows, lr: float) -> tuple[Objective, Tensor, float]:
        corpus, step = self.data.corpus, self.data.plan[self.state.step]
        reference = np.zeros(work.n_scored + mismatched.n_scored, np.float32)
        if self.reference:
            reference = self.reference.of_step(self.state.step, step.rows, mismatched.n_scored)
        # Every row's gradient depends on the whole step's KL estimate, so that comes first.
        outputs = self.retry(lambda: self.engine.score(mismatched))
        kl_raw = kl_estimate(self.settings, outputs, reference[work.n_scored :], len(step.partners))
        objective = Objective.of(self.settings, corpus.rows, step.rows, reference[: work.n_scored], kl_raw)
        objective = replace(objective, is_own_reference=self._is_own_reference(self.state.step))
        return self._update(work, objective, lr)

    def _update(self, work: Rows, objective: Objective, lr: float) -> tuple[Objective, Tensor, float]:
        state, backend = self.state, self.engine.backend
        is_fp16 = backend.policy.scorer.dtype == torch.float16
        scale = state.loss_scale if is_fp16 else 1.0

        def scaled_loss(outputs: Tensor, part: MicroBatch) -> Tensor:
            loss = objective.of_part(outputs, part)
            # Zero times a loss that is not finite is NaN, so the gradient's norm shows that too, on every process.
            return loss * (scale + 0 * (loss.detach() + outputs.detach().sum()))

        while True:
            outputs = self.retry(lambda: self.engine.train(work, scaled_loss))
            if state.step + 1 < len(self.data.plan):
                self.upcoming = self._works(state.step + 1)
                self.engine.prepare(*self.upcoming)
            # They have arrived once the update returns, which waits for the gradient's norm and not for the optimizer.
            outputs, kl_raw = (tensor.to("cpu", non_blocking=True) for tensor in (outputs, objective.kl_raw))
            norm = backend.update(lr, self.settings.model.max_grad_norm, scale)
            if math.isfinite(norm) or not is_fp16 or scale <= LEAST_LOSS_SCALE or not outputs.isfinite().all():
                break
            scale /= 2
        if is_fp16 and math.isfinite(norm):
            state.steps_at_this_scale = state.steps_at_this_scale + 1 if scale == state.loss_scale else 0
            state.loss_scale = scale
            if state.steps_at_this_scale == STEPS_TO_DOUBLE:
                state.loss_scale, state.steps_at_this_scale = min(2 * scale, 2.0**24), 0
        return replace(objective, kl_raw=kl_raw), outputs, norm

    def _forget_other_evaluations(self) -> None:
        """A resumed run may evaluate other rows than it did, or none. The earlier figures then do not compare."""
        state, tokens = self.state, digest_of(self.evaluation.work) if self.evaluation else ""
        if not tokens or state.evaluated_tokens not in (None, tokens):
            state.evaluations = {name: state.evaluations[name] for name in state.evaluations.keys() & {"best"}}
        state.evaluated_tokens = tokens

    def _evaluate(self, evaluation: Evaluation) -> None:
        state = self.state
        reference = self.reference.evaluation() if self.reference else None
        # The table holds no critic's values.
        if reference is not None and self._is_own_reference(state.step) and self.settings.loss.head != "values":
            outputs = torch.from_numpy(reference)
        else:
            outputs = self.retry(lambda: evaluation.score(self.engine))
        try:
            figures = evaluation.figures(outputs, reference) | self.measure_replies(state.step)
        except MissingFigure as error:
            state.is_evaluation_due = True
            raise TrainingError(f"{error}\nSaved {self.save()}. The same command resumes there.") from None
        self.metrics_log.write({"step": state.step, **figures})
        shown = (f"{name.removeprefix('eval/')} {figures[name]:.4f}" for name in HEADLINE if name in figures)
        log(f"Held out, step {state.step}: {', '.join(shown)}")
        state.evaluations["last" if state.step else "first"] = figures
        if state.step and self.settings.follows_evaluation:
            is_best = follow(figures, state, self.settings)
            if is_best and self.settings.early_stopping_patience:
                self.checkpoints.save_best(self.engine.backend, state.step)

    def _save_if_due(self) -> None:
        is_over = self.state.step == len(self.data.plan) or self.state.stopped_early
        if not is_over and self.should_stop():
            raise Stopped(f"Stopped after step {self.state.step}, and saved {self.save()}. The same command resumes.")
        if self.settings.save_every:
            is_due = self._has_passed(self.settings.save_every)
        else:
            is_due = self.engine.world.any(time.monotonic() - self.last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS)
        is_due |= self.settings.keep_epochs and self._ends_epoch()
        # Ruined weights must not push the good checkpoints out.
        if is_due and not (self.state.suspect_steps and self.divergence.look()):
            self.save()

    def _has_passed(self, interval: int | None) -> bool:
        """Whether the last step took the count of examples past a multiple of `interval`."""
        before, after = (self.data.plan.examples_after(self.state.step + offset) for offset in (-1, 0))
        return interval is not None and before // interval < after // interval

    def _ends_epoch(self) -> bool:
        return self.data.plan.examples_after(self.state.step) % len(self.data.plan.examples) == 0
