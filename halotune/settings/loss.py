"""The part of a loss's interface that the layers below the trainer use."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from halotune.settings.fields import Checked

Feedback = Literal["demonstrations", "pairs", "labels", "scores"]
"""What a loss learns from: good replies alone, chosen against rejected, replies marked good or bad, or scores."""
Head = Literal["tokens", "values", "reward"]
"""What the model gives a loss: token log-probabilities; those and a critic's values; or one reward for each reply."""


class LossSpec(Protocol):
    feedback: ClassVar[Feedback]
    head: ClassVar[Head]
    needs_kl: ClassVar[bool]
    compares_replies: ClassVar[bool]

    @property
    def name(self) -> str: ...

    def leading_tokens(self) -> tuple[str, ...]: ...


@dataclass(frozen=True, kw_only=True)
class LossSettings(Checked):
    loss: LossSpec
