"""Losses on replies that are each marked desirable or undesirable."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from halotune.core.errors import UsageError
from halotune.dataloaders.formats.labels import class_weights, explain_weights
from halotune.settings import Auto, limited
from halotune.trainers.loss import Loss, Scores


@dataclass(frozen=True, kw_only=True)
class KTO(Loss):
    """Ethayarajh et al. 2024, arXiv 2402.01306."""

    feedback = "labels"
    needs_kl = True
    beta: float = limited(0.1, gt=0)
    desirable_weight: float | Auto = "auto"
    undesirable_weight: float | Auto = "auto"

    def __post_init__(self) -> None:
        if any(weight != "auto" and weight < 0 for weight in (self.desirable_weight, self.undesirable_weight)):
            raise UsageError("loss.desirable_weight and loss.undesirable_weight must be auto, or at least 0.")
        if self.desirable_weight == self.undesirable_weight == 0:
            raise UsageError("loss.desirable_weight and loss.undesirable_weight are both 0, so nothing would train.")

    def terms(self, scores: Scores) -> Tensor:
        gain = self.beta * (scores.r - scores.z)
        w_d, w_u = float(self.desirable_weight), float(self.undesirable_weight)
        # 1 - sigmoid(x) is written sigmoid(-x), which keeps its precision for large x.
        return torch.where(scores.desirable, w_d * torch.sigmoid(-gain), w_u * torch.sigmoid(gain))

    def rewards(self, scores: Scores) -> Tensor:
        return self.beta * scores.r

    def fitted_to(self, n_desirable: int, n_undesirable: int) -> Self:
        w_d, w_u = class_weights(self.desirable_weight, self.undesirable_weight, n_desirable, n_undesirable)
        return replace(self, desirable_weight=w_d, undesirable_weight=w_u)

    def explain(self, n_desirable: int, n_undesirable: int) -> Iterable[str]:
        return explain_weights(self.desirable_weight, self.undesirable_weight, n_desirable, n_undesirable)


@dataclass(frozen=True, kw_only=True)
class KTOZero(KTO):
    """KTO with z fixed at 0, which needs no pass over mismatched rows."""

    title = "kto-zero"
    needs_kl = False
