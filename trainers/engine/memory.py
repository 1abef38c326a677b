"""Fits a run into the device's memory: before the weights load, before step 1, and when a step runs out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from halotune.core.console import gigabytes, log
from halotune.core.errors import TrainingError, UsageError
from halotune.dataloaders.dataset import Dataset
from halotune.models.fused.head import CHUNK_ELEMENTS
from halotune.models.probe import sample_rows
from halotune.models.source import ModelSource, loading
from halotune.runtime.devices import free_memory, is_out_of_memory, total_memory
from halotune.settings import BackendSettings, ModelSettings
from halotune.trainers.backends.optimizers import is_8bit
from halotune.trainers.backends.single import Backend
from halotune.trainers.engine.engine import Engine, Rows

# Tokens times the model's width, beyond which a larger micro-batch is no faster, and the bounds on those tokens.
BUSY = {"cpu": (1 << 19, 256, 4096), "cuda": (1 << 25, 4096, 32768)}
# What the allocator and the backward pass's temporaries take is not counted, so only this share is planned for.
USABLE = 0.75

_WAYS_OUT = "an adapter (model.use_peft=true), on a 4-bit model (model.quantization=4bit)"


@dataclass(frozen=True)
class Footprint:
    """Bytes, for the whole model on one device."""

    weights: float
    gradients: float
    optimizer: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer


def footprint(source: ModelSource, optimizer: str | None, dtype: torch.dtype) -> Footprint:
    """Worked out from the model's configuration. An adapter's own weights are too few to count."""
    with loading(source.base), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            deepcopy(source.config), trust_remote_code=source.settings.trust_remote_code
        )
    count = sum(weight.numel() for weight in model.parameters())
    if source.adapter_type or optimizer is None:
        return Footprint(count * {"4bit": 0.55, "8bit": 1, None: dtype.itemsize}[source.settings.quantization], 0, 0)
    return Footprint(4 * count, 4 * count, optimizer_bytes(optimizer) * count)


def optimizer_bytes(name: str) -> int:
    """For each trained weight."""
    return 2 if is_8bit(name) else {"sgd": 0, "adafactor": 0, "rmsprop": 4, "adagrad": 4}.get(name.lower(), 8)


def refuse_what_cannot_fit(source: ModelSource, needed: float, device: torch.device) -> None:
    if needed > total_memory(device):
        lighter = "model.quantization=4bit" if source.adapter_type else _WAYS_OUT
        ways_out = [] if source.settings.quantization == "4bit" else [lighter]
        ways_out += ["more GPUs with distributed=fsdp", "a smaller model, such as model=smollm135m"]
        raise UsageError(
            f"{source.settings.name_or_path or source.base} needs {gigabytes(needed)} for its weights, gradients and "
            f"optimizer, and this {'GPU' if device.type == 'cuda' else 'machine'} has {gigabytes(total_memory(device))}"
            f". Use {'; or '.join(ways_out)}."
        )


def size_microbatches(backend: Backend, run: BackendSettings, data: Dataset) -> int:
    """Returns the tokens of a micro-batch, and turns checkpointing on if it is wanted. Every process must enter."""
    settings, world, checkpointing = run.model, backend.world, backend.policy.checkpointing
    longest = int(np.minimum(data.corpus.rows["uncut_length"][data.plan.examples], settings.max_length).sum(1).max())
    n_held = 0 if run.cpu_offload else backend.policy.n_trainable / backend.n_shards
    still_to_allocate = n_held * (4 + optimizer_bytes(run.optimizer) + 2 * (run.precision != "fp32"))
    width, n_blocks = _width(backend), max(1, len(backend.policy.blocks))
    head = 6 * CHUNK_ELEMENTS[world.device.type]
    room = min(world.gather(USABLE * (free_memory(world.device) / world.sharing - still_to_allocate - head)))
    checkpointing.enabled = False
    per_token = max(world.gather(_activation_bytes_per_token(backend)))

    wanted = settings.activation_checkpointing
    checkpointing.enabled = longest * per_token > room if wanted == "auto" else wanted
    if checkpointing.enabled:
        per_token = 4 * width * n_blocks + 2 * per_token / n_blocks
    tokens = size_for_scoring(backend, settings)
    return int(min(tokens, max(64, room / per_token))) if settings.tokens_per_microbatch == "auto" else tokens


def size_for_scoring(backend: Backend, settings: ModelSettings) -> int:
    """A pass without gradients keeps no activations, so memory hardly limits it."""
    if settings.tokens_per_microbatch != "auto":
        return settings.tokens_per_microbatch
    busy, least, most = BUSY[backend.world.device.type]
    return min(max(busy // _width(backend), least), most)


def _width(backend: Backend) -> int:
    return getattr(backend.policy.scorer.config, "hidden_size", 1024)


@dataclass(frozen=True)
class OutOfMemoryRetry:
    """Repeats a pass that ran out of memory with smaller micro-batches, which gives the same result."""

    engine: Engine
    may_checkpoint: bool = False

    def score(self, rows: Rows) -> Tensor:
        return self(lambda: self.engine.score(rows))

    def __call__[T](self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside of the handler, whose traceback keeps the failed pass's tensors alive.
            self._make_room()

    def _make_room(self) -> None:
        engine, backend = self.engine, self.engine.backend
        checkpointing = backend.policy.checkpointing
        if backend.world.size > 1:  # The other processes are inside a collective, and cannot go back.
            raise out_of_memory(
                f"model.tokens_per_microbatch below {engine.tokens_per_microbatch}", checkpointing.enabled
            )
        if backend.weights:
            backend.discard_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        n_tokens = engine.packer.cost([row for item in engine.latest for row in item])
        if len(engine.latest) > 1 and n_tokens <= engine.tokens_per_microbatch:
            engine.tokens_per_microbatch = max(1, n_tokens // 2)
            log(f"Out of memory. Trying again with {engine.tokens_per_microbatch} tokens a micro-batch.")
        elif self.may_checkpoint and not checkpointing.enabled:
            checkpointing.enabled = True
            log("Out of memory. Trying again with activation checkpointing.")
        else:
            longest = max(len(sequence) for item in engine.latest for row in item for sequence in row)
            raise out_of_memory(f"model.max_length below {longest}", checkpointing.enabled)


def out_of_memory(first_way_out: str, is_checkpointing: bool) -> TrainingError:
    checkpointing = "" if is_checkpointing else "model.activation_checkpointing=true, "
    return TrainingError(
        f"Out of memory. What would fit: {checkpointing}{first_way_out}, optimizer=AdamW8bit, or {_WAYS_OUT}."
    )


def _activation_bytes_per_token(backend: Backend) -> float:
    """Measured on the real model, from what a small pass keeps for its backward pass."""
    scorer = backend.policy.scorer
    batch = scorer.packer().pack(sample_rows(scorer.config.vocab_size))
    with _saved_for_backward(backend) as saved, backend.microbatch(is_last=True):
        backend.backward(backend.score(batch).mean())
    backend.discard_gradients()
    return max(1.0, sum(saved.values()) / batch.input_ids.size)


@contextmanager
def _saved_for_backward(backend: Backend) -> Iterator[dict[int, int]]:
    """Bytes by storage, leaving out weights, their 16-bit copies and the logits, none of which grow with the tokens."""
    scorer = backend.policy.scorer
    shapes = {tuple(sorted(getattr(weight, "ds_shape", weight.shape))) for weight in scorer.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        is_logits = tensor.shape[-1:] == (scorer.config.vocab_size,) and not scorer.path.own_logits
        if tuple(sorted(tensor.shape)) not in shapes and not is_logits:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved
