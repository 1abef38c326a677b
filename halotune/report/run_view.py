"""All that a run's folder says about it."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halotune.core.errors import UsageError
from halotune.storage.run_folder import ENDING, REPLIES_SHOWN, RunFolder

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class RunView:
    name: str
    record: dict[str, Any]
    config: dict[str, Any]
    summary: dict[str, Any]
    """Empty until the run is finished."""
    data: dict[str, Any]
    replies: dict[str, Any]
    ending: str
    """Why it stopped, if it stopped early."""
    curves: dict[str, Points]
    """Each figure's values, by step."""

    @staticmethod
    def of(folder: RunFolder, summary: dict[str, Any] | None = None) -> "RunView":
        """`summary` is for a run that has yet to write its own."""
        ending, name = folder.path / ENDING, str(folder.config()["exp_name"]).lstrip("/")
        return RunView(
            name=name if folder.path.resolve().as_posix().endswith(f"/{name}") else folder.path.resolve().name,
            record=folder.record(),
            config=folder.config(),
            summary=summary or folder.read("summary.json"),
            data=folder.read("data_report.json"),
            replies=folder.read(REPLIES_SHOWN),
            ending=ending.read_text(encoding="utf-8") if ending.is_file() else "",
            curves=_curves(folder.metrics),
        )

    @property
    def is_training(self) -> bool:
        return self.record.get("mode", "train") == "train"

    @property
    def before(self) -> dict[str, float]:
        return _known(self.summary["eval_before"]) if "eval_before" in self.summary else self.evaluated_at(0)

    @property
    def after(self) -> dict[str, float]:
        if "eval_after" in self.summary:
            return _known(self.summary["eval_after"])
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
        figures = (item for item in self.curves.items() if item[0].startswith("eval/"))
        return {name: value for name, points in figures for at, value in points if at == step}

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.curves.get(name, [])]


def _known(figures: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if value is not None}


def _curves(path: Path) -> dict[str, Points]:
    curves: dict[str, Points] = {}
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []  # A last line with no end is being written.
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line)
            for name, value in _known(record).items():
                curves.setdefault(name, []).append((record["step"], float(value)))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"{path}, row {number} is damaged. Delete that line.") from None
    return curves
