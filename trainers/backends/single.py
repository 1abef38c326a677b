"""The single-process backend, which the distributed ones extend."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from halotune.core import compat
from halotune.dataloaders.batching.packing import PackedBatch
from halotune.models.prepare import Policy, place
from halotune.runtime.world import World
from halotune.settings import BackendSettings
from halotune.trainers.backends.optimizers import MakeOptimizer

# The shortest valid row, for a rank that has nothing to compute but must join the collectives.
FILLER_ROW = [np.array([~0, 0], np.int32)]


class Backend:
    """Its methods are collectives: call them on every rank, in the same order."""

    name: ClassVar[str] = "single"
    # Encloses a whole training run, for a backend that has to patch its library.
    environment: ClassVar[Callable[[], AbstractContextManager[Any]]] = nullcontext

    def __init__(self, policy: Policy, world: World, settings: BackendSettings, make: MakeOptimizer | None) -> None:
        """Without a way to `make` an optimizer, it is for inference only."""
        self.policy, self.world, self.settings = policy, world, settings
        self.n_shards = 1
        self.products = policy.scorer.fused.products
        policy.scorer.device = world.device
        self.module = self._place()
        self.weights = policy.trainable()
        if make:
            self.optimizer = self._make_optimizer(make)

    def _place(self) -> nn.Module:
        place(self.policy.scorer, self.world.device, self.policy.scorer.dtype)
        self.products.keeps_casts = True  # Safe only here, where weights are unsharded and this class updates them.
        return self.policy.scorer

    def _make_optimizer(self, make: MakeOptimizer) -> torch.optim.Optimizer:
        return make(list(self.weights.values()))

    def start_training(self, reaches_every_weight: bool) -> None:
        """Called once, with the result of the preflight check's backward pass."""
        self.products.adds_in_place = self.name == "single"  # The others need autograd's hooks to see gradients.

    def score(self, batch: PackedBatch) -> Tensor:
        return self.module(batch)

    @torch.no_grad()
    def with_model[T](self, function: Callable[[Any], T]) -> T:
        """Calls `function` with the transformers model. If it is sharded, every rank must make the same calls."""
        return self.score(function)  # type: ignore[arg-type, return-value]

    def microbatch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Encloses one training micro-batch's forward and backward pass."""
        base = self.policy.scorer.base
        table, head = base.get_input_embeddings(), base.get_output_embeddings()
        if self.products.adds_in_place and type(table) is nn.Embedding:
            # A sparse gradient avoids filling a whole table, but with a padding_idx it forces a GPU synchronization.
            is_tied = type(head) is nn.Linear and head.weight is table.weight
            is_quick = table.padding_idx is None or not table.weight.is_cuda
            table.sparse = is_quick and (is_tied or table.weight.grad is not None)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Sums gradients over micro-batches and ranks. The factor cancels the libraries' averaging over ranks."""
        (loss * self.world.size).backward()

    def update(self, lr: float, max_norm: float | None, loss_scale: float) -> float:
        """Unscales, clips, applies and clears the gradients. Returns their norm, and skips if it is not finite."""
        gradients = [self.local(weight.grad) for weight in self.weights.values() if weight.grad is not None]
        norm = self._squared_norm(gradients).sqrt() / loss_scale
        divisor = (((norm + 1e-6) / (max_norm or math.inf)).clamp(min=1) * loss_scale).float()
        read_norm = _copy_to_host_async(norm)
        self.products.drop_casts()
        self._set_lr(lr)
        if self.optimizer.defaults.get("fused") and not self.settings.cpu_offload:
            # A fused optimizer unscales and skips on the device, so it is queued before the host has the norm.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=(~norm.isfinite()).float())
            self.optimizer.step()
        elif math.isfinite(read_norm()):
            if gradients and (factor := 1 / divisor.item()) != 1:
                compat.scale_in_place(gradients, factor)
            self.optimizer.step()
        self.discard_gradients()
        return read_norm()

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad()

    @contextmanager
    def record_gradients(self) -> Iterator[dict[str, bool]]:
        """On exit, the dict says of each weight that got a gradient on this rank whether any of it is nonzero."""
        seen: dict[str, bool] = {}

        def record(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                seen[name] = bool(gradient.any())

        with ExitStack() as hooks:
            for name, weight in self.weights.items():
                hooks.enter_context(weight.register_hook(partial(record, name)))
            yield seen

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's shard of a weight."""
        return tensor.detach()

    def full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def assign(self, weight: nn.Parameter, full: Tensor) -> None:
        weight.detach().copy_(full)
        self.products.drop_casts()

    def optimizer_state(self, weight: nn.Parameter) -> Iterator[tuple[str, Any]]:
        """With full tensors, as a single process would hold it."""
        for key, value in self.optimizer.state.get(weight, {}).items():
            yield key, self.full_tensor(value) if isinstance(value, Tensor) else value

    def assign_optimizer_state(self, weight: nn.Parameter, state: dict[str, Any]) -> None:
        on_host = None if self.optimizer.defaults.get("fused") else "step"
        self.optimizer.state[weight] = {
            key: self._place_like(weight, value, key == on_host) if isinstance(value, Tensor) else value
            for key, value in state.items()
        }

    def state_sizes(self) -> dict[str, int]:
        """The number of trainable parameters, and of optimizer state values, that this rank holds."""
        state = (value for entry in self.optimizer.state.values() for value in entry.values())
        return {
            "weights": sum(self.local(weight).numel() for weight in self.weights.values()),
            "optimizer": sum(self.local(value).numel() for value in state if isinstance(value, Tensor) and value.ndim),
        }

    def release_optimizer(self) -> None:
        """Frees its memory once the last step is done."""
        self.optimizer.state.clear()
        self.products.drop_casts()

    def _place_like(self, weight: nn.Parameter, full: Tensor, stays_on_host: bool) -> Tensor:
        return full.to("cpu" if stays_on_host else weight.device, copy=True)

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor:
        return squared_norm(gradients, self.world.device)

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr


def _copy_to_host_async(scalar: Tensor) -> Callable[[], float]:
    """The returned function waits for this value and earlier work, but not for work that is queued later."""
    if not scalar.is_cuda:
        return scalar.item
    copy, has_arrived = scalar.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> float:
        has_arrived.synchronize()
        return copy.item()

    return read


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """In fp64. On a CPU, torch's norm sums sequentially in fp32, which drifts on a large tensor."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    pieces = (piece for tensor in tensors for piece in tensor.reshape(-1).split(1 << 18))
    return torch.stack([torch.dot(piece, piece) for piece in pieces]).double().sum().to(device)
