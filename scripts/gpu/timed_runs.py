"""Times the steps of a run, halotune's or TRL's, once the first few have warmed the device up."""

import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import TrainerCallback

from halotune.commands.train import train
from halotune.core.atomic import write_lines
from halotune.runs.settings import Settings
from halotune.runtime.devices import peak_memory
from halotune.runtime.world import World
from halotune.trainers.engine.engine import Engine
from halotune.trainers.metrics import MetricsLog
from halotune.trainers.reference import ReferenceTable

WARM_UP_STEPS = 3


class Timed(NamedTuple):
    seconds: float
    """For one step."""
    reference_seconds: float
    """A step's share of the pass that halotune makes before step 1."""
    peak_bytes: int


class _Enough(BaseException):
    """Ends a run before it saves, which would take longer than its steps."""


class _Clock:
    def __init__(self, device: torch.device, n_steps: int) -> None:
        self.device, self.n_steps, self.times = device, n_steps, dict[int, float]()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def after_step(self, step: int) -> None:
        """Waits for the device only at the two ends, so that the steps overlap as they do in any run."""
        if step in (WARM_UP_STEPS, WARM_UP_STEPS + self.n_steps):
            self.times[step] = self.now()

    def result(self, reference_seconds: float = 0) -> Timed:
        start, end = self.times.values()
        return Timed((end - start) / self.n_steps, reference_seconds, peak_memory(self.device))


def time_halotune(settings: Settings, world: World, n_steps: int, afterwards: Callable[[int], bool]) -> Timed:
    """`afterwards` is called once the clock stops, and after each further step until it returns false."""
    clock, reference_seconds, last = _Clock(world.device, n_steps), 0.0, WARM_UP_STEPS + n_steps
    fill, score, warm_ups = ReferenceTable.fill, Engine.score, list[float]()

    def score_after_warm_up(engine: Engine, *args: Any) -> Any:
        """Kernels compile in the first call, which is left out as the first steps are."""
        if not warm_ups:
            started, _ = clock.now(), score(engine, *args)
            warm_ups.append(clock.now() - started)
        return score(engine, *args)

    def timed_fill(table: ReferenceTable, *args: Any) -> bool:
        nonlocal reference_seconds
        with patch.object(Engine, "score", score_after_warm_up):
            started, is_complete = clock.now(), fill(table, *args)
        reference_seconds = (clock.now() - started - sum(warm_ups)) / (table.n_steps - 1)  # Step 1 needs none.
        return is_complete

    def write(_log: MetricsLog, record: Mapping[str, float]) -> None:
        clock.after_step(step := int(record["step"]))
        if step >= last and not afterwards(step - last):
            raise _Enough

    with patch.object(MetricsLog, "write", write), patch.object(ReferenceTable, "fill", timed_fill), _quietly():
        train(settings, world)
    shutil.rmtree(Path(settings.cache_dir, str(settings.exp_name)))
    return clock.result(reference_seconds)


def time_trl(settings: Settings, device: torch.device, n_steps: int, microbatch: int) -> Timed:
    """On the rows that halotune was timed on. They are sorted by length, which spares TRL most of its padding."""
    from scripts.timing.with_trl import make_trainer

    clock, loss, size = _Clock(device, n_steps), settings.loss.name, settings.model.batch_size
    pairs = map(json.loads, Path(settings.datasets[0]).read_text().splitlines())
    rows = [row for pair in pairs for row in _rows_for(loss, pair)]
    timed = sorted(rows[WARM_UP_STEPS * size :][: n_steps * size], key=_length)
    folder = Path(settings.cache_dir, "trl")
    folder.mkdir(parents=True)
    write_lines(folder / "rows.jsonl", timed[-size:] + rows[size : WARM_UP_STEPS * size] + timed)

    class AfterStep(TrainerCallback):
        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            clock.after_step(state.global_step)

    try:
        with _quietly():
            trainer = make_trainer(
                loss,
                str(folder / "rows.jsonl"),
                str(folder),
                size,
                microbatch,
                settings.model.name_or_path,
                settings.precision,
                "lora" if settings.model.use_peft else "none",
                is_tuned=True,
                train_sampling_strategy="sequential",
                disable_tqdm=True,
                max_length=None,
            )
            trainer.add_callback(AfterStep())
            trainer.train()
    finally:
        shutil.rmtree(folder)
    return clock.result()


def _rows_for(loss: str, pair: dict[str, str]) -> list[dict[str, Any]]:
    chosen, rejected = ({"prompt": pair["prompt"], "completion": pair[name]} for name in ("chosen", "rejected"))
    rows: dict[str, list[Any]] = {"sft": [chosen], "kto": [chosen | {"label": True}, rejected | {"label": False}]}
    return rows.get(loss, [pair])


def _length(row: dict[str, Any]) -> int:
    replies = (row.get(name, "") for name in ("completion", "chosen", "rejected"))
    return len(row["prompt"].split()) + max(len(reply.split()) for reply in replies)


@contextmanager
def _quietly() -> Iterator[None]:
    with redirect_stdout(StringIO()), suppress(_Enough):
        yield
