"""Console output and progress bars. Only rank 0 prints."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


def is_rank_zero() -> bool:
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def log(message: str) -> None:
    if is_rank_zero():
        tqdm.write(message)
        sys.stdout.flush()


def printable(text: str) -> str:
    """Escapes control characters, so that printed data cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def gigabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:.1f} GB"


class Progress:
    """A progress bar on a terminal; elsewhere, a plain line every few seconds."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit = title, total, unit
        self.done = self.done_at_start = done
        self.started = self.last_line = time.monotonic()
        on_terminal = is_rank_zero() and sys.stderr.isatty()
        self.bar = tqdm(
            desc=title, total=total, initial=done, unit=f" {unit}", leave=False, smoothing=0, disable=not on_terminal
        )

    def advance(self, count: int = 1, note: str = "") -> None:
        is_first_or_last = self.done == self.done_at_start or self.done + count == self.total
        self.done += count
        if not self.bar.disable:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(count)
        elif time.monotonic() - self.last_line >= SECONDS_BETWEEN_LINES or (note and is_first_or_last):
            self.last_line = time.monotonic()
            log(self._line(note))

    def over[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def _line(self, note: str) -> str:
        if self.total is None:
            return f"{self.title}: {self.done:,} {self.unit}"
        seconds_each = (time.monotonic() - self.started) / max(1, self.done - self.done_at_start)
        left = tqdm.format_interval(seconds_each * (self.total - self.done))
        parts = [f"{self.title}: {self.done:,}/{self.total:,} {self.unit}", note, f"{left} left"]
        return ", ".join(filter(None, parts))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
