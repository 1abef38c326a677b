"""Finds ratings in unused columns, so that SFT never silently trains on a reply that was rated as bad."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from halotune.dataloaders.example import BadRow, Record
from halotune.dataloaders.formats.column_names import NameHint, name_hint
from halotune.dataloaders.formats.columns import NO_COLUMN
from halotune.dataloaders.formats.labels import THUMBS, as_number, as_word, bare_word, default_label, inverse_mapping
from halotune.dataloaders.formats.nested import inner_cells, messages_with_extra_keys
from halotune.dataloaders.readers.cells import is_empty

MAX_VALUES = 12
"""A column with more distinct values is text or a measurement."""
MAX_WORDS = 3
"""A value with more words is a comment, not a grade."""

_THUMBS = {word for words in THUMBS for word in words}
_BAD = {"bad", "dislike", "disliked", "downvote", "unhelpful", *(bad for _, bad in THUMBS)}
"""These mark a bad reply in a column of any name, unlike `false`, `negative` and `down`."""


class UnusedColumns:
    """Collects the values of each unused column, until it has too many to be a label column."""

    def __init__(self) -> None:
        self.values: dict[str, set[str]] = defaultdict(set)
        self.with_bad_ratings: dict[str, None] = {}
        self.inner: set[str] = set()

    def add(self, record: Record, unused: Iterable[str], fields: Mapping[str, str]) -> str | None:
        """Returns a column of this row that holds bad ratings, here or in another row."""
        cells = [(column, record[column]) for column in unused]
        chats = [fields[name] for name in ("messages", "completion") if name in fields]
        inner = list(_inner_ratings(cells + [(column, messages_with_extra_keys(record[column])) for column in chats]))
        self.inner.update(column for column, _ in inner)
        for column, value in cells + inner:
            words = self.values[column]
            if len(words) > MAX_VALUES or isinstance(value, list | dict) or is_empty(value):
                continue
            if (word := bare_word(as_word(value))) not in words:
                words.add(word)
                self.with_bad_ratings.pop(column, None)
                if len(words) <= MAX_VALUES and _has_bad_ratings(column, words):
                    self.with_bad_ratings[column] = None
        present = (name for name, value in cells + inner if value is not None)
        return next((name for name in present if name in self.with_bad_ratings), None)

    def label_column(self) -> str | None:
        """The one column whose name and values both suggest labels. If all are good, the rows stay demonstrations."""
        if len(self.with_bad_ratings) != 1:
            return None
        (column,) = self.with_bad_ratings
        words = self.values[column]
        is_plain = _are_labels(words) and not {"0", "-1"} <= words and name_hint(column) >= NameHint.POSITIVE
        return column if is_plain and column not in self.inner else None

    def possible_labels(self) -> dict[str, str]:
        """Each column that may hold labels, likeliest first, and the settings that would read it."""
        columns = [name for name, words in self.values.items() if words and (name_hint(name) or _are_labels(words))]
        columns.sort(key=name_hint, reverse=True)
        return {column: self._settings_for(column) for column in dict.fromkeys([*self.with_bad_ratings, *columns])}

    def error_for(self, column: str) -> BadRow:
        values = ", ".join(f"{word!r:.30}" for word in sorted(self.values[column]))
        return BadRow(
            f"it seems to rate the replies ({values}), and the bad ones would be taken as examples to follow. Set "
            f"{self._settings_for(column)}. If it is not a rating, set columns.label={NO_COLUMN}.",
            column,
        )

    def _settings_for(self, column: str) -> str:
        words, named = self.values[column], f"columns.label={column}"
        if mapping := inverse_mapping(column, words):
            return f"{named} {mapping}"
        if _are_labels(words) and not {"0", "-1"} <= words:
            return named
        return (
            f"{named}, with labels.threshold=N for ratings, or labels.desirable=[...] and labels.undesirable=[...] "
            "for other values"
        )


def _inner_ratings(cells: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """An object may have any number of keys, so only those that look like a rating are followed."""
    for column, cell in cells:
        for name, value in inner_cells(column, cell):
            is_text = name.endswith((".content", ".value", ".text"))
            if name_hint(name) or (not is_text and isinstance(value, str) and bare_word(as_word(value)) in _THUMBS):
                yield name, value


def _has_bad_ratings(column: str, words: set[str]) -> bool:
    hint = name_hint(column)
    if words & _BAD:
        return True
    if hint is NameHint.NEGATIVE:
        return any(map(default_label, words))
    has_bad_label = any(default_label(word) is False for word in words)
    if hint is not NameHint.RATING:  # With 0, 1 and 2, `correct` is the index of the right choice.
        is_index = str(column).lower() == "correct" and {"0", "2"} <= words
        return bool(hint) and has_bad_label and not is_index
    numbers = [number for number in map(as_number, words) if number is not None]
    # No list could hold every word for a poor grade, so a grade that is not known to be good may be one.
    grades = [word for word in words if as_number(word) is None and len(word.split()) <= MAX_WORDS]
    is_low = len(numbers) > 1 and min(numbers) <= max(numbers) / 2
    return has_bad_label or is_low or (len(grades) > 1 and not all(map(default_label, grades)))


def _are_labels(words: set[str]) -> bool:
    return all(default_label(word) is not None for word in words)
