"""Loads a finished model of any kind for use outside of training."""

from typing import Any

import torch
from transformers import GenerationConfig

from halotune.models.adapters import loreft
from halotune.models.prepare import add_adapter_and_head, load_base
from halotune.models.source import find_saved
from halotune.settings import ModelSettings


def restore(location: str, trust_remote_code: bool) -> Any:
    source = find_saved(location, like=ModelSettings(name_or_path=location, trust_remote_code=trust_remote_code))
    base = load_base(source, quantize_on=torch.device("cpu") if source.settings.quantization else None)
    if source.settings.quantization:  # The same values in ordinary layers, which can be moved, cast and merged into.
        base = base.dequantize()
    model = add_adapter_and_head(base, source, seed=0, template_tokens=())
    if source.adapter and (source.adapter / "generation_config.json").exists():
        base.generation_config = GenerationConfig.from_pretrained(source.adapter)
    if source.head == "reward":
        base.config.get_text_config().pad_token_id = source.tokenizer.pad_token_id
    if source.adapter_type == "loreft":
        loreft.edit_prompts(model)
    return model.requires_grad_(False).eval()
