"""Offline policy gradients on scored replies. The reference stands in for the policy that wrote them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from halotune.core.errors import UsageError
from halotune.settings import limited
from halotune.trainers.loss import Loss, Scores


def clipped_objective(log_ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)


@dataclass(frozen=True, kw_only=True)
class GRPO(Loss):
    """Shao et al. 2024, arXiv 2402.03300. With `sequence_level`, a reply has one ratio: its tokens' geometric mean."""

    feedback = "scores"
    compares_replies = True
    beta: float = limited(0.01, ge=0)
    epsilon: float = limited(0.01, gt=0)
    sequence_level: bool = True

    def terms(self, scores: Scores) -> Tensor:
        row = scores.row_of_token
        log_ratio = (scores.r / scores.lengths)[row] if self.sequence_level else scores.token_r
        kl = torch.expm1(-scores.token_r) + scores.token_r
        gain = clipped_objective(log_ratio, scores.advantage[row], self.epsilon)
        return scores.row_sums(self.beta * kl - gain) / scores.lengths


@dataclass(frozen=True, kw_only=True)
class PPO(Loss):
    """Schulman et al. 2017, arXiv 1707.06347, offline as in the KTO paper."""

    feedback = "scores"
    head = "values"
    averaged_over = "tokens"
    ppo_epochs: int = 1
    cliprange: float = limited(0.5, gt=0)
    lam: float = limited(0.95, ge=0, le=1)
    gamma: float = limited(0.99, ge=0, le=1)
    critic_coef: float = limited(0.01, ge=0)
    KL_coef: float = limited(0.1, ge=0)

    def __post_init__(self) -> None:
        if self.ppo_epochs != 1:
            raise UsageError("loss.ppo_epochs must be 1: the data is fixed, so use n_epochs to see it again.")

    def terms(self, scores: Scores) -> Tensor:
        row, value = scores.row_of_token, scores.values.detach()
        not_last = pad(row[1:] == row[:-1], (0, 1))
        reward = torch.where(not_last, 0, scores.score[row])
        delta = reward + self.gamma * not_last * pad(value[1:], (0, 1)) - value
        advantage = discounted(delta, self.gamma * self.lam * not_last)
        returns = discounted(reward, self.gamma * not_last)
        gain = clipped_objective(scores.token_r, advantage, self.cliprange)
        return -gain + self.critic_coef * (scores.values - returns) ** 2 / 2 + self.KL_coef * scores.token_r


def discounted(values: Tensor, factors: Tensor) -> Tensor:
    """y[t] = values[t] + factors[t] * y[t + 1], in log2(n) doublings instead of n steps."""
    shift = 1
    while shift < len(values):
        values, factors = values + factors * pad(values[shift:], (0, shift)), factors * pad(factors[shift:], (0, shift))
        shift *= 2
    return values
