"""Chooses a run's backend, and rejects combinations of settings that cannot work."""

__lazy_modules__ = ["halotune.trainers.backends.fsdp"]

from importlib.util import find_spec

from halotune.core.errors import UsageError
from halotune.runtime.devices import total_memory
from halotune.runtime.world import World
from halotune.settings import BackendSettings
from halotune.trainers.backends.ddp import DDP
from halotune.trainers.backends.fsdp import FSDP
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.memory import Footprint

# `auto` replicates the model only if that leaves this fraction of each device's memory for activations.
SPARE = 0.4

# These are elementwise and start from a zero state, so their result does not depend on the sharding.
SHARDABLE_OPTIMIZERS = ("adam", "adamw", "adamax", "radam", "adadelta", "rmsprop", "sgd")


def choose_backend(settings: BackendSettings, world: World, footprint: Footprint) -> str:
    name, obstacle = settings.distributed, _obstacle_to_sharding(settings)
    if name == "auto":
        fits = sum(footprint) * world.ranks_per_device < (1 - SPARE) * total_memory(world.device)
        must_shard = world.size > 1 and not fits and not obstacle
        wants_shards = settings.cpu_offload or settings.shard_within_node or must_shard
        name = "fsdp" if wants_shards else "ddp" if world.size > 1 else "single"
    if name == "single" and world.size > 1:
        raise UsageError(f"distributed=single, but {world.size} processes were started. Use distributed=auto.")
    if name in ("single", "ddp") and settings.cpu_offload:
        raise UsageError(f"cpu_offload needs distributed=fsdp, zero1, zero2 or zero3, not {name}.")
    if name != "fsdp" and settings.shard_within_node:
        raise UsageError(f"shard_within_node needs distributed=fsdp, not {name}.")
    if name not in ("single", "ddp") and obstacle:
        raise UsageError(f"distributed={name} cannot be used with {obstacle}. Change that, or use distributed=ddp.")
    if name.startswith("zero") and not find_spec("deepspeed"):
        raise UsageError(f"distributed={name} needs DeepSpeed: pip install deepspeed. Or use distributed=fsdp.")
    return name


def bytes_per_device(name: str, settings: BackendSettings, world: World, footprint: Footprint) -> float:
    """A lower bound on the memory that the model's state takes on one device. CPU ranks share their memory."""
    n_shards = world.local_size if settings.shard_within_node else world.size
    kept = 0.0 if settings.cpu_offload and world.device.type == "cuda" else 1 / n_shards
    n_sharded = {"zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3}.get(name, 0)
    parts = (footprint.optimizer, footprint.gradients, footprint.weights)
    return world.ranks_per_device * (kept * sum(parts[:n_sharded]) + sum(parts[n_sharded:]))


def backend_class(name: str, is_trained: bool) -> type[Backend]:
    """A model for inference has no gradients or optimizer, so it is either replicated or sharded with FSDP."""
    if name == "fsdp" or (name == "zero3" and not is_trained):
        return FSDP
    if name == "single" or not is_trained:
        return Backend
    if name == "ddp":
        return DDP
    from halotune.trainers.backends import zero

    return {"zero1": zero.Zero1, "zero2": zero.Zero2, "zero3": zero.Zero3}[name]


def _obstacle_to_sharding(settings: BackendSettings) -> str | None:
    if settings.model.quantization:
        return f"model.quantization={settings.model.quantization}, whose packed weights cannot be sharded"
    if settings.optimizer.lower() not in SHARDABLE_OPTIMIZERS:
        return f"optimizer={settings.optimizer}, whose state would depend on how the weights are sharded"
    return None
