"""The learning rate at each step."""

import math
from dataclasses import dataclass

# An adapter starts at zero and has few parameters, so it needs a higher learning rate than full fine-tuning.
ADAPTER_LR_MULTIPLIER = 10
LOREFT_LR_MULTIPLIER = 50


def default_lr(full_model_lr: float, adapter_type: str | None) -> float:
    multiplier = {None: 1, "loreft": LOREFT_LR_MULTIPLIER}.get(adapter_type, ADAPTER_LR_MULTIPLIER)
    return float(f"{full_model_lr * multiplier:.6g}")


@dataclass(frozen=True)
class Schedule:
    kind: str
    n_steps: int
    warmup: float

    def lr_fraction(self, index: int) -> float:
        """Steps count from 0. Warm-up starts above zero and decay ends above it, so that no step is wasted."""
        n_warmup = math.ceil(round(self.warmup * self.n_steps, 6))
        if index < n_warmup:
            return (index + 1) / n_warmup
        progress = (index - n_warmup) / (self.n_steps - n_warmup)
        return {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}.get(self.kind, 1.0)
