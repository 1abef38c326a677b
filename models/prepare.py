"""Loads a model and makes it ready to train. No other code decides which weights are trainable."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from halotune.core.errors import TrainingError, UsageError
from halotune.models import quantization
from halotune.models.adapters import loreft
from halotune.models.adapters.peft_methods import attach_adapter
from halotune.models.patches import Checkpointing, find_blocks
from halotune.models.scalar_heads import REWARD_WEIGHT, ValueHead, init_reward_head
from halotune.models.scorer import Scorer
from halotune.models.source import ModelSource, loading, safe_loading
from halotune.models.vocabulary import resize_embeddings, rows_to_train


@dataclass(frozen=True)
class Policy:
    """A prepared model. Its weights are still as stored; a back end then casts, moves and shards them."""

    scorer: Scorer
    blocks: list[nn.Module]
    checkpointing: Checkpointing
    n_trainable: int
    adapter_at_start: dict[str, Tensor] | None
    """The adapter's initial weights. None for full training, whose initial weights are on disk."""

    @property
    def model(self) -> Any:
        return self.scorer.model

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}


def prepare_model(
    source: ModelSource,
    *,
    device: torch.device,
    dtype: torch.dtype,
    seed: int = 0,
    template_tokens: Collection[int] = (),
    trainable: bool = True,
) -> Policy:
    """In this order: load and quantize, add tokens, attach the adapter, turn dropout off, patch the forwards."""
    base = load_base(source, quantize_on=device if source.settings.quantization else None, dtype=dtype)
    model = add_adapter_and_head(base, source, seed, template_tokens)
    if not trainable:
        model.requires_grad_(False)
    elif not any(weight.requires_grad for weight in model.parameters()):
        raise TrainingError(
            "No parameter is trainable: every weight is frozen, so the loss would have no gradient. "
            "Check model.peft.target_modules, or train every weight with model.use_peft=false."
        )
    # Evaluation mode turns off every kind of dropout and jitter, which would make a row's score random.
    model.eval()
    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    start = {name: weight.to("cpu", copy=True) for name, weight in trained.items()} if source.adapter_type else None
    n_trainable = sum(weight.numel() for weight in trained.values())
    scorer = Scorer(model, base, dtype, source.settings.fused_ops)
    return Policy(scorer, find_blocks(base), scorer.patches.checkpointing, n_trainable, start)


def load_base(source: ModelSource, quantize_on: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """Unless quantized, the weights stay memory-mapped, so that all ranks on a node share one copy."""
    options = quantization.loading_options(source.settings.quantization, quantize_on, dtype) if quantize_on else {}
    options |= safe_loading(source.settings) | ({"num_labels": 1} if source.head == "reward" else {})
    with loading(source.base):
        model, report = _auto_class(source).from_pretrained(
            source.base, revision=source.revision, dtype="auto", output_loading_info=True, **options
        )
    if source.head == "reward":
        init_reward_head(model, is_new=REWARD_WEIGHT in report["missing_keys"])
    if missing := sorted(set(report["missing_keys"]) - {REWARD_WEIGHT}):
        raise UsageError(
            f"{source.base} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, "
            "which would be random. Name a complete causal language model."
        )
    resize_embeddings(model, source)
    return model


def add_adapter_and_head(base: Any, source: ModelSource, seed: int, template_tokens: Collection[int]) -> Any:
    """Attaches the adapter and the value head. A seed gives the same weights on every rank and at export."""
    model = base
    if source.adapter_type:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            token_rows = rows_to_train(base, source, template_tokens)
            if source.adapter_type == "loreft":
                loreft.attach(base.requires_grad_(False), source, token_rows)
            else:
                model = attach_adapter(base, source, token_rows)
    if source.head == "values":
        base.value_head = ValueHead(base.get_output_embeddings().weight.shape[1])
        if source.critic:
            with loading(str(source.critic)):
                base.value_head.load_state_dict(load_file(source.critic))
    return model


def try_adapter(source: ModelSource) -> None:
    """Attaches the adapter to a model on the meta device, to raise the errors that training would."""
    config = deepcopy(source.config)
    config.num_labels = 1
    with torch.device("meta"):
        with loading(source.base):
            base = _auto_class(source).from_config(config, trust_remote_code=source.settings.trust_remote_code)
        resize_embeddings(base, source)
        try:
            attach_adapter(base, source, source.tokenizer.convert_tokens_to_ids(list(source.settings.added_tokens)))
        except UsageError as error:
            if "meta tensor" not in str(error.__context__).lower():  # A few methods read the weights' values.
                raise


def _auto_class(source: ModelSource) -> Any:
    return AutoModelForSequenceClassification if source.head == "reward" else AutoModelForCausalLM


def require_input_gradients(base: Any) -> None:
    """For a back end that detects the end of a block's backward pass by the gradient of the block's input."""

    def require(_module: nn.Module, _inputs: Any, embedded: Tensor) -> None:
        if torch.is_grad_enabled():
            embedded.requires_grad_()

    base.get_input_embeddings().register_forward_hook(require)


def place(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Moves and casts a module's weights: trainable ones to fp32, so that no update is rounded away."""
    for weight in module.parameters():
        is_sharded = type(weight) is not nn.Parameter or hasattr(weight, "ds_id")
        if weight.is_floating_point() and not is_sharded:
            is_small = weight.ndim < 2  # Norms and biases cost nothing to keep exact.
            weight.data = weight.data.to(device, torch.float32 if weight.requires_grad or is_small else dtype)
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, buffer.to(device))
