"""The learning rate at each step."""

import math
from dataclasses import dataclass

from halotune.runs.settings import Settings

# An adapter starts at zero and has few weights to work with, so it needs larger steps than the whole model does.
ADAPTER_LR_MULTIPLIER = 10
LOREFT_LR_MULTIPLIER = 50


def peak_lr(settings: Settings, adapter_type: str | None) -> float:
    multiplier = {None: 1, "loreft": LOREFT_LR_MULTIPLIER}.get(adapter_type, ADAPTER_LR_MULTIPLIER)
    return settings.lr or float(f"{settings.loss.default_lr * settings.model.lr_multiplier * multiplier:.6g}")


@dataclass(frozen=True)
class Schedule:
    kind: str
    n_steps: int
    warmup: float

    def share_of_peak(self, index: int) -> float:
        """Steps count from 0. No step has a rate of 0: the first is one notch up, and the last one notch short."""
        n_warmup = math.ceil(round(self.warmup * self.n_steps, 6))
        if index < n_warmup:
            return (index + 1) / n_warmup
        progress = (index - n_warmup) / (self.n_steps - n_warmup)
        return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}.get(self.kind, 1.0)
