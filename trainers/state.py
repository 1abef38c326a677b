"""Everything that a resume needs besides tensors. The place in the data and the schedule follow from `step`."""

from dataclasses import dataclass, field


@dataclass
class State:
    step: int = 0
    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    skipped_steps: int = 0
    good_step: int = 0
    """The last after which the weights were seen to be about as good as at the start, or better."""
    suspect_steps: int = 0
    """How many in a row have looked as if the run had diverged."""
    lr_factor: float = 1.0
    """What the plateau schedule has cut the rate to."""
    best_step: int | None = None
    best_figure: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False
    is_evaluation_due: bool = False
    """Whether the run ended because this step's evaluation could not be taken."""
    next_reference: list[float] = field(default_factory=list)
    """Under humanline: the next step's rows, as the policy scored them before its last update."""
    next_reference_tokens: str | None = None
    """A digest of the tokens that those scores are of."""
    evaluated_tokens: str | None = None
    """A digest of the tokens that `evaluations` are of."""
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)
    """The first, best and last."""
