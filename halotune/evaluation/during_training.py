"""Generates replies before training, at each evaluation that needs them, and after training."""

from collections.abc import Callable
from dataclasses import replace

from halotune.core.console import log
from halotune.core.errors import HalotuneError, first_line
from halotune.evaluation.held_out import HeldOutReplies, side_by_side
from halotune.evaluation.planning import n_shown
from halotune.inference.server import ServerUnavailable
from halotune.labelers.labeler import Sample
from halotune.runs.identity import digest
from halotune.storage.run_folder import REPLIES_SHOWN, RunFolder
from halotune.trainers.backends.single import Backend
from halotune.trainers.evaluation import MissingMetric
from halotune.trainers.objective import Metrics


class RunReplies:
    """The public methods are collectives: call them on every rank."""

    def __init__(self, replies: HeldOutReplies | None, backend: Backend, folder: RunFolder) -> None:
        self.replies = replies if replies and replies.is_worth_generating(backend) else None
        self.backend, self.run = backend, folder
        # These settings may change when a run is resumed, so each combination has its own folder.
        self.folder = folder.path / "replies" / digest(replies and replies.identity)[:8]
        self.before: list[Sample] = []

    def before_training(self, should_stop: Callable[[], bool]) -> None:
        if self.replies:
            if self.replies.labeler and self.backend.world.is_rank_zero:
                self.replies.labeler.check()
            self.replies.sample_opponent(self.backend.world, self.folder, should_stop)
            self.before = self._generate(self.replies, 0)
            self.replies.opponents = self.replies.opponents or self.before

    def measure(self, step: int) -> Metrics:
        """If the labeler fails, this evaluation has no win rate, and training continues unless it needs one."""
        if not (self.replies and self.replies.names):
            return {}
        ours, world, required = self._generate(self.replies, step), self.backend.world, self.replies.required_metric
        metrics, failure = world.gather(self._try_metrics(self.replies, ours, step) if world.is_rank_zero else None)[0]
        if failure and step and required in self.replies.names and required not in metrics:
            raise MissingMetric(f"Training depends on {required}, which is missing at step {step}: {failure}")
        if failure:
            log(f"There is no win rate at step {step}: {failure}\nThe run continues. mode=eval can compute it later.")
        return metrics

    def after_training(self, step: int) -> None:
        if self.replies and self.before:
            columns = {"Before": self.before, "After": self._generate(self.replies, step)}
            if self.backend.world.is_rank_zero:
                self.run.write(REPLIES_SHOWN, side_by_side(columns, n_shown(self.replies.settings)))

    def _try_metrics(self, replies: HeldOutReplies, ours: list[Sample], step: int) -> tuple[Metrics, str | None]:
        """Returns the metrics, and the error message if some are missing."""
        try:
            return replies.metrics(ours, self.folder), None
        except Exception as error:
            if not step and not isinstance(error, ServerUnavailable):  # A wrong setting, and no training is lost yet.
                raise
            failure = f"{type(error).__name__}: " * (not isinstance(error, HalotuneError)) + first_line(error)
        return replace(replies, labeler=None).metrics(ours, self.folder), failure

    def _generate(self, replies: HeldOutReplies, step: int) -> list[Sample]:
        return replies.generate(self.backend, self.folder / f"step-{step}.jsonl")
