"""torch's FSDP2: weights, gradients and optimizer state are all sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from halotune.models.prepare import settle
from halotune.trainers.backends.single import Backend


class FSDP(Backend):
    name = "fsdp"

    def _place(self) -> nn.Module:
        world, scorer = self.world, self.policy.scorer
        self.n_shards = world.local_size if self.placement.shard_within_node else world.size
        self.n_replicas = world.size // self.n_shards
        layout = (
            {"replicate": self.n_replicas, "shard": self.n_shards} if self.n_replicas > 1 else {"shard": world.size}
        )
        scorer.casts_weights = scorer.dtype != torch.float32
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(world.device.type, tuple(layout.values()), mesh_dim_names=tuple(layout)),
            # Also for the root, which would otherwise keep stale whole weights after a pass without gradients.
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(world.device.type == "cuda")
            if self.placement.cpu_offload
            else OffloadPolicy(),
        )
        # Block by block, so that no process ever holds more than one whole block of its own.
        for module in [*self.policy.blocks, scorer]:
            settle(module, world.device, scorer.dtype)
            shard(module)
        return scorer

    @contextmanager
    def watching_gradients(self) -> Iterator[dict[str, bool]]:
        seen: dict[str, bool] = {}
        yield seen
        seen |= {
            name: bool(self.local(weight.grad).any())
            for name, weight in self.weights.items()
            if weight.grad is not None
        }

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.world.device).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def assign(self, weight: nn.Parameter, whole: Tensor) -> None:
        self.local(weight).copy_(self.local(self._like(weight, whole, stays_on_host=False)))

    def _like(self, weight: nn.Parameter, whole: Tensor, stays_on_host: bool) -> Tensor:
        if whole.shape != weight.shape:
            return super()._like(weight, whole, stays_on_host)
        assert isinstance(weight, DTensor)
        share = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
        return share.to(weight.device, copy=True)

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor:
        return self.world.sum(super()._squared_norm(gradients)) / self.n_replicas
