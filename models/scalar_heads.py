"""Heads with one output per position: a critic's values, and a reward model's score."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from halotune.core.errors import UsageError

REWARD_WEIGHT = "score.weight"


class ValueHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        """[positions, width] to [positions], in fp32 under any autocast."""
        return (hidden.float() * self.weight.float()).sum(-1) + self.bias.float()


@torch.no_grad()
def init_reward_head(model: Any, is_new: bool) -> None:
    """A new head is small, so that the first rewards are near 0, and the same on every rank."""
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise UsageError(f"{type(model).__name__} has no linear `score` head, so it cannot be a reward model.")
    if is_new:
        shape = model.score.weight.shape
        model.score.weight.copy_(torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.1 / shape[1] ** 0.5)
    config = model.config.get_text_config()
    config.pad_token_id = config.pad_token_id or 0  # Training does not use it, but batches are refused without one.


def choose_pad_token(model: Any, tokenizer: Any, template_tokens: Collection[int]) -> None:
    """transformers reads the reward at the last token that is not padding, so the pad token must not end a reply."""
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.added_tokens_decoder]
    pad = next((token for token in candidates if token is not None and token not in template_tokens), None)
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
    tokenizer.pad_token = None if pad is None else tokenizer.convert_ids_to_tokens(pad)
