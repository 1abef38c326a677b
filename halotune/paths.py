"""Makes the paths in the settings absolute, so that config.yaml means the same from any working directory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from halotune.dataloaders.public import BUILT_IN
from halotune.settings import Settings

_MODEL_PLACES = ("name_or_path", "tokenizer_name_or_path", "load_from", "reference")


def with_absolute_paths(settings: Settings) -> Settings:
    """A Hub id stays as it is, and so does a built-in name, even beside a file of that name."""
    model, labeler, tests = settings.model, settings.labeler, settings.test_datasets
    return replace(
        settings,
        model=replace(model, **{name: _absolute(getattr(model, name)) for name in _MODEL_PLACES}),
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
    file, _, name = (path or "").rpartition(":")
    return f"{_absolute(file)}:{name}" if file.endswith(".py") else path


def _absolute(place: Any, *names: str) -> Any:
    if not place or place in names or not (path := Path(place).expanduser()).exists():
        return place
    # A file keeps its own name, which tells its format. In the Hub's cache it is a link to a file without a suffix.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
