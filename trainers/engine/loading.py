"""Loads a model onto its backend, for training or inference. These are collectives: call them on every rank."""

import gc
from collections.abc import Collection
from dataclasses import replace

import torch

from halotune.dataloaders.dataset import Dataset
from halotune.models.prepare import prepare_model
from halotune.models.probe import choose_path
from halotune.models.source import ModelSource
from halotune.runtime.devices import DTYPES
from halotune.runtime.group import ensure_group
from halotune.runtime.world import World
from halotune.settings import BackendSettings
from halotune.trainers.backends.optimizers import MakeOptimizer
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine import memory
from halotune.trainers.engine.backend_choice import backend_class, bytes_per_device, choose_backend
from halotune.trainers.engine.engine import Engine
from halotune.trainers.engine.preflight import check_gradients


def with_backend[T: BackendSettings](settings: T, source: ModelSource, world: World) -> T:
    """Resolves `distributed`, and rejects a model that cannot fit."""
    is_trained = settings.mode == "train"
    footprint = memory.footprint(source, settings.optimizer if is_trained else None, DTYPES[settings.precision])
    name = choose_backend(settings, world, footprint)
    memory.check_fits_in_memory(source, bytes_per_device(name, settings, world, footprint), world.device)
    if name != "single":
        ensure_group(world)
    return replace(settings, distributed=name)  # type: ignore[arg-type]


def load_for_training(
    source: ModelSource,
    settings: BackendSettings,
    world: World,
    data: Dataset,
    make_optimizer: MakeOptimizer,
    template_tokens: Collection[int],
) -> Engine:
    backend = load_backend(source, settings, world, make_optimizer, template_tokens)
    choose_path(backend.policy.scorer, backend.score, settings.model.attention, world.all)
    backend.policy.checkpointing.enabled = settings.model.activation_checkpointing is True
    check_gradients(backend)
    return Engine(backend, memory.size_microbatches(backend, settings, data))


def load_for_scoring(source: ModelSource, settings: BackendSettings, world: World) -> Engine:
    backend = load_backend(source, settings, world)
    choose_path(backend.policy.scorer, backend.score, settings.model.attention, world.all)
    return Engine(backend, memory.size_for_scoring(backend, settings.model))


def load_backend(
    source: ModelSource,
    settings: BackendSettings,
    world: World,
    make_optimizer: MakeOptimizer | None = None,
    template_tokens: Collection[int] = (),
) -> Backend:
    """Without an optimizer, the model is frozen. The backend can then generate, with no further set-up."""
    gc.collect()  # A model's hooks refer back to it, so only the cycle collector frees a discarded model.
    torch.cuda.empty_cache()
    is_trained = make_optimizer is not None
    policy = prepare_model(
        source,
        device=world.device,
        dtype=DTYPES[settings.precision],
        seed=settings.seed,
        template_tokens=template_tokens,
        trainable=is_trained,
    )
    # A quantized reference or opponent cannot be sharded, whatever the policy is.
    name = "single" if source.settings.quantization and not is_trained else settings.distributed
    return backend_class(name, is_trained)(policy, world, settings, make_optimizer)
