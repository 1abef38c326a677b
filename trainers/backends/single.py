"""The back end for one process, which the others extend."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from halotune.core import compat
from halotune.dataloaders.batching.packing import PackedBatch
from halotune.models.prepare import Policy, settle
from halotune.runtime.world import World
from halotune.trainers.backends.optimizers import MakeOptimizer


@dataclass(frozen=True)
class Placement:
    cpu_offload: bool = False
    shard_within_node: bool = False


class Backend:
    """With several processes, every one must enter each method, in the same order."""

    name: ClassVar[str] = "single"

    def __init__(
        self, policy: Policy, world: World, make_optimizer: MakeOptimizer | None, placement: Placement
    ) -> None:
        """Without an optimizer, the model is only scored."""
        self.policy, self.world, self.placement = policy, world, placement
        self.n_shards = 1
        self.products = policy.scorer.shortcuts.products
        policy.scorer.device = world.device
        self.module = self._place()
        self.weights = policy.trainable()
        if make_optimizer:
            self.optimizer = self._make_optimizer(make_optimizer)

    def _place(self) -> nn.Module:
        settle(self.policy.scorer, self.world.device, self.policy.scorer.dtype)
        self.products.keeps_casts = True  # Only here, where every weight is whole and changes through this class.
        return self.policy.scorer

    def _make_optimizer(self, make: MakeOptimizer) -> torch.optim.Optimizer:
        return make(list(self.weights.values()))

    def start_training(self, reaches_every_weight: bool) -> None:
        """Called once, with what the first backward pass showed."""
        self.products.adds_in_place = self.name == "single"  # The others learn of each gradient through a hook.

    def score(self, batch: PackedBatch) -> Tensor:
        return self.module(batch)

    @torch.no_grad()
    def with_model[T](self, function: Callable[[Any], T]) -> T:
        """Calls it with the plain transformers model. Where weights are sharded, all must make the same calls."""
        return self.score(function)  # type: ignore[arg-type, return-value]

    def microbatch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Encloses one training micro-batch's forward and backward pass."""
        base = self.policy.scorer.base
        table, head = base.get_input_embeddings(), base.get_output_embeddings()
        if self.products.adds_in_place and type(table) is nn.Embedding:
            # Adding a few rows to a gradient saves filling a whole table. Leaving a pad token's out makes a GPU wait.
            is_tied = type(head) is nn.Linear and head.weight is table.weight
            is_quick = table.padding_idx is None or not table.weight.is_cuda
            table.sparse = is_quick and (is_tied or table.weight.grad is not None)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        """Gradients add up, over micro-batches and processes. The libraries average over those, which is undone."""
        (loss * self.world.size).backward()

    def update(self, lr: float, max_norm: float | None, loss_scale: float) -> float:
        """Unscales, clips, applies and clears the gradients. Returns their norm; unless it is finite, nothing moves."""
        gradients = [self.local(weight.grad) for weight in self.weights.values() if weight.grad is not None]
        norm = self._squared_norm(gradients).sqrt() / loss_scale
        divisor = (((norm + 1e-6) / (max_norm or math.inf)).clamp(min=1) * loss_scale).float()
        read_norm = _on_its_way_to_the_host(norm)
        self.products.drop_casts()
        self._set_lr(lr)
        if self.optimizer.defaults.get("fused") and not self.placement.cpu_offload:
            # It divides and skips by itself, as for torch's GradScaler, so it is queued before the norm is known.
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
    def watching_gradients(self) -> Iterator[dict[str, bool]]:
        """Afterwards, for each weight that got a gradient on this process: whether any of it is not zero."""
        seen: dict[str, bool] = {}

        def note(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                seen[name] = bool(gradient.any())

        with ExitStack() as hooks:
            for name, weight in self.weights.items():
                hooks.enter_context(weight.register_hook(partial(note, name)))
            yield seen

    def local(self, tensor: Tensor) -> Tensor:
        """This process's share of a weight."""
        return tensor.detach()

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def assign(self, weight: nn.Parameter, whole: Tensor) -> None:
        weight.detach().copy_(whole)
        self.products.drop_casts()

    def optimizer_state(self, weight: nn.Parameter) -> Iterator[tuple[str, Any]]:
        """As one process would hold it."""
        for key, value in self.optimizer.state.get(weight, {}).items():
            yield key, self.whole(value) if isinstance(value, Tensor) else value

    def assign_optimizer_state(self, weight: nn.Parameter, state: dict[str, Any]) -> None:
        is_fused = self.optimizer.defaults.get("fused")
        self.optimizer.state[weight] = {
            key: self._like(weight, value, stays_on_host=key == "step" and not is_fused)
            if isinstance(value, Tensor)
            else value
            for key, value in state.items()
        }

    def values_held(self) -> dict[str, int]:
        """How many trained weights, and how many values of optimizer state, this process really holds."""
        state = (value for entry in self.optimizer.state.values() for value in entry.values())
        return {
            "weights": sum(self.local(weight).numel() for weight in self.weights.values()),
            "optimizer": sum(self.local(value).numel() for value in state if isinstance(value, Tensor) and value.ndim),
        }

    def release_optimizer(self) -> None:
        """Frees its memory once the last step is done."""
        self.optimizer.state.clear()
        self.products.drop_casts()

    def _like(self, weight: nn.Parameter, whole: Tensor, stays_on_host: bool) -> Tensor:
        return whole.to("cpu" if stays_on_host else weight.device, copy=True)

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor:
        return squared_norm(gradients, self.world.device)

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr


def _on_its_way_to_the_host(scalar: Tensor) -> Callable[[], float]:
    """What it returns waits for this value and all before it, but not for work that is queued afterwards."""
    if not scalar.is_cuda:
        return scalar.item
    copy, has_arrived = scalar.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> float:
        has_arrived.synchronize()
        return copy.item()

    return read


def squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """In fp64. On a CPU, torch's own norm adds in fp32 one value after another, and drifts on a large table."""
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    pieces = (piece for tensor in tensors for piece in tensor.reshape(-1).split(1 << 18))
    return torch.stack([torch.dot(piece, piece) for piece in pieces]).double().sum().to(device)
