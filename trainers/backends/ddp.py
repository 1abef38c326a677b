"""torch's DDP: every rank holds the whole model, and gradients are reduced once per step."""

import inspect
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from halotune.dataloaders.batching.packing import PackedBatch
from halotune.trainers.backends.single import Backend


class DDP(Backend):
    name = "ddp"

    def start_training(self, reaches_every_weight: bool) -> None:
        """`find_unused_parameters` slows every step, so it is on only if some parameters can be unused."""
        has_expert_modules = any(re.search(r"experts\.\d", name) for name in self.weights)
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        self.module = DistributedDataParallel(
            self.module,
            init_sync=False,  # Every rank loaded the same weights, and used the same seed for its adapter.
            gradient_as_bucket_view=True,
            find_unused_parameters=has_expert_modules or not reaches_every_weight,
            **buffers,
        )

    def score(self, batch: PackedBatch) -> Tensor:
        return self.module(batch) if torch.is_grad_enabled() else self.policy.scorer(batch)

    def microbatch(self, is_last: bool) -> AbstractContextManager[Any]:
        defers_sync = isinstance(self.module, DistributedDataParallel) and not is_last
        return self.module.no_sync() if defers_sync else nullcontext()  # type: ignore[operator]

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # They live in DDP's buckets; new ones would be a second copy.
