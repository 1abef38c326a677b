"""A file of results, each written as it arrives, so that an interruption loses none."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halotune.core.atomic import json_line
from halotune.core.errors import UsageError

Entry = dict[str, Any]


class Journal(Mapping[str, Entry]):
    """JSON lines, by their `id`. Only their places are held in memory."""

    def __init__(self, path: Path) -> None:
        self.path, self.places, self.size = path, dict[str, int](), 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # Its writer was killed.
                    break
                try:
                    self.places[json.loads(line)["id"]] = self.size
                except (ValueError, KeyError, TypeError):
                    raise UsageError(f"{path}, row {number} is damaged. Delete that line, and run again.") from None
                self.size += len(line)
            file.truncate(self.size)

    def add(self, entries: Iterable[Entry]) -> None:
        with self.path.open("ab") as file:
            for entry in entries:
                self.places[entry["id"]] = self.size
                self.size += file.write(json_line(entry))
                file.flush()
            os.fsync(file.fileno())

    def entries(self, ids: Iterable[str]) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            for id_ in ids:
                file.seek(self.places[id_])
                yield json.loads(file.readline())

    def __getitem__(self, id_: str) -> Entry:
        (entry,) = self.entries([id_])
        return entry

    def __contains__(self, id_: object) -> bool:
        return id_ in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
