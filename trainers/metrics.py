"""Writes metrics to metrics.jsonl, and to wandb if asked."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from halotune.core.atomic import atomic_path
from halotune.core.errors import UsageError, first_line
from halotune.settings import WandbSettings


class MetricsLog(AbstractContextManager["MetricsLog"]):
    def __init__(self, path: Path | None, last_step: int) -> None:
        """Drops the lines after `last_step`, since a resume repeats those steps. Without a path, it writes nothing."""
        if path and path.exists():
            lines = path.read_bytes().splitlines() if last_step else []
            with atomic_path(path) as temporary:
                temporary.write_bytes(b"".join(line + b"\n" for line in lines if _step_of(line) <= last_step))
        self.file = path and path.open("ab")
        self.wandb_run: Any = None

    def mirror_to_wandb(self, settings: WandbSettings, folder: Path, run_id: str, config: Mapping[str, Any]) -> None:
        if not (self.file and settings.enabled):
            return
        import wandb

        try:
            self.wandb_run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=folder.name,
                id=run_id,
                resume="allow",
                dir=folder,
                config=dict(config),
            )
        except wandb.errors.Error as error:
            raise UsageError(
                f"wandb.enabled=true, but wandb cannot start: {first_line(error)} "
                "Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        self.wandb_run.define_metric("*", step_metric="step")

    def write(self, record: Mapping[str, float]) -> None:
        if self.file:
            self.file.write(json.dumps(as_json(record)).encode() + b"\n")
            self.file.flush()
        if self.wandb_run:
            self.wandb_run.log(dict(record))

    def sync(self) -> None:
        if self.file:
            os.fsync(self.file.fileno())

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.file:
            self.file.close()
        if self.wandb_run:
            self.wandb_run.finish(exit_code=int(error_type is not None))


def _step_of(line: bytes) -> float:
    """Infinite for a line that a crash or a copy has truncated."""
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


def as_json(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
