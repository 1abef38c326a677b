"""Samples the next token. Each row has its own random generator, so the rest of its batch does not affect it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halotune.core.errors import TrainingError
from halotune.runtime.devices import to_device

BLOCK = 256


@dataclass(frozen=True)
class Decoding:
    temperature: float
    top_p: float
    stops: Collection[int]

    def pick(self, logits: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
        """[rows, vocabulary] to [rows]."""
        highest = logits.amax(dim=1, keepdim=True).float()
        if not highest.isfinite().all():
            raise TrainingError("The model gives NaN or infinity. Its weights may be corrupt, or overflow fp16.")
        if not self.temperature:
            return logits.argmax(dim=1)
        weights = highest.new_zeros(len(logits), -(-logits.shape[1] // BLOCK) * BLOCK)
        torch.sub(logits, highest, out=weights[:, : logits.shape[1]]).div_(self.temperature).exp_()
        if self.top_p < 1:
            return _from_nucleus(weights, self.top_p * weights.sum(dim=1), generators)
        return _draw(weights, generators)


def _from_nucleus(weights: Tensor, mass: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Top-p by rejection, with no sort: if the likelier tokens hold `mass`, the draw is repeated among those."""
    tokens = _draw(weights, generators)
    likelier = weights.masked_fill_(weights <= weights.gather(1, tokens[:, None]), 0)
    if outside := (likelier.sum(dim=1) >= mass).nonzero()[:, 0].tolist():
        tokens[outside] = _from_nucleus(likelier[outside], mass[outside], [generators[row] for row in outside])
    return tokens


def _draw(weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Samples a block of tokens, then a token in it, each as argmax(weight / Exp(1)): the Gumbel-max trick.

    That takes few random numbers, and unlike a cumulative sum it is hardly ever changed by rounding in the weights.
    """
    blocks = weights.view(len(weights), -1, BLOCK)
    noise = np.stack([generator.standard_exponential(blocks.shape[1] + BLOCK) for generator in generators])
    among, within = to_device(noise, weights.device).split([blocks.shape[1], BLOCK], dim=1)
    block = (blocks.sum(dim=2) / among).argmax(dim=1)
    return block * BLOCK + (blocks[torch.arange(len(block), device=block.device), block] / within).argmax(dim=1)
