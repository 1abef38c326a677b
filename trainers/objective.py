"""One step's loss and figures, from the model's outputs."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halotune.core.errors import UsageError
from halotune.dataloaders.report import pairs_in
from halotune.dataloaders.tokens import Indices
from halotune.models.scorer import logps_of
from halotune.runs.settings import Settings
from halotune.runtime.devices import to_device
from halotune.trainers.engine.engine import MicroBatch
from halotune.trainers.loss import Scores

Metrics = dict[str, float]


@dataclass(frozen=True)
class Objective:
    settings: Settings
    rows: NDArray
    """The corpus's table entries for the step's rows."""
    pairs: Indices
    """Where among them a chosen row is followed by its rejected one. A step's edge may part the two."""
    reference: NDArray[np.float32]
    """[scored tokens]"""
    kl_raw: Tensor
    is_own_reference: bool = False
    """Before the first update. The policy's own outputs then stand in for `reference`."""

    @staticmethod
    def of(
        settings: Settings, table: NDArray, rows: Indices, reference: NDArray[np.float32], kl_raw: Tensor
    ) -> "Objective":
        return Objective(settings, table[rows], pairs_in(table, rows), reference, kl_raw)

    def of_part(self, outputs: Tensor, part: MicroBatch) -> Tensor:
        """This micro-batch's share. The divisor is the whole step's, so the shares add up to the same for any cut."""
        return self._value(self._scores(outputs, part.rows, part.tokens))

    def figures(self, outputs: Tensor) -> Metrics:
        """`outputs` are the whole step's."""
        loss, scores, chosen = self.settings.loss, self._scores(outputs.cpu()), torch.from_numpy(self.pairs)
        good = scores.desirable
        figures = {"loss": self._value(scores)}
        if loss.needs_kl:
            figures |= {"kl": scores.z, "kl_raw": self.kl_raw}
        if loss.head != "reward" and good.any():
            figures["perplexity"] = torch.exp(-scores.logp[good].double().sum() / scores.lengths[good].sum())
        if loss.head != "reward" and len(chosen) and not loss.leading_tokens():
            mean_logp = scores.logp / scores.lengths
            figures["logp_accuracy"] = _share_above_zero(mean_logp[chosen] - mean_logp[chosen + 1])

        rewards = loss.rewards(scores)
        if rewards is not None:
            means = {name: rewards[mask].mean() for name, mask in (("chosen", good), ("rejected", ~good)) if mask.any()}
            if len(means) == 2:
                means["margin"] = means["chosen"] - means["rejected"]
            figures |= {f"rewards/{name}": mean for name, mean in means.items()}
            is_alone = torch.ones_like(good).index_fill(0, torch.cat([chosen, chosen + 1]), False)
            gain = scores.r - scores.z if loss.needs_reference else rewards
            sides = torch.where(good, gain, -gain)[is_alone]
            figures["accuracy"] = _share_above_zero(torch.cat([rewards[chosen] - rewards[chosen + 1], sides]))
        return {name: value.item() for name, value in figures.items()}

    def is_saturated(self, outputs: Tensor) -> bool:
        """Whether the loss rightly has next to no gradient: it is flat here, or the model is sure of every token."""
        outputs = outputs.detach().cpu().requires_grad_()
        value = self._value(self._scores(outputs))
        if not value.requires_grad:
            return False
        slopes = logps_of(torch.autograd.grad(value, outputs)[0])
        room = 1 if self.settings.loss.head == "reward" else -torch.expm1(logps_of(outputs.detach()))
        return bool((slopes * room).abs().max() < 1e-6 / math.sqrt(len(outputs)))

    def _value(self, scores: Scores) -> Tensor:
        loss = self.settings.loss
        terms, width = loss.terms(scores), 2 if loss.feedback == "pairs" else 1
        whole, here = len(self.rows) // width, len(scores.lengths) // width
        if loss.averaged_over == "tokens":
            whole, here = len(self.reference), len(scores.token_logp)
        if terms.shape != (here,):
            raise UsageError(
                f"{type(loss).__name__}.terms must return one term for each of its {loss.averaged_over}, of shape "
                f"({here},), "
                f"but gave {tuple(terms.shape)}. The loop takes the mean itself."
            )
        value = terms.sum() / whole
        if loss.sft_weight:
            n_preferred_tokens = max(1, int(self.rows["n_scored"][self.rows["desirable"]].sum()))
            value = value - loss.sft_weight * (scores.logp * scores.desirable).sum() / n_preferred_tokens
        return value

    def _scores(
        self, outputs: Tensor, rows: Indices | slice = slice(None), tokens: Indices | slice = slice(None)
    ) -> Scores:
        def column(name: str, dtype: type) -> Tensor:
            return to_device(self.rows[name][rows].astype(dtype), outputs.device)

        logps = logps_of(outputs)
        has_no_values = outputs.ndim == 1 and self.settings.loss.head != "reward"  # A value head also starts at zero.
        ratios = None
        if self.settings.loss.needs_reference:
            is_own = self.is_own_reference
            ratios = logps - logps.detach() if is_own else log_ratios(self.settings, logps, self.reference[tokens])
        return Scores(
            token_logp=logps,
            log_ratios=ratios,
            values=torch.zeros_like(logps) if has_no_values else outputs.view(len(logps), -1)[:, -1],
            lengths=column("n_scored", np.int64),
            desirable=column("desirable", np.bool_),
            score=column("score", np.float32),
            advantage=column("advantage", np.float32),
            z=self.kl_raw.to(outputs.device).clamp(min=0),
        )


def log_ratios(settings: Settings, logps: Tensor, reference: NDArray[np.float32]) -> Tensor:
    ratios = logps - to_device(reference, logps.device)
    return ratios.clamp(settings.log_epsilon_P, settings.log_epsilon_R) if settings.humanline else ratios


def kl_estimate(settings: Settings, outputs: Tensor, reference: NDArray[np.float32], n_rows: int) -> Tensor:
    """KTO's `kl_raw`: the mean log-ratio of the mismatched rows."""
    return (log_ratios(settings, logps_of(outputs), reference).double().sum() / max(1, n_rows)).float()


def _share_above_zero(values: Tensor) -> Tensor:
    """A tie counts half."""
    return ((values.sign().double() + 1) / 2).mean()
