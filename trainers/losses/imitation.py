"""Losses that imitate replies."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from halotune.core.errors import UsageError
from halotune.settings import Checked, Feedback
from halotune.trainers.loss import Loss, Scores


@dataclass(frozen=True, kw_only=True)
class SFT(Loss):
    feedback: ClassVar[Feedback] = "demonstrations"
    needs_reference = False
    averaged_over = "tokens"
    default_lr = 2e-5

    def terms(self, scores: Scores) -> Tensor:
        return -scores.token_logp


@dataclass(frozen=True, kw_only=True)
class ControlTokens(Checked):
    chosen: str = "<|good|>"
    rejected: str = "<|bad|>"


@dataclass(frozen=True, kw_only=True)
class CSFT(SFT):
    """Conditional SFT (Korbak et al. 2023, arXiv 2302.08582): each reply follows a token that says if it is good."""

    feedback = "labels"
    control_tokens: ControlTokens = field(default_factory=ControlTokens)

    def __post_init__(self) -> None:
        if len({token.strip() for token in self.leading_tokens()} - {""}) < 2:
            raise UsageError(
                "loss.control_tokens.chosen and loss.control_tokens.rejected must be two different tokens."
            )

    def leading_tokens(self) -> tuple[str, ...]:
        return self.control_tokens.rejected, self.control_tokens.chosen
