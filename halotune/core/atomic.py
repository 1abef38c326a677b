"""Writes a file so that it is either whole or as it was, and removes files but never a folder's other content."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_path(path) as draft, draft.open("wb") as file:
        file.writelines(map(json_line, records))


def remove(files: Iterable[Path], root: Path) -> None:
    """Folders below `root` that this leaves empty go too."""
    for path in files:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in path.relative_to(root).parents[:-1]:
                (root / parent).rmdir()


def json_line(record: Mapping[str, Any]) -> bytes:
    """Characters that some readers take for the end of a line are spelled out."""
    text = json.dumps(record, ensure_ascii=False, default=str)
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="replace") + b"\n"
