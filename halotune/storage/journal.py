"""An append-only file of results, each written as it arrives, so that an interruption loses none."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halotune.core.atomic import json_line
from halotune.core.errors import UsageError

Entry = dict[str, Any]


class Journal(Mapping[str, Entry]):
    """JSON lines, keyed by their `id`. Only their offsets are held in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.offsets, self.size = path, dict[str, int](), 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # The process was killed while writing it.
                    break
                try:
                    self.offsets[json.loads(line)["id"]] = self.size
                except (ValueError, KeyError, TypeError):
                    raise UsageError(f"{path}, row {number} is corrupt. Delete that line, and run again.") from None
                self.size += len(line)
            file.truncate(self.size)

    def add(self, entries: Iterable[Entry]) -> None:
        with self.path.open("ab") as file:
            for entry in entries:
                self.offsets[entry["id"]] = self.size
                self.size += file.write(json_line(entry))
                file.flush()
            os.fsync(file.fileno())

    def entries(self, ids: Iterable[str]) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            for id_ in ids:
                file.seek(self.offsets[id_])
                yield json.loads(file.readline())

    def __getitem__(self, id_: str) -> Entry:
        (entry,) = self.entries([id_])
        return entry

    def __contains__(self, id_: object) -> bool:
        return id_ in self.offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)
