"""Embedding rows that start untrained: those of added tokens, and of template tokens that a base model never saw."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from halotune.models.source import ModelSource

# A token that never occurred has a row near zero, or got the same updates as every other such token.
MIN_RELATIVE_NORM = 0.05
MAX_COSINE = 0.998


@torch.no_grad()
def resize_embeddings(model: Any, source: ModelSource) -> None:
    """New rows start at the mean of the others, which leaves the model's predictions nearly as they were."""
    n_rows = len(model.get_input_embeddings().weight)
    if source.n_token_rows <= source.text_config.vocab_size:
        return
    model.resize_token_embeddings(source.n_token_rows, mean_resizing=False)
    for layer in token_layers(model):
        for weight in layer.parameters():
            weight[n_rows:] = weight[:n_rows].mean(0, dtype=torch.float32)


@torch.no_grad()
def rows_to_train(model: Any, source: ModelSource, template_tokens: Collection[int]) -> list[int]:
    """The embedding rows to train along with an adapter, which would otherwise leave them frozen."""
    added = source.tokenizer.convert_tokens_to_ids(list(source.settings.added_tokens))
    candidates = sorted(set(template_tokens))
    if model.can_generate() and not {*stop_tokens(model), source.tokenizer.eos_token_id} & {*candidates}:
        return sorted({*added, *candidates})  # None is a stop token: a base model with a chat template.
    tables = {id(layer.weight): layer.weight for layer in token_layers(model)}
    untrained = [token for table in tables.values() for token in _untrained(table, candidates)]
    return sorted({*added, *untrained})


def token_layers(model: Any) -> list[Any]:
    """The embedding, and the output head unless it is a reward model."""
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def stop_tokens(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


def _untrained(table: Tensor, candidates: list[int]) -> list[int]:
    rows = table[candidates].float()
    norms, cosines = [], []
    for part in table.split(8192):
        norms.append(part.float().norm(dim=1))
        cosines.append(normalize(rows) @ normalize(part.float()).T)
    is_small = rows.norm(dim=1) < MIN_RELATIVE_NORM * torch.cat(norms).median()
    has_duplicate = (torch.cat(cosines, dim=1) > MAX_COSINE).sum(1) > 1
    return [token for token, flag in zip(candidates, (is_small | has_duplicate).tolist(), strict=True) if flag]
