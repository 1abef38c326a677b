"""Which prompts the runs behind a model trained on and held out, as their folders record it."""

from pathlib import Path

import numpy as np

from halotune.dataloaders.conversations import History
from halotune.drafts import replacing
from halotune.run_folder import HISTORY, RunFolder, run_that_made
from halotune.settings import ModelSettings


def write_history(folder: RunFolder, history: History) -> None:
    for part, name in HISTORY.items():
        with replacing(folder.path / name) as draft:
            getattr(history, part).tofile(draft)


def history_of(model: ModelSettings) -> History | None:
    """None unless the model is a run's."""
    runs = _runs_behind(model.load_from or model.name_or_path)
    if not runs:
        return None
    parts = {
        part: np.unique(np.concatenate([_read(run.path / name) for run in runs])) for part, name in HISTORY.items()
    }
    return History(**parts, lacks_last_run=not (runs[0].path / HISTORY["trained"]).is_file())


def _runs_behind(start: str | None) -> list[RunFolder]:
    """Newest first, as far back as one whose record covers the rest, which one by 0.2.0 does not."""
    runs: list[RunFolder] = []
    while start and (run := run_that_made(Path(start).expanduser())) and all(run.path != one.path for one in runs):
        runs.append(run)
        model = run.config()["model"]
        start = None if (run.path / HISTORY["contexts"]).is_file() else model["load_from"] or model["name_or_path"]
    return runs


def _read(path: Path) -> np.ndarray:
    return np.fromfile(path, np.uint64) if path.is_file() else np.zeros(0, np.uint64)
