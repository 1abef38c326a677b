"""What a checkpoint stores besides tensors. The position in the data and in the schedule follows from `step`."""

from dataclasses import dataclass, field


@dataclass
class State:
    step: int = 0
    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    skipped_steps: int = 0
    good_step: int = 0  # The last step after which the weights were measured to be about as good as at the start.
    suspect_steps: int = 0  # How many consecutive steps have looked like divergence.
    lr_factor: float = 1.0  # The plateau schedule's multiplier.
    best_step: int | None = None
    best_figure: float | None = None  # The best value of `eval_metric`.
    evaluations_since_best: int = 0
    stopped_early: bool = False
    is_evaluation_due: bool = False  # The run stopped because this step's evaluation failed.
    next_reference: list[float] = field(default_factory=list)  # Humanline's log-probabilities for the next batch.
    next_reference_tokens: str | None = None  # A digest of that batch.
    evaluated_tokens: str | None = None  # A digest of the held-out batch.
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)  # Under "first", "best" and "last".
