"""LoRA and peft's other methods, all through the same code."""

__lazy_modules__ = ["peft", "peft.tuners.tuners_utils"]

import copy
import dataclasses
import re
import warnings
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer

from halotune.core import compat
from halotune.core.console import log
from halotune.core.errors import UsageError, did_you_mean, first_line
from halotune.models.quantization import import_bitsandbytes_offline
from halotune.models.source import ModelSource
from halotune.models.vocabulary import token_layers
from halotune.settings import PeftSettings

WEIGHTS = "adapter_model.safetensors"
_LORA_VARIANTS = {"dora": {"use_dora": True}, "rslora": {"use_rslora": True}}
_PEFT_NAMES = {"lora_r": ("r",), "lora_alpha": ("lora_alpha", "alpha")}


def peft_config(settings: PeftSettings) -> Any:
    """Needs no weights, so a mistake is reported before the model loads."""
    import_bitsandbytes_offline()
    name = settings.type.lower()
    classes = {kind.value.lower(): config for kind, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    config_class = classes.get("lora" if name in _LORA_VARIANTS else name)
    if config_class is None:
        choices = sorted([*classes, *_LORA_VARIANTS, "loreft"])
        hint = did_you_mean(name, choices)
        raise UsageError(f"There is no model.peft.type={name}.{hint} peft has: {', '.join(choices)}.")
    fields = {entry.name for entry in dataclasses.fields(config_class)}
    if "target_modules" not in fields:
        raise _cannot_merge(name)

    targets = settings.target_modules
    options: dict[str, Any] = {"target_modules": targets if isinstance(targets, str) else list(targets)}
    options |= _LORA_VARIANTS.get(name, {})
    for ours, theirs in _PEFT_NAMES.items():
        value = getattr(settings, ours)
        # Our defaults are LoRA's. Another method keeps its own unless the user gives one.
        if "lora_alpha" in fields or value != getattr(PeftSettings(), ours):
            options[next((key for key in theirs if key in fields), ours)] = int(value) if value % 1 == 0 else value
    options |= settings.options
    for key in options.keys() - fields:
        raise UsageError(f"model.peft.{key} is not an option of {name}.{did_you_mean(key, [*fields, *_PEFT_NAMES])}")
    try:
        return config_class(**options)
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.peft: {first_line(error)}") from None


def attach_adapter(base: Any, source: ModelSource, token_rows: list[int]) -> Any:
    import_bitsandbytes_offline()
    if source.adapter and not (source.settings.allow_pickle or (source.adapter / WEIGHTS).is_file()):
        raise UsageError(
            f"{source.adapter} has no {WEIGHTS}. If you trust its pickled weights, set model.allow_pickle=true."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns about defaults that it then corrects.
            if source.adapter:
                _check_covers_added_tokens(peft.PeftConfig.from_pretrained(str(source.adapter)), source)
                model = peft.PeftModel.from_pretrained(base, str(source.adapter), is_trainable=True, torch_device="cpu")
                _reload_in_fp32(model, source)
            else:
                config = peft_config(source.settings.peft)
                config.task_type = "SEQ_CLS" if source.head == "reward" else "CAUSAL_LM"
                _train_token_rows(config, base, token_rows)
                model = peft.get_peft_model(base, config, revision=source.revision)
                _check_targets(model, source.settings.peft)
            _try_merging(model, source)
    except (ValueError, TypeError, RuntimeError, IndexError, ImportError) as error:
        setting = f"model.load_from={source.adapter}" if source.adapter else "model.peft"
        cause = first_line(ValueError(re.sub(r"(?s)\(\n.*?\n\)", "", str(error))))  # peft prints a module's children.
        raise UsageError(f"{setting} does not fit {type(base).__name__}: {cause}") from None
    return model


def tuner_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def describe_ignored_dropout(settings: PeftSettings) -> None:
    for key, value in settings.options.items():
        if "dropout" in key and value:
            log(f"model.peft.{key} has no effect: dropout is always off, so that a run is repeatable.")


def _train_token_rows(config: Any, base: Any, rows: list[int]) -> None:
    if not rows:
        return
    layers, names = token_layers(base), {module: name for name, module in base.named_modules()}
    if hasattr(config, "trainable_token_indices"):
        is_tied = layers[0].weight is layers[-1].weight
        config.trainable_token_indices = rows if is_tied else {names[layer]: rows for layer in layers}
    else:  # Only LoRA can train single rows; the other methods train both embeddings in full.
        config.modules_to_save = [*(config.modules_to_save or []), *(names[layer] for layer in layers)]


def _reload_in_fp32(model: Any, source: ModelSource) -> None:
    """peft loads trained biases and whole modules in the base's dtype, which can round away what they learned."""
    rounded = [weight for weight in model.parameters() if weight.requires_grad and weight.element_size() < 4]
    for weight in rounded:
        weight.data = weight.data.float()
    if rounded:
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(source.adapter), device="cpu"))


def _check_targets(model: Any, settings: PeftSettings) -> None:
    adapted = model.base_model.targeted_module_names + getattr(model.base_model, "targeted_parameter_names", [])
    layers = [name for name, _ in model.named_modules()]
    # peft maps the names of experts' layers to fused parameters, so those cannot be checked by name.
    is_checked = not isinstance(settings.target_modules, str) and not any("experts" in name for name in adapted)
    for target in settings.target_modules if is_checked else ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in layers})
            raise UsageError(f"model.peft.target_modules: the model has no layer {target}.{hint}")
    config = model.active_peft_config
    try:
        dataclasses.replace(config)
    except ValueError:  # peft expands all-linear to full paths, which some methods then refuse to load.
        config.target_modules = {name.rpartition(".")[2] for name in config.target_modules}


def _check_covers_added_tokens(config: Any, source: ModelSource) -> None:
    rows = getattr(config, "trainable_token_indices", None) or []
    rows = next(iter(rows.values())) if isinstance(rows, dict) else rows
    for token in source.settings.added_tokens:
        if source.tokenizer.convert_tokens_to_ids(token) not in rows and not config.modules_to_save:
            raise UsageError(
                f"model.added_tokens: the adapter in model.load_from has no row for {token}, so it could not train. "
                "Start from that run's FINAL/ instead, with model.use_peft=true."
            )


def _try_merging(model: Any, source: ModelSource) -> None:
    """Merges a copy of one layer now, because a merge that fails after the last step would lose the run."""
    layers = tuner_layers(model)
    if not layers or not hasattr(model.base_model, "merge_and_unload"):
        raise _cannot_merge(source.adapter_type)
    try:
        compat.check_can_merge(model)
        if not source.settings.quantization:
            copy.deepcopy(min(layers, key=lambda layer: sum(weight.numel() for weight in layer.parameters()))).merge()
    except NotImplementedError:
        raise _cannot_merge(source.adapter_type) from None


def _cannot_merge(name: str | None) -> UsageError:
    return UsageError(
        f"model.peft.type={name}, as it is set here, cannot be merged into the model's weights, so there could be "
        "no FINAL/. Use a method that can, such as lora."
    )
