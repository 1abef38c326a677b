"""Nested keys as dotted column names: `metadata.rating`, or `messages.rating` for a key of assistant turns."""

from collections.abc import Iterator
from typing import Any

from halotune.dataloaders.example import BadRow, Record, is_scored
from halotune.dataloaders.formats.columns import normalize_name
from halotune.dataloaders.formats.messages import read_turns, resembles_messages
from halotune.dataloaders.readers.cells import is_empty, parse_literal


def inner_cells(column: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    for item in _objects(value) if depth else ():
        for key, inner in item.items():
            yield f"{column}.{key}", inner
            yield from inner_cells(f"{column}.{key}", inner, depth - 1)


def messages_with_extra_keys(value: Any) -> list[Any]:
    """The scored messages of a cell that have more than a role and a content."""
    items = _objects(value) if not isinstance(value, str) or resembles_messages(value) else []
    return [item for item in items if len(item) > 2 and _is_scored(item)]


def with_nested_column(record: Record, column: str) -> Record:
    """Adds the dotted column. A conversation gives its last reply's value, since a label judges only that reply."""
    if column in record:
        return record
    value: Any = record
    for key in normalize_name(column).split("."):
        if is_empty(value):
            return {**record, column: None}
        items = _objects(value)
        items = [
            {normalize_name(name): cell for name, cell in item.items()}
            for item in [*filter(_is_scored, items)] or items
        ]
        if not any(key in item for item in items):
            return record
        value = items[-1].get(key)
    return {**record, column: value}


def _objects(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.startswith(("{", "[{")):
        value = parse_literal(value)
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _is_scored(item: dict[str, Any]) -> bool:
    try:
        return is_scored(read_turns(item, "", "assistant")[-1])
    except BadRow:  # Not a message, or a bad one, which the parser will report.
        return False
