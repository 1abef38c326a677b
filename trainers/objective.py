"""One step's loss and metrics, from the model's outputs."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halotune.core.errors import UsageError
from halotune.dataloaders.tokens import Indices
from halotune.models.scorer import logps_of
from halotune.runtime.devices import to_device
from halotune.settings import HumanlineSettings
from halotune.trainers.batches import StepBatch
from halotune.trainers.engine.engine import MicroBatch
from halotune.trainers.loss import Loss, Scores

Metrics = dict[str, float]
LogProbs = NDArray[np.float32]


@dataclass(frozen=True)
class Objective:
    loss: Loss
    humanline: HumanlineSettings
    batch: StepBatch
    reference: LogProbs | None  # As `Reference.logprobs` returns it.
    kl_raw: Tensor = field(default_factory=lambda: torch.zeros(()))

    def with_kl(self, mismatched_outputs: Tensor) -> "Objective":
        """Sets KTO's `kl_raw`, the mean log-ratio of the mismatched rows."""
        ratios = self._log_ratios(logps_of(mismatched_outputs), slice(self.batch.matched.n_scored, None))
        return replace(self, kl_raw=(ratios.double().sum() / max(1, len(self.batch.mismatched.rows))).float())

    def microbatch_loss(self, outputs: Tensor, part: MicroBatch) -> Tensor:
        """It is divided by the whole step's count, so the sum does not depend on how the batch is split."""
        return self._value(self._scores(outputs, part))

    def metrics(self, outputs: Tensor) -> Metrics:
        """`outputs` are those of all the matched rows."""
        loss, scores, chosen = self.loss, self._scores(outputs.cpu()), torch.from_numpy(self.batch.pairs)
        good = scores.desirable
        metrics = {"loss": self._value(scores)}
        if loss.needs_kl:
            metrics |= {"kl": scores.z, "kl_raw": self.kl_raw}
        if loss.head != "reward" and good.any():
            metrics["perplexity"] = torch.exp(-scores.logp[good].double().sum() / scores.lengths[good].sum())
        if loss.head != "reward" and len(chosen) and not loss.leading_tokens():
            mean_logp = scores.logp / scores.lengths
            metrics["logp_accuracy"] = _fraction_positive(mean_logp[chosen] - mean_logp[chosen + 1])

        rewards = loss.rewards(scores)
        if rewards is not None:
            means = {name: rewards[mask].mean() for name, mask in (("chosen", good), ("rejected", ~good)) if mask.any()}
            if len(means) == 2:
                means["margin"] = means["chosen"] - means["rejected"]
            metrics |= {f"rewards/{name}": mean for name, mean in means.items()}
            is_unpaired = torch.ones_like(good).index_fill(0, torch.cat([chosen, chosen + 1]), False)
            gain = scores.r - scores.z if loss.needs_reference else rewards
            margins = torch.where(good, gain, -gain)[is_unpaired]
            metrics["accuracy"] = _fraction_positive(torch.cat([rewards[chosen] - rewards[chosen + 1], margins]))
        return {name: value.item() for name, value in metrics.items()}

    def is_saturated(self, outputs: Tensor) -> bool:
        """Whether a gradient near zero is expected: the loss is flat here, or the model is certain of every token."""
        outputs = outputs.detach().cpu().requires_grad_()
        value = self._value(self._scores(outputs))
        if not value.requires_grad:
            return False
        slopes = logps_of(torch.autograd.grad(value, outputs)[0])
        headroom = 1 if self.loss.head == "reward" else -torch.expm1(logps_of(outputs.detach()))
        return bool((slopes * headroom).abs().max() < 1e-6 / math.sqrt(len(outputs)))

    def _value(self, scores: Scores) -> Tensor:
        loss, matched = self.loss, self.batch.matched
        terms, width = loss.terms(scores), 2 if loss.feedback == "pairs" else 1
        n_total, n_here = len(matched.rows) // width, len(scores.lengths) // width
        if loss.averaged_over == "tokens":
            n_total, n_here = matched.n_scored, len(scores.token_logp)
        if terms.shape != (n_here,):
            raise UsageError(
                f"{type(loss).__name__}.terms must return one term for each of its {loss.averaged_over}, of shape "
                f"({n_here},), but gave {tuple(terms.shape)}. The loop takes the mean itself."
            )
        value = terms.sum() / n_total
        if loss.sft_weight:
            n_preferred_tokens = max(1, int(matched.lengths[self.batch.desirable].sum()))
            value = value - loss.sft_weight * (scores.logp * scores.desirable).sum() / n_preferred_tokens
        return value

    def _scores(self, outputs: Tensor, part: MicroBatch | None = None) -> Scores:
        batch, logps = self.batch, logps_of(outputs)
        rows, tokens = (part.rows, part.tokens) if part else (slice(None), slice(len(logps)))
        has_no_values = outputs.ndim == 1 and self.loss.head != "reward"  # Zeros match a value head's initial output.
        return Scores(
            token_logp=logps,
            log_ratios=self._log_ratios(logps, tokens) if self.loss.needs_reference else None,
            values=torch.zeros_like(logps) if has_no_values else outputs.view(len(logps), -1)[:, -1],
            lengths=to_device(batch.matched.lengths[rows], outputs.device),
            desirable=to_device(batch.desirable[rows].astype(np.bool_), outputs.device),
            score=to_device(batch.score[rows].astype(np.float32), outputs.device),
            advantage=to_device(batch.advantage[rows].astype(np.float32), outputs.device),
            z=self.kl_raw.to(outputs.device).clamp(min=0),
        )

    def _log_ratios(self, logps: Tensor, tokens: Indices | slice) -> Tensor:
        if self.reference is None:
            return logps - logps.detach()
        ratios, settings = logps - to_device(self.reference[tokens], logps.device), self.humanline
        return ratios.clamp(settings.log_epsilon_P, settings.log_epsilon_R) if settings.humanline else ratios


def _fraction_positive(values: Tensor) -> Tensor:
    """A tie counts as one half."""
    return ((values.sign().double() + 1) / 2).mean()
