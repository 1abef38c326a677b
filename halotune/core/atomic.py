"""Atomic writes, which leave a file either complete or unchanged, and deletion that spares a folder's other files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".{path.name}.draft")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.writelines(map(json_line, records))


def remove(files: Iterable[Path], root: Path) -> None:
    """Also removes the folders below `root` that this leaves empty."""
    for path in files:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in path.relative_to(root).parents[:-1]:
                (root / parent).rmdir()


def json_line(record: Mapping[str, Any]) -> bytes:
    """Escapes the characters that some readers treat as line breaks."""
    text = json.dumps(record, ensure_ascii=False, default=str)
    for character in "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="replace") + b"\n"
