"""Writes what a run learned: FINAL/ for plain transformers, and adapter/ for plain peft."""

import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from halotune.core import compat
from halotune.core.errors import TrainingError
from halotune.models.adapters import loreft
from halotune.models.adapters.peft_methods import tuner_layers
from halotune.models.prepare import Policy, add_adapter_and_head, load_base
from halotune.models.quantization import dequantized, quantized_layers
from halotune.models.scalar_heads import choose_pad_token
from halotune.models.source import BASE_FINGERPRINT, BASE_QUANTIZATION, VALUE_HEAD, ModelSource, fingerprint_of
from halotune.models.vocabulary import stop_tokens, token_layers
from halotune.runtime.devices import DTYPES, free_memory

# With save_dtype=auto, rounding may add an error of at most this share of the change in the weights.
MAX_ROUNDING_ERROR = 0.05
_QUANTIZED = {
    "4bit": "It was trained on 4-bit weights (bitsandbytes' NF4, with double quantization)",
    "8bit": "It was trained on 8-bit weights (bitsandbytes' int8)",
}

Spill = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Saved:
    changed_parameters: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Exporter:
    """Reloads the starting model on the CPU and copies the trained tensors into it, whatever the back end."""

    source: ModelSource
    seed: int
    template: str
    template_tokens: Collection[int]
    end_of_turn: int | None
    save_dtype: str

    def write(self, policy: Policy, trained: Iterable[tuple[str, Tensor]], folder: Path) -> Saved:
        saved = self._write(policy, trained, folder)
        mode = folder.stat().st_mode & 0o666
        for path in folder.rglob("*.safetensors"):  # safetensors makes them owner-only, whatever the umask.
            with suppress(PermissionError):  # Some mounted file systems have no modes.
                path.chmod(mode)
        return saved

    @torch.no_grad()
    def _write(self, policy: Policy, trained: Iterable[tuple[str, Tensor]], folder: Path) -> Saved:
        base = load_base(self.source)
        stored_dtype = base.dtype
        start = {name: weight.data for name, weight in base.named_parameters(remove_duplicate=False)}
        model = add_adapter_and_head(base, self.source, self.seed, self.template_tokens)
        if self.source.head == "reward":
            choose_pad_token(base, self.source.tokenizer, self.template_tokens)
        else:
            self._set_stop_tokens(base)
        with TemporaryDirectory(dir=folder) as scratch:
            spill = _spiller(Path(scratch))
            tensors = dict(model.named_buffers()) | dict(model.named_parameters())
            for name, tensor in trained:
                tensors[name].data = spill(tensor.cpu())
                _check_finite(name, tensors[name])

            changed = None
            if policy.adapter_at_start is not None:
                changed = _count_changes((tensors[name], old) for name, old in policy.adapter_at_start.items())
            if self.source.head == "values":
                # It goes beside FINAL/, since servers take every safetensors file in there for weights.
                save_file(base.value_head.state_dict(), folder / VALUE_HEAD)
                del base.value_head
            if self.source.adapter_type == "loreft":
                loreft.save(base, self.source, self._adapter_folder(folder / "FINAL"))
                return Saved(changed or 0, torch.float32)
            if self.source.adapter_type:
                self._save_adapter(model, self._adapter_folder(folder / "adapter"))
                start |= _dequantize_into(model, policy.model, spill)
                base = _merged(model, spill)
            saved = self._save_full(base, start, stored_dtype, spill, folder / "FINAL")
        return Saved(changed or saved.changed_parameters, saved.dtype)

    def _save_full(
        self, model: Any, start: dict[str, Tensor], stored: torch.dtype, spill: Spill, folder: Path
    ) -> Saved:
        pairs = [(weight, start[name]) for name, weight in model.named_parameters() if name in start]
        dtype = DTYPES.get(self.save_dtype) or _auto_dtype(pairs, stored)
        changed = _count_changes((new.to(dtype), old.to(dtype)) for new, old in pairs)
        for name, weight in model.named_parameters():
            _check_finite(name, weight)
            # A few models store some weights in fp32 on purpose.
            is_exempt = dtype == stored and name in start and start[name].dtype == torch.float32
            if weight.is_floating_point() and weight.dtype != dtype and (not is_exempt or self.source.adapter_type):
                weight.data = spill(_rounded(name, weight.data, dtype))
        model.config.dtype = dtype
        model.save_pretrained(self._with_tokenizer(folder), max_shard_size="5GB")
        return Saved(changed, dtype)

    def _save_adapter(self, model: Any, folder: Path) -> None:
        model.active_peft_config.base_model_name_or_path = self.source.base
        was_resized = model.get_base_model().config.get_text_config().vocab_size != self.source.text_config.vocab_size
        with warnings.catch_warnings(action="ignore"):
            model.save_pretrained(str(folder), save_embedding_layers=was_resized)
        if bits := self.source.settings.quantization:  # peft's own configuration has no place for it.
            (folder / BASE_QUANTIZATION).write_text(f"{bits}\n")
        (folder / "README.md").write_text(_adapter_card(self.source), encoding="utf-8")

    def _adapter_folder(self, folder: Path) -> Path:
        """Adds the tokenizer and the base's fingerprint, since the base's folder may later hold other weights."""
        self._with_tokenizer(folder)
        if Path(self.source.base).is_dir():
            (folder / BASE_FINGERPRINT).write_text(fingerprint_of(Path(self.source.base)) + "\n")
        return folder

    def _with_tokenizer(self, folder: Path) -> Path:
        self.source.tokenizer.chat_template = self.template
        self.source.tokenizer.save_pretrained(folder)
        return folder

    def _set_stop_tokens(self, model: Any) -> None:
        stops = [*stop_tokens(model), self.source.tokenizer.eos_token_id, self.end_of_turn]
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # Many published configs contradict themselves, and transformers refuses to save those.
            model.generation_config = GenerationConfig(bos_token_id=model.generation_config.bos_token_id)
        model.generation_config.eos_token_id = list(dict.fromkeys(token for token in stops if token is not None))
        compat.keep_generation_config(model)


def _adapter_card(source: ModelSource) -> str:
    """adapter/README.md. It is shared with the adapter, so it holds no absolute path."""
    base = Path(source.base)
    task = "text-classification" if source.head == "reward" else "text-generation"
    header = {"library_name": "peft", "pipeline_tag": task, "tags": ["halotune", source.adapter_type]}
    if base.is_absolute():
        name = "/".join(base.parts[-2:]) if base.name == "FINAL" else base.name
    else:
        name = header["base_model"] = source.base
    name = " ".join(name.replace("`", " ").split())
    bits = source.settings.quantization
    quantized = f" {_QUANTIZED[bits]}, so quantize the base in the same way." if bits else ""
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# An adapter for `{name}`\n\n"
        f"halotune trained it, with peft's `{source.adapter_type}` method. The tokenizer and chat template that it was "
        "trained with are in this folder. The model card in the run's `FINAL/` gives the data and the metrics.\n\n"
        "Load it with `halotune.load(path)`, or onto its base with `peft.PeftModel.from_pretrained(base, path)`."
        f"{quantized}\n"
    )


def _check_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise TrainingError(f"{name} has NaN or infinite values, so no model is saved. The run has diverged. Lower lr.")


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = weight.to(dtype)
    if not rounded.isfinite().all():
        raise TrainingError(
            f"{name} reaches {weight.abs().max():.3g}, and {str(dtype).removeprefix('torch.')} holds at most "
            f"{torch.finfo(dtype).max:.3g}, so no model is saved. Weights that large mean that the run has diverged: "
            "lower lr. If the model began with them, use save_dtype=auto."
        )
    return rounded


def _count_changes(pairs: Iterable[tuple[Tensor, Tensor]]) -> int:
    changed = sum(int(torch.count_nonzero(new != old)) for new, old in pairs)
    if not changed:
        raise TrainingError(
            "The weights did not change: as saved, the model would be the one that the run started from. "
            "Raise lr. If save_dtype is set to 16 bits, use save_dtype=auto, since rounding erases small updates."
        )
    return changed


def _auto_dtype(pairs: list[tuple[Any, Tensor]], stored: torch.dtype) -> torch.dtype:
    if stored == torch.float32:
        return stored
    learned = lost = 0.0
    for new, old in pairs:
        if new.data_ptr() != old.data_ptr():
            learned += torch.dist(new.float(), old.float()).item() ** 2
            lost += torch.dist(new.float(), new.to(stored).float()).item() ** 2
    return stored if lost <= MAX_ROUNDING_ERROR**2 * learned else torch.float32


def _dequantize_into(model: Any, quantized: nn.Module, spill: Spill) -> dict[str, Tensor]:
    """The adapter was trained against the quantized weights, so those are what it is merged into."""
    weights = {}
    for name, layer in quantized_layers(quantized).items():
        target = model.get_submodule(name)
        weight = dequantized(layer).cpu()
        target.weight.data = spill(weight.T.contiguous() if isinstance(target, Conv1D) else weight)
        weights[f"{name.removeprefix('base_model.model.').removesuffix('.base_layer')}.weight"] = target.weight.data
    return weights


def _merged(model: Any, spill: Spill) -> Any:
    """Merges in fp32 and on copies: peft merges in place, in the weight's own dtype."""
    layers = token_layers(model.get_base_model())
    if len(layers) == 2 and any(layer in tuner_layers(model) for layer in layers):
        # If the embedding and the head are tied, an adapter on one must not reach the other.
        head = layers[1].get_base_layer() if layers[1] in tuner_layers(model) else layers[1]
        if isinstance(head, nn.Linear):
            head.weight = nn.Parameter(head.weight.data)
    weights = {id(weight): weight for layer in tuner_layers(model) for weight in layer.get_base_layer().parameters()}
    for weight in weights.values():
        weight.data = spill(weight.data.to(torch.float32, copy=True))
    with warnings.catch_warnings(action="ignore"):
        merged = model.merge_and_unload()
    if len({layer.weight.data_ptr() for layer in token_layers(merged)}) > 1:
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged


def _spiller(scratch: Path) -> Spill:
    """When memory runs low, tensors move to memory-mapped files, so that a model larger than memory can be saved."""
    cpu, numbers = torch.device("cpu"), count()
    reserve = free_memory(cpu) // 3

    def spill(tensor: Tensor) -> Tensor:
        if free_memory(cpu) >= reserve:
            return tensor
        path = str(scratch / str(next(numbers)))
        mapped = torch.from_file(path, shared=True, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape).copy_(tensor)

    return spill
