"""A training run's replies: before it starts, at each evaluation that measures them, and when it ends."""

from collections.abc import Callable
from dataclasses import replace

from halotune.core.console import log
from halotune.core.errors import HalotuneError, first_line
from halotune.evaluation.held_out import HeldOutReplies, side_by_side
from halotune.evaluation.planning import n_shown
from halotune.inference.server import Unanswered
from halotune.labelers.labeler import Sample
from halotune.runs.identity import digest
from halotune.storage.run_folder import REPLIES_SHOWN, RunFolder
from halotune.trainers.backends.single import Backend
from halotune.trainers.evaluation import MissingFigure
from halotune.trainers.objective import Metrics


class RunReplies:
    """Every process must enter each method."""

    def __init__(self, replies: HeldOutReplies | None, backend: Backend, folder: RunFolder) -> None:
        self.replies = replies if replies and replies.is_worth_generating(backend) else None
        self.backend, self.run = backend, folder
        # These settings may change when a run is resumed, so each choice of them has a folder of its own.
        self.folder = folder.path / "replies" / digest(replies and replies.identity)[:8]
        self.before: list[Sample] = []

    def before_training(self, should_stop: Callable[[], bool]) -> None:
        if self.replies:
            if self.replies.labeler and self.backend.world.is_first:
                self.replies.labeler.check()
            self.replies.sample_opponent(self.backend.world, self.folder, should_stop)
            self.before = self._at(self.replies, 0)
            self.replies.opponents = self.replies.opponents or self.before

    def measure(self, step: int) -> Metrics:
        """A labeler that fails costs this evaluation its win rate, and must not cost the training."""
        if not (self.replies and self.replies.names):
            return {}
        ours, world, settings = self._at(self.replies, step), self.backend.world, self.replies.settings
        figures, trouble = world.gather(self._try(self.replies, ours, step) if world.is_first else None)[0]
        if (
            trouble
            and step
            and settings.follows_evaluation
            and settings.eval_metric in {*self.replies.names} - {*figures}
        ):
            raise MissingFigure(f"Training follows {settings.eval_metric}, which step {step} lacks: {trouble}")
        if trouble:
            log(f"There is no win rate at step {step}: {trouble}\nThe run goes on, and mode=eval can take it later.")
        return figures

    def after_training(self, step: int) -> None:
        if self.replies and self.before:
            columns = {"Before": self.before, "After": self._at(self.replies, step)}
            if self.backend.world.is_first:
                self.run.write(REPLIES_SHOWN, side_by_side(columns, n_shown(self.replies.settings)))

    def _try(self, replies: HeldOutReplies, ours: list[Sample], step: int) -> tuple[Metrics, str | None]:
        """The figures, and why any are missing."""
        alone = self.backend.world.alone()
        try:
            return replies.figures(ours, alone, self.folder), None
        except Exception as error:
            if not step and not isinstance(error, Unanswered):  # A mistake, and no training is lost yet.
                raise
            trouble = f"{type(error).__name__}: " * (not isinstance(error, HalotuneError)) + first_line(error)
        return replace(replies, labeler=None).figures(ours, alone, self.folder), trouble

    def _at(self, replies: HeldOutReplies, step: int) -> list[Sample]:
        return replies.generate(self.backend, self.folder / f"step-{step}.jsonl")
