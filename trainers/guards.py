"""Stops a run that has stopped learning, within a few steps and with the cause."""

import math
from collections.abc import Callable

import torch

from halotune.core.errors import TrainingError
from halotune.trainers.backends.single import Backend

SKIPS_ALLOWED = 3
ZERO_GRADIENTS_ALLOWED = 3
STEPS_BETWEEN_LOOKS = 5
# Below this share of the peak, as in warm-up and late decay, an update may rightly be too small to show.
REAL_RATE = 0.05


class Guards:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.skips = self.zero_gradients = self.real_updates = 0
        self.had_gradient = False
        self.checksum = self._checksum()

    def after_step(
        self, step: int, norm: float, lr: float, share_of_peak: float, is_saturated: Callable[[], bool]
    ) -> None:
        """Every process must enter, with the same figures."""
        self.skips = 0 if math.isfinite(norm) else self.skips + 1
        if self.skips == SKIPS_ALLOWED:
            is_fp16 = self.backend.policy.scorer.dtype == torch.float16
            fix = "The model overflows fp16 at any loss scale: use precision=bf16 or fp32, or lower lr."
            raise TrainingError(
                f"The loss or the gradient was NaN or infinite at steps {step - self.skips + 1} to {step}. Those steps "
                f"were skipped, so they never reached the weights. {fix if is_fp16 else f'Lower lr (now {lr:g}).'}"
            )
        if self.skips or is_saturated():
            return

        self.had_gradient |= norm > 0
        self.zero_gradients = 0 if norm else self.zero_gradients + 1
        if self.zero_gradients == ZERO_GRADIENTS_ALLOWED:
            fix = f"It was not zero before, so the updates may have wrecked the weights. Lower lr (now {lr:g})."
            if not self.had_gradient:
                fix = (
                    "Something cuts the loss off from the trainable weights, or the gradient underflows. "
                    "Try precision=fp32, and check any custom model code for detach() or no_grad()."
                )
            raise TrainingError(
                f"The gradient was exactly zero for {self.zero_gradients} steps, up to step {step}, though the loss is "
                f"not at its minimum. {fix}"
            )

        self.real_updates += norm > 0 and share_of_peak >= REAL_RATE
        if self.real_updates == STEPS_BETWEEN_LOOKS:
            before, self.checksum, self.real_updates = self.checksum, self._checksum(), 0
            if self.backend.world.all(torch.equal(before, self.checksum)):
                raise TrainingError(
                    f"The weights did not change in {STEPS_BETWEEN_LOOKS} updates, up to step {step}: with lr={lr:g} "
                    f"and a gradient norm of {norm:.2g}, each update rounds away to nothing. Raise lr."
                )

    def _checksum(self) -> torch.Tensor:
        """Each tensor's bits, added up as integers: one read of the weights, and no copy."""
        shares = (self.backend.local(weight) for weight in self.backend.weights.values())
        return torch.stack([share.view(torch.int32).sum(dtype=torch.int32) for share in shares])
