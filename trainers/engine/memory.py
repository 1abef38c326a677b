"""Fits a run into the device's memory: before the weights load, before step 1, and when a step runs out."""

import gc
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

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

# The tokens * hidden size beyond which a larger micro-batch is no faster, then the minimum and maximum tokens.
SATURATION = {"cpu": (1 << 19, 256, 4096), "cuda": (1 << 25, 4096, 32768)}
# The allocator's overhead and the backward pass's temporaries are not measured, so plan for this fraction only.
USABLE = 0.75

_USE_QLORA = "an adapter (model.use_peft=true), on a 4-bit model (model.quantization=4bit)"


class Footprint(NamedTuple):
    """Bytes, for the whole model on one device."""

    weights: float
    gradients: float
    optimizer: float


def footprint(source: ModelSource, optimizer: str | None, dtype: torch.dtype) -> Footprint:
    """Estimated from the model's config. An adapter's own weights are negligible."""
    with loading(source.base), torch.device("meta"):
        config, trust = deepcopy(source.config), source.settings.trust_remote_code
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust)
    count = sum(weight.numel() for weight in model.parameters())
    if source.adapter_type or optimizer is None:
        return Footprint(count * {"4bit": 0.55, "8bit": 1, None: dtype.itemsize}[source.settings.quantization], 0, 0)
    return Footprint(4 * count, 4 * count, optimizer_bytes(optimizer) * count)


def optimizer_bytes(name: str) -> int:
    """Per trainable parameter."""
    return 2 if is_8bit(name) else {"sgd": 0, "adafactor": 0, "rmsprop": 4, "adagrad": 4}.get(name.lower(), 8)


def check_fits_in_memory(source: ModelSource, needed: float, device: torch.device) -> None:
    if needed > total_memory(device):
        lighter = "model.quantization=4bit" if source.adapter_type else _USE_QLORA
        fixes = [] if source.settings.quantization == "4bit" else [lighter]
        fixes += ["more GPUs with distributed=fsdp", "a smaller model, such as model=smollm135m"]
        raise UsageError(
            f"{source.settings.name_or_path or source.base} needs {gigabytes(needed)} for its weights, gradients and "
            f"optimizer, and this {'GPU' if device.type == 'cuda' else 'machine'} has {gigabytes(total_memory(device))}"
            f". Use {'; or '.join(fixes)}."
        )


def size_microbatches(backend: Backend, run: BackendSettings, data: Dataset) -> int:
    """Returns the tokens per micro-batch, and sets activation checkpointing. It is a collective."""
    settings, world, checkpointing = run.model, backend.world, backend.policy.checkpointing
    longest = int(np.minimum(data.corpus.rows["uncut_length"][data.sampler.examples], settings.max_length).sum(1).max())
    n_held = 0 if run.cpu_offload else backend.policy.n_trainable / backend.n_shards
    still_to_allocate = n_held * (4 + optimizer_bytes(run.optimizer) + 2 * (run.precision != "fp32"))
    width, n_blocks = _hidden_size(backend), max(1, len(backend.policy.blocks))
    head = 6 * CHUNK_ELEMENTS[world.device.type]
    available = min(
        world.gather(USABLE * (free_memory(world.device) / world.ranks_per_device - still_to_allocate - head))
    )
    checkpointing.enabled = False
    per_token = max(world.gather(_activation_bytes_per_token(backend)))

    wanted = settings.activation_checkpointing
    checkpointing.enabled = longest * per_token > available if wanted == "auto" else wanted
    if checkpointing.enabled:
        per_token = 4 * width * n_blocks + 2 * per_token / n_blocks
    tokens = size_for_scoring(backend, settings)
    return int(min(tokens, max(64, available / per_token))) if settings.tokens_per_microbatch == "auto" else tokens


def size_for_scoring(backend: Backend, settings: ModelSettings) -> int:
    """A pass without gradients keeps no activations, so memory hardly limits it."""
    if settings.tokens_per_microbatch != "auto":
        return settings.tokens_per_microbatch
    elements, least, most = SATURATION[backend.world.device.type]
    return min(max(elements // _hidden_size(backend), least), most)


def _hidden_size(backend: Backend) -> int:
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
            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            self._reduce_memory()

    def _reduce_memory(self) -> None:
        engine, backend = self.engine, self.engine.backend
        checkpointing = backend.policy.checkpointing
        if backend.world.size > 1:  # The other ranks are inside a collective, and cannot retry.
            fix = f"model.tokens_per_microbatch below {engine.tokens_per_microbatch}"
            raise out_of_memory(fix, checkpointing.enabled)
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


def out_of_memory(first_fix: str, is_checkpointing: bool) -> TrainingError:
    fixes = first_fix if is_checkpointing else f"model.activation_checkpointing=true, {first_fix}"
    return TrainingError(f"Out of memory. What would fit: {fixes}, optimizer=AdamW8bit, or {_USE_QLORA}.")


def _activation_bytes_per_token(backend: Backend) -> float:
    """Measures what a small pass saves for backward, except weights, their 16-bit copies and the chunked logits."""
    scorer = backend.policy.scorer
    batch = scorer.packer().pack(sample_rows(scorer.config.vocab_size))
    shapes = {tuple(sorted(getattr(weight, "ds_shape", weight.shape))) for weight in scorer.parameters()}
    bytes_by_storage: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        is_logits = tensor.shape[-1:] == (scorer.config.vocab_size,) and not scorer.path.own_logits
        if tuple(sorted(tensor.shape)) not in shapes and not is_logits:
            bytes_by_storage[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor), backend.microbatch(is_last=True):
        backend.backward(backend.score(batch).mean())
    backend.discard_gradients()
    return max(1.0, sum(bytes_by_storage.values()) / batch.input_ids.size)
