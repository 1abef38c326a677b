"""The interface of a loss: its inputs, and what it declares. A loss never handles a model, a device or a rank."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from halotune.core.errors import UsageError
from halotune.settings import Checked, Feedback, Head, limited


@dataclass(frozen=True)
class Scores:
    """The rows of a batch or micro-batch. For a paired loss they alternate: chosen, rejected, chosen, ..."""

    token_logp: Tensor
    """[tokens]: the policy's log-probability of each scored token, row after row."""
    log_ratios: Tensor | None
    """Read it as `token_r`."""
    values: Tensor
    """[tokens]: the value head's estimate before each token. For a reward model, [rows]: the rewards."""
    lengths: Tensor
    """[rows]: scored tokens."""
    desirable: Tensor
    """[rows], bool. A scored reply counts as desirable if it is above the mean."""
    score: Tensor
    """[rows]: from the data. A pair or a label counts as 1 and 0."""
    advantage: Tensor
    """[rows]: the score, standardized among all replies to its prompt. Only for feedback = "scores"."""
    z: Tensor
    """The whole step's KL estimate: a scalar with no gradient."""

    @property
    def token_r(self) -> Tensor:
        """[tokens]: the policy's log-probability minus the reference's. Clamped under humanline."""
        if self.log_ratios is None:
            raise UsageError("The loss reads a log-ratio, but sets needs_reference = False.")
        return self.log_ratios

    @cached_property
    def logp(self) -> Tensor:
        """[rows]: log π(y|x)."""
        return self.row_sums(self.token_logp)

    @cached_property
    def r(self) -> Tensor:
        """[rows]: log π(y|x) - log π_ref(y|x)."""
        return self.row_sums(self.token_r)

    @cached_property
    def row_of_token(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=len(self.token_logp))

    def row_sums(self, values: Tensor) -> Tensor:
        """[tokens] to [rows]. Adding in fp64 makes the order of the additions irrelevant."""
        sums = values.new_zeros(len(self.lengths), dtype=torch.float64)
        return sums.index_add(0, self.row_of_token, values.double()).to(values.dtype)


def chosen_and_rejected(values: Tensor) -> tuple[Tensor, Tensor]:
    """[rows] to [pairs] and [pairs]."""
    return values[0::2], values[1::2]


@dataclass(frozen=True, kw_only=True)
class Loss(Checked):
    feedback: ClassVar[Feedback]
    needs_reference: ClassVar[bool] = True
    needs_kl: ClassVar[bool] = False
    compares_replies: ClassVar[bool] = False
    head: ClassVar[Head] = "tokens"
    averaged_over: ClassVar[Literal["examples", "tokens"]] = "examples"
    default_lr: ClassVar[float] = 1e-6
    title: ClassVar[str | None] = None

    sft_weight: float = limited(0.0, ge=0)

    def terms(self, scores: Scores) -> Tensor:
        """The loop sums these over the step and divides by its count of examples or tokens."""
        raise NotImplementedError

    def rewards(self, scores: Scores) -> Tensor | None:
        """[rows]: the implied rewards, for the log."""
        return scores.r if self.needs_reference else None

    def leading_tokens(self) -> tuple[str, ...]:
        """New tokens to put before undesirable and desirable replies. Generation then gets the second."""
        return ()

    def fitted_to(self, n_desirable: int, n_undesirable: int) -> Self:
        """Fills in settings that depend on the whole training data."""
        return self

    def explain(self, n_desirable: int, n_undesirable: int) -> Iterable[str]:
        """Log lines that explain what `fitted_to` chooses, and why."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__.lower() if self.title is None else self.title


@dataclass(frozen=True, kw_only=True)
class Unnamed(Loss):
    """A placeholder for the modes that need no loss."""

    feedback: ClassVar[Feedback] = "labels"
    title = ""
