"""This process's rank and device, and collectives that also work with a single process."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class World:
    """The methods that communicate are collectives: call them on every rank, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    cpu_group: Any = None
    """A gloo process group for small messages, which uses no GPU and in effect never times out."""

    @property
    def ranks_per_device(self) -> int:
        """How many processes share this device's memory."""
        return self.local_size if self.device.type == "cpu" else 1

    def alone(self) -> "World":
        return World(self.device)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.cpu_group)
        return values

    def count(self, *flags: bool) -> list[int]:
        """For each flag, on how many ranks it is set."""
        counts = torch.tensor(flags, dtype=torch.int64)
        if self.size > 1:
            distributed.all_reduce(counts, group=self.cpu_group)
        return counts.tolist()

    def all(self, flag: bool) -> bool:
        return self.count(flag) == [self.size]

    def any(self, flag: bool) -> bool:
        return self.count(flag) != [0]

    def wait(self) -> None:
        self.count(True)
