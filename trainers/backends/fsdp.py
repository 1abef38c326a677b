"""torch's FSDP2: weights, gradients and optimizer state are all sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from halotune.models.prepare import place
from halotune.trainers.backends.single import Backend


class FSDP(Backend):
    name = "fsdp"

    def _place(self) -> nn.Module:
        world, scorer = self.world, self.policy.scorer
        self.n_shards = world.local_size if self.settings.shard_within_node else world.size
        self.n_replicas = world.size // self.n_shards
        layout = ({"replicate": self.n_replicas} if self.n_replicas > 1 else {}) | {"shard": self.n_shards}
        offload = CPUOffloadPolicy(world.device.type == "cuda") if self.settings.cpu_offload else OffloadPolicy()
        scorer.casts_weights = scorer.dtype != torch.float32
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(world.device.type, tuple(layout.values()), mesh_dim_names=tuple(layout)),
            # Also for the root, which would otherwise keep stale unsharded weights after a pass without gradients.
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=offload,
        )
        # Block by block, so that a rank never holds more than one unsharded block.
        for module in [*self.policy.blocks, scorer]:
            place(module, world.device, scorer.dtype)
            shard(module)
        return scorer

    @contextmanager
    def record_gradients(self) -> Iterator[dict[str, bool]]:
        seen: dict[str, bool] = {}
        yield seen
        gradients = {name: weight.grad for name, weight in self.weights.items()}
        seen |= {name: bool(self.local(grad).any()) for name, grad in gradients.items() if grad is not None}

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.world.device).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def assign(self, weight: nn.Parameter, full: Tensor) -> None:
        self.local(weight).copy_(self.local(self._place_like(weight, full, stays_on_host=False)))

    def _place_like(self, weight: nn.Parameter, full: Tensor, stays_on_host: bool) -> Tensor:
        if full.shape != weight.shape:
            return super()._place_like(weight, full, stays_on_host)
        assert isinstance(weight, DTensor)
        shard = distribute_tensor(full, weight.device_mesh, weight.placements, src_data_rank=None)
        return shard.to(weight.device, copy=True)

    def _squared_norm(self, gradients: list[Tensor]) -> Tensor:
        return self.world.sum(super()._squared_norm(gradients)) / self.n_replicas
