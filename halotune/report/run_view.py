"""Reads a run's folder for the report and the model card."""

import json
import shlex
from pathlib import Path
from typing import Any

from halotune.core.errors import UsageError
from halotune.storage.run_folder import ENDING, REPLIES_SHOWN, RunFolder

Points = list[tuple[float, float]]


class RunView:
    def __init__(self, folder: RunFolder, summary: dict[str, Any] | None = None) -> None:
        """Pass `summary` for a run that has not written summary.json yet."""
        self.record, self.config = folder.record(), folder.config()
        self.summary = summary or folder.read("summary.json")  # Empty until the run is finished.
        self.data, self.replies = folder.read("data_report.json"), folder.read(REPLIES_SHOWN)
        self.curves = _curves(folder.metrics)  # Each metric's (step, value) points.
        self.is_training = self.record.get("mode", "train") == "train"
        path, name = folder.path.resolve(), str(self.config["exp_name"]).lstrip("/")
        self.name = name if path.as_posix().endswith(f"/{name}") else path.name
        self.stop_reason = (path / ENDING).read_text(encoding="utf-8") if (path / ENDING).is_file() else ""

    @property
    def before(self) -> dict[str, float]:
        return _not_null(self.summary["eval_before"]) if "eval_before" in self.summary else self.evaluated_at(0)

    @property
    def after(self) -> dict[str, float]:
        if "eval_after" in self.summary:
            return _not_null(self.summary["eval_after"])
        step = self.summary.get("saved_step") or self.curves.get("eval/loss", [(0, 0)])[-1][0]
        return self.evaluated_at(step) if step else {}

    @property
    def n_evaluated(self) -> int:
        held_out = self.data.get("test", {}).get("examples", 0)
        return self.summary.get("examples", min(held_out, self.config["n_eval_examples"]))

    @property
    def command(self) -> str:
        """Empty for a run that did not record it."""
        return shlex.join(["halotune", *self.record["arguments"]]) if self.record.get("arguments") else ""

    def evaluated_at(self, step: float) -> dict[str, float]:
        metrics = (item for item in self.curves.items() if item[0].startswith("eval/"))
        return {name: value for name, points in metrics for at, value in points if at == step}

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.curves.get(name, [])]


def _not_null(metrics: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}


def _curves(path: Path) -> dict[str, Points]:
    curves: dict[str, Points] = {}
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []  # The last line may be half written.
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            for name, value in _not_null(record).items():
                curves.setdefault(name, []).append((record["step"], float(value)))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"{path}, row {number} is damaged. Delete that line.") from None
    return curves
