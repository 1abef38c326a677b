"""LoReFT (Wu et al. 2024): low-rank edits to blocks' outputs, at a prompt's first and last few positions."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from halotune.core.console import log
from halotune.core.errors import UsageError, did_you_mean
from halotune.core.patching import patch
from halotune.models.patches import find_blocks
from halotune.models.source import LOREFT_CONFIG, ModelSource, adapter_config

WEIGHTS = "loreft.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class LoreftConfig:
    rank: int
    layers: list[int] | str = "all"
    first_positions: int = 5
    last_positions: int = 5


@dataclass
class Loreft:
    """Stored as `model.loreft`. The caller sets the flat positions to edit before each forward pass."""

    config: LoreftConfig
    positions: Tensor | None = None
    prompt_length: int | None = None  # Set during `generate`.


class Edit(nn.Module):
    """h + Rᵀ(Wh + b - Rh), where R has orthonormal rows. `weight` is W - R, so zeros give the identity."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(nn.init.orthogonal_(torch.empty(rank, width)))
        self.weight = nn.Parameter(torch.zeros(rank, width))
        self.bias = nn.Parameter(torch.zeros(rank))

    def forward(self, hidden: Tensor) -> Tensor:
        """The change to `hidden`: [positions, width] in, the same out."""
        with torch.autocast(hidden.device.type, enabled=False):
            directions = self.directions.float()
            lower = torch.linalg.cholesky_ex(directions @ directions.T).L
            rotation = torch.linalg.solve_triangular(lower, directions, upper=False)
            change = nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float()) @ rotation
        return change.to(hidden.dtype)


def loreft_config(source: ModelSource) -> LoreftConfig:
    if source.adapter:
        return LoreftConfig(**adapter_config(source.adapter)["loreft"])
    settings = source.settings
    names = [entry.name for entry in fields(LoreftConfig)]
    for key in settings.peft.options.keys() - names:
        raise UsageError(f"model.peft.{key} is not an option of loreft.{did_you_mean(key, names)}")
    config = LoreftConfig(**{"rank": settings.peft.lora_r, **settings.peft.options})
    n_layers, width = source.text_config.num_hidden_layers, source.text_config.hidden_size
    is_list = isinstance(config.layers, list) and config.layers and all(i in range(n_layers) for i in config.layers)
    if config.layers != "all" and not is_list:
        raise UsageError(f"model.peft.layers must be all, or a list of blocks from 0 to {n_layers - 1}.")
    ends = (config.first_positions, config.last_positions)
    if not all(isinstance(count, int) and count >= 0 for count in ends) or not any(ends):
        raise UsageError("model.peft.first_positions and last_positions must be whole numbers, and not both 0.")
    if config.rank not in range(1, width + 1):
        raise UsageError(f"LoReFT's rank, model.peft.lora_r, must be from 1 to the model's width, {width}.")
    if settings.added_tokens or source.head == "reward":
        raise UsageError("LoReFT cannot train a reward head, or added tokens' embeddings. Use model.peft.type=lora.")
    return config


def attach(model: Any, source: ModelSource, untrained_rows: list[int]) -> None:
    config = loreft_config(source)
    if untrained_rows:
        tokens = ", ".join(source.tokenizer.convert_ids_to_tokens(untrained_rows))
        log(f"The embeddings of {tokens} look untrained. LoReFT cannot train them, but LoRA can.")
    model.loreft = Loreft(config)
    for index, block in enumerate(find_blocks(model)):
        if isinstance(config.layers, str) or index in config.layers:
            block.loreft_edit = Edit(source.text_config.hidden_size, config.rank)
            block.register_forward_hook(partial(_edit_output, model.loreft))
    if source.adapter:
        saved = load_file(source.adapter / WEIGHTS)
        if saved.keys() != _edits(model).keys():
            raise UsageError(f"The LoReFT edits in {source.adapter} do not fit {source.base}.")
        model.load_state_dict(saved, strict=False)


def save(model: Any, source: ModelSource, folder: Path) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "peft_type": "LOREFT",
        "base_model_name_or_path": source.base,
        "revision": source.revision,
        "quantization": source.settings.quantization,
        "loreft": asdict(model.loreft.config),
    }
    (folder / LOREFT_CONFIG).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    save_file(_edits(model), folder / WEIGHTS)
    model.generation_config.save_pretrained(folder)


def edit_prompts(model: Any) -> ExitStack:
    """Until the result is closed, `generate` edits its prompt, and `forward` takes `prompt_length` (default: all)."""

    def before_forward(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        tokens = args[0] if args else kwargs["input_ids"]
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        n_cached = int(cache.get_seq_length()) if cache is not None else 0
        mask = kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            mask = tokens.new_ones(len(tokens), n_cached + tokens.shape[1])
        length = kwargs.pop("prompt_length", model.loreft.prompt_length or n_cached or tokens.shape[1])
        in_prompt = mask.bool() & (torch.arange(mask.shape[1], device=mask.device) < length)
        ordinal, config = in_prompt.cumsum(1), model.loreft.config
        is_end = (ordinal <= config.first_positions) | (ordinal > ordinal[:, -1:] - config.last_positions)
        model.loreft.positions = (in_prompt & is_end)[:, n_cached:].flatten().nonzero()[:, 0]
        return args, kwargs

    def generate(original: Callable[..., Any], inputs: Tensor | None = None, **kwargs: Any) -> Any:
        with patch(model.loreft, "prompt_length", (kwargs["input_ids"] if inputs is None else inputs).shape[1]):
            return original(inputs, **kwargs)

    undo = patch(model, "generate", partial(generate, model.generate))
    undo.enter_context(model.register_forward_pre_hook(before_forward, with_kwargs=True))
    return undo


def _edits(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.data for name, weight in model.named_parameters() if ".loreft_edit." in name}


def _edit_output(state: Loreft, block: Any, _: Any, output: Any) -> Any:
    hidden = output if isinstance(output, Tensor) else output[0]
    flat = hidden.flatten(0, 1)
    edited = flat.index_add(0, state.positions, block.loreft_edit(flat[state.positions])).view_as(hidden)  # type: ignore[arg-type]
    return edited if isinstance(output, Tensor) else type(output)([edited, *output[1:]])
