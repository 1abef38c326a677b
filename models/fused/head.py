"""Computes target tokens' log-probabilities from hidden states in chunks, so that the full logits never exist."""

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
        return picked_logps(_scale_and_cap(project(states), config), tokens)

    n_chunks = n_chunks or -(-len(targets) * config.vocab_size // CHUNK_ELEMENTS[hidden.device.type])
    *earlier, last = zip(hidden.tensor_split(n_chunks), targets.tensor_split(n_chunks), strict=True)
    # The backward pass starts with the last chunk, so that one is kept and only the others are computed again.
    parts = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    return torch.cat([*parts, score(*last)])


def picked_logps(logits: Tensor, targets: Tensor) -> Tensor:
    """[scored, vocabulary] and [scored] to [scored]. The logits may be overwritten."""
    return (_LogProbsFp32 if logits.dtype == torch.float32 else _LogProbsHalf).apply(logits, targets)


def _scale_and_cap(logits: Tensor, config: Any) -> Tensor:
    """Logit scaling and soft-capping. The probe falls back to the model's own logits if these differ from them."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    scale *= getattr(config, "lm_head_multiplier", None) or 1
    if scale != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
    return torch.tanh(logits / cap) * cap if cap else logits


class _LogProbsFp32(torch.autograd.Function):
    """Reuses the logits' buffer for the log-softmax and the gradient, where autograd would allocate three more."""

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


class _LogProbsHalf(torch.autograd.Function):
    """For 16-bit logits. It computes in fp32, and when compiled never materializes an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        logsumexp = _logsumexp(logits)
        ctx.save_for_backward(logits, logsumexp, targets[:, None])
        return (logits.gather(1, targets[:, None]) - logsumexp)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, logsumexp, targets = ctx.saved_tensors
        grad_targets = -torch.expm1(logits.gather(1, targets) - logsumexp) * gradient[:, None]
        return _scaled_softmax(logits, logsumexp, -gradient[:, None]).scatter_(
            1, targets, grad_targets.to(logits.dtype)
        ), None


@compiled
def _logsumexp(logits: Tensor) -> Tensor:
    highest = logits.amax(dim=1, keepdim=True).float()
    return (logits - highest).exp_().sum(dim=1, keepdim=True).log() + highest


@compiled
def _scaled_softmax(logits: Tensor, logsumexp: Tensor, scale: Tensor) -> Tensor:
    return (logits - logsumexp).exp_().mul_(scale).to(logits.dtype)
