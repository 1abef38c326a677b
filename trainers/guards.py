"""Ends a run within a few steps if it has stopped learning, and reports the cause."""

import math
from collections.abc import Callable

import torch

from halotune.core.errors import TrainingError
from halotune.trainers.backends.single import Backend

SKIPS_ALLOWED = 3
ZERO_GRADIENTS_ALLOWED = 3
UPDATES_PER_CHECK = 5
# Below this fraction of the peak lr, as in warm-up and late decay, an update may be too small to change a weight.
MIN_LR_FRACTION = 0.05


class Guards:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.skips = self.zero_gradients = self.updates = 0
        self.had_gradient = False
        self.checksum = self._checksum()

    def after_step(self, step: int, norm: float, lr: float, lr_fraction: float, is_flat: Callable[[], bool]) -> None:
        """This is a collective: call it on every rank, with the same values."""
        self.skips = 0 if math.isfinite(norm) else self.skips + 1
        if self.skips == SKIPS_ALLOWED:
            is_fp16 = self.backend.policy.scorer.dtype == torch.float16
            fix = "The model overflows fp16 at any loss scale: use precision=bf16 or fp32, or lower lr."
            raise TrainingError(
                f"The loss or the gradient was NaN or infinite at steps {step - self.skips + 1} to {step}. Those steps "
                f"were skipped, so they never reached the weights. {fix if is_fp16 else f'Lower lr (now {lr:g}).'}"
            )
        if self.skips or is_flat():
            return

        self.had_gradient |= norm > 0
        self.zero_gradients = 0 if norm else self.zero_gradients + 1
        if self.zero_gradients == ZERO_GRADIENTS_ALLOWED:
            fix = f"It was not zero before, so the updates may have ruined the weights. Lower lr (now {lr:g})."
            if not self.had_gradient:
                fix = (
                    "Something disconnects the loss from the trainable weights, or the gradient underflows. "
                    "Try precision=fp32, and check any custom model code for detach() or no_grad()."
                )
            raise TrainingError(
                f"The gradient was exactly zero for {self.zero_gradients} steps, up to step {step}, though the loss is "
                f"not at its minimum. {fix}"
            )

        self.updates += norm > 0 and lr_fraction >= MIN_LR_FRACTION
        if self.updates == UPDATES_PER_CHECK:
            before, self.checksum, self.updates = self.checksum, self._checksum(), 0
            if self.backend.world.all(torch.equal(before, self.checksum)):
                raise TrainingError(
                    f"The weights did not change in {UPDATES_PER_CHECK} updates, up to step {step}: with lr={lr:g} "
                    f"and a gradient norm of {norm:.2g}, each update is lost to rounding. Raise lr."
                )

    def _checksum(self) -> torch.Tensor:
        """Sums each tensor's bits as integers, which reads the weights once and copies nothing."""
        shards = (self.backend.local(weight) for weight in self.backend.weights.values())
        return torch.stack([shard.view(torch.int32).sum(dtype=torch.int32) for shard in shards])
