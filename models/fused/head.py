"""From hidden states to the log-probabilities of given tokens, without ever holding all of the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from halotune.models.fused.compiling import compiled

# How many logits exist at once.
CHUNK_ELEMENTS = {"cpu": 1 << 26, "cuda": 1 << 28}


def chunked_logps(
    project: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, config: Any, n_chunks: int | None = None
) -> Tensor:
    """[scored, width] and [scored] to [scored], in fp32."""

    def score(states: Tensor, tokens: Tensor) -> Tensor:
        return picked_logps(_as_the_model_does(project(states), config), tokens)

    n_chunks = n_chunks or -(-len(targets) * config.vocab_size // CHUNK_ELEMENTS[hidden.device.type])
    *earlier, last = zip(hidden.tensor_split(n_chunks), targets.tensor_split(n_chunks), strict=True)
    # The backward pass starts with the last chunk, so that one is kept and only the others are computed again.
    parts = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    return torch.cat([*parts, score(*last)])


def picked_logps(logits: Tensor, targets: Tensor) -> Tensor:
    """[scored, vocabulary] and [scored] to [scored]. The logits may be overwritten."""
    return (_PickedInPlace if logits.dtype == torch.float32 else _PickedFromHalves).apply(logits, targets)


def _as_the_model_does(logits: Tensor, config: Any) -> Tensor:
    """The probe compares this with the model's own logits, and uses those if they differ."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    scale *= getattr(config, "lm_head_multiplier", None) or 1
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    return torch.tanh(logits / cap) * cap if cap else logits


class _PickedInPlace(torch.autograd.Function):
    """The logits become the log-probabilities and then the gradient; autograd's own would make three more such."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logps = torch.log_softmax(logits, dim=-1, out=logits.data)
        ctx.save_for_backward(logps, targets)
        return logps.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logps, targets = ctx.saved_tensors
        gradient = gradient[:, None]
        return logps.exp_().mul_(-gradient).scatter_add_(1, targets[:, None], gradient), None


class _PickedFromHalves(torch.autograd.Function):
    """For 16-bit logits. The arithmetic is fp32's, and once compiled it never writes a tensor of that."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        totals = _log_totals(logits)
        ctx.save_for_backward(logits, totals, targets[:, None])
        return (logits.gather(1, targets[:, None]) - totals)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, totals, targets = ctx.saved_tensors
        of_targets = -torch.expm1(logits.gather(1, targets) - totals) * gradient[:, None]
        return _shares(logits, totals, -gradient[:, None]).scatter_(1, targets, of_targets.to(logits.dtype)), None


@compiled
def _log_totals(logits: Tensor) -> Tensor:
    highest = logits.amax(dim=1, keepdim=True).float()
    return (logits - highest).exp_().sum(dim=1, keepdim=True).log() + highest


@compiled
def _shares(logits: Tensor, totals: Tensor, amounts: Tensor) -> Tensor:
    return (logits - totals).exp_().mul_(amounts).to(logits.dtype)
