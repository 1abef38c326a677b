"""A run's identity: the settings and content digests that determine its result. It also names the run."""

import inspect
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import xxhash

from halotune.core.errors import UsageError
from halotune.core.user_code import import_object, source_of
from halotune.dataloaders.prompts import Prompt
from halotune.dataloaders.readers.locations import is_loader
from halotune.models.source import ModelSource
from halotune.runs.settings import Settings
from halotune.settings import dotted, is_among
from halotune.storage.run_folder import RunFolder


def as_dict(settings: Settings) -> dict[str, Any]:
    values = asdict(settings)
    kind = type(settings.loss)
    is_importable = "." in kind.__module__  # Otherwise it is a user's single file.
    target = f"{kind.__module__}.{kind.__name__}" if is_importable else f"{inspect.getfile(kind)}:{kind.__name__}"
    values["loss"] = {"name": settings.loss.name, "_target_": target, **values["loss"]}
    values["model"]["peft"] |= values["model"]["peft"].pop("options")
    return json.loads(json.dumps(values))


def identity_of(
    settings: Settings, source: ModelSource, reference: ModelSource | None, data: str, template: str
) -> dict[str, Any]:
    """`settings` are resolved, and `data` is a digest of the examples."""
    excluded = ["loss._target_", *_excluded_settings(settings, settings.follows_evaluation)]
    values = dotted(as_dict(settings))
    return {name: values[name] for name in values if not is_among(name, excluded)} | {
        "the data": data,
        "the model's weights": source.fingerprint(),
        "the reference's weights": reference and reference.fingerprint(),
        "the user's code": digest(_user_code(settings)),
        "the template": digest(template),
        "the tokenizer": digest(source.tokenizer.get_vocab()),
    }


def _excluded_settings(group: Any, follows_evaluation: bool, prefix: str = "") -> Iterator[str]:
    """The dotted names of the settings that their `identity` rule excludes."""
    for entry in fields(group):
        value, rule = getattr(group, entry.name), entry.metadata.get("identity")
        default = entry.default if entry.default_factory is MISSING else entry.default_factory()
        if {"never": True, "if_set": value == default, "if_eval": not follows_evaluation}.get(str(rule)):
            yield prefix + entry.name
        elif is_dataclass(value):
            yield from _excluded_settings(value, follows_evaluation, f"{prefix}{entry.name}.")


def sampling_identity(settings: Settings, prompts: Sequence[Prompt]) -> dict[str, Any]:
    """What determines the sampled replies, besides the model."""
    names = ("seed", "n_samples", "max_new_tokens", "top_p", "template_args", "server.model", "server.options")
    return {name: value for name, value in dotted(as_dict(settings)).items() if is_among(name, names)} | {
        "temperature": settings.sampling_temperature,
        "the prompts": digest([prompt.key for prompt in prompts]),
    }


def inputs_of(settings: Settings) -> list[Path]:
    """The files and folders that the settings name."""
    model, labeler = settings.model, settings.labeler
    data = (*settings.datasets, *(settings.test_datasets or ()))
    models = (model.name_or_path, model.load_from, model.reference, model.tokenizer_name_or_path, settings.opponent)
    items = filter(None, (*data, *models, settings.template, labeler.reward_model, labeler.function))
    # An item may be NAME@FOLDER, or FILE.py:NAME.
    names = (name for item in items for name in (item, item.partition("@")[2], item.rpartition(":")[0]))
    return [Path(name) for name in map(os.path.expanduser, names) if os.path.exists(name)]


def check_starting_model(run: RunFolder, source: ModelSource) -> None:
    if source.fingerprint() != run.record()["identity"]["the model's weights"]:
        raise UsageError(f"{source.base} has changed since the run in {run.path} started from it. Restore that model.")


def derived_name(settings: Settings, model: str, identity: dict[str, Any]) -> str:
    """`model` is a config name, a Hub id or a folder."""
    path = Path(model)
    model = (path.parent if path.name in ("FINAL", "adapter") else path).name
    parts = [settings.mode * (settings.mode != "train"), settings.loss.name, model[:60], digest(identity)[:8]]
    return re.sub(r"[^\w.-]+", "_", "-".join(filter(None, parts)))


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _user_code(settings: Settings) -> list[str]:
    datasets = (*settings.datasets, *(settings.test_datasets or ()))
    used = [*(import_object(item, "datasets") for item in datasets if is_loader(item)), type(settings.loss)]
    return [source_of(code) for code in used if not code.__module__.startswith("halotune.")]
