"""Resolves settings that depend on the machine, date or working directory, so that config.yaml reproduces the run."""

from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from halotune.dataloaders.readers.public import BUILT_IN
from halotune.models.preprocessor import Preprocessor
from halotune.runs.settings import Settings
from halotune.runtime.devices import fastest_precision
from halotune.storage.run_folder import RunFolder

_MODEL_PATHS = ("name_or_path", "tokenizer_name_or_path", "load_from", "reference")


def resolved(settings: Settings, preprocessor: Preprocessor, device: torch.device) -> Settings:
    model = replace(
        preprocessor.source.settings,
        max_length=preprocessor.limits.max_length,
        max_prompt_length=preprocessor.limits.max_prompt_length,
    )
    precision = fastest_precision(device) if settings.precision == "auto" else settings.precision
    return with_absolute_paths(replace(settings, model=model, precision=precision))


def other_start_date(settings: Settings, preprocessor: Preprocessor, folder: RunFolder) -> date | None:
    """The day that the run started, if the template prints the date and that was not today."""
    started = date.fromisoformat(folder.record().get("started", preprocessor.today.isoformat()))
    is_dated = "strftime_now" in preprocessor.encoder.template.source
    return started if is_dated and started != preprocessor.today and not settings.overwrite else None


def with_absolute_paths(settings: Settings) -> Settings:
    """Leaves Hub ids unchanged, and built-in names too, even if a file of that name exists."""
    model, labeler, tests = settings.model, settings.labeler, settings.test_datasets
    return replace(
        settings,
        model=replace(model, **{name: _absolute(getattr(model, name)) for name in _MODEL_PATHS}),
        datasets=tuple(map(absolute_dataset, settings.datasets)),
        test_datasets=tests and tuple(map(absolute_dataset, tests)),
        template=_absolute(settings.template, "auto", "chat", "plain"),
        labeler=replace(labeler, reward_model=_absolute(labeler.reward_model), function=_function(labeler.function)),
        opponent=_absolute(settings.opponent, "data"),
    )


def absolute_dataset(item: str) -> str:
    name, _, copy = item.partition("@")
    if name in BUILT_IN and copy and Path(copy).expanduser().is_dir():
        return f"{name}@{_absolute(copy)}"
    return _function(_absolute(item, "sample", *BUILT_IN))


def _function(path: Any) -> Any:
    """Makes the file in FILE.py:NAME absolute."""
    file, _, name = (path or "").rpartition(":")
    return f"{_absolute(file)}:{name}" if file.endswith(".py") else path


def _absolute(location: Any, *names: str) -> Any:
    if not location or location in names or not (path := Path(location).expanduser()).exists():
        return location
    # A file's symlink is not followed: its suffix gives the format, and in the Hub's cache the target has none.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
