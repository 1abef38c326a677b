"""Reads and writes which prompts a model's earlier training runs trained on and held out."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from halotune.core.atomic import atomic_path
from halotune.dataloaders.conversations import History, Keys
from halotune.runs.settings import Settings
from halotune.settings import ModelSettings
from halotune.storage.run_folder import HISTORY, RunFolder, find_source_run


def write_history(folder: RunFolder, history: History) -> None:
    for part, name in HISTORY.items():
        with atomic_path(folder.path / name) as temporary:
            getattr(history, part).tofile(temporary)


def history_of(settings: Settings) -> History | None:
    """None unless a halotune run produced the model."""
    runs = _earlier_runs(settings.model)
    if not runs:
        return None
    parts = {part: _read(runs, name) for part, name in HISTORY.items()}
    on_this_data = [
        run for run in runs if _has_old_format(run) and _names(run.config()["datasets"]) <= _names(settings.datasets)
    ]
    expected = _read(on_this_data, HISTORY["trained"])
    return History(**parts, lacks_last_run=not (runs[0].path / HISTORY["trained"]).is_file(), expected=expected)


def group_column_of(model: ModelSettings) -> str | None:
    """The `columns.group` of the run that produced the model."""
    return next((run.config()["columns"].get("group") for run in _earlier_runs(model)), None)


def _earlier_runs(model: ModelSettings) -> list[RunFolder]:
    """Newest first. Stops at the first run whose history files include those of the runs before it."""
    runs: list[RunFolder] = []
    start = model.load_from or model.name_or_path
    while start and (run := find_source_run(Path(start).expanduser())) and all(run.path != one.path for one in runs):
        runs.append(run)
        saved = run.config()["model"]
        start = (saved["load_from"] or saved["name_or_path"]) if _has_old_format(run) else ""
    return runs


def _has_old_format(run: RunFolder) -> bool:
    """Releases up to 0.2.0 recorded at most the run's own training prompts."""
    return not (run.path / HISTORY["contexts"]).is_file()


def _names(datasets: Iterable[str]) -> set[str]:
    return {Path(item).name for item in datasets}


def _read(runs: list[RunFolder], name: str) -> Keys:
    found = [np.fromfile(run.path / name, np.uint64) for run in runs if (run.path / name).is_file()]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *found]))
