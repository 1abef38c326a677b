"""Finds feedback in cells that no field uses, so that a reply that was rated down is never imitated unawares."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from halotune.dataloaders.example import BadRow, Record
from halotune.dataloaders.formats.column_names import Says, name_says
from halotune.dataloaders.formats.columns import NO_COLUMN
from halotune.dataloaders.formats.labels import THUMBS, as_number, as_word, complaint_mapping, undecorated, usual
from halotune.dataloaders.formats.nested import inner_cells, messages_with_notes
from halotune.dataloaders.readers.cells import is_empty

MOST_VALUES = 12
"""A column with more is text or a measurement."""
MOST_WORDS = 3
"""A value with more is a comment, not a grade."""

_THUMBS = {word for words in THUMBS for word in words}
_BAD = {"bad", "dislike", "disliked", "downvote", "unhelpful", *(bad for _, bad in THUMBS)}
"""These judge a reply under any heading, which `false`, `negative` and `down` do not."""


class SpareColumns:
    """Collects their values, for as long as those may be labels."""

    def __init__(self) -> None:
        self.values: dict[str, set[str]] = defaultdict(set)
        self.with_bad_ratings: dict[str, None] = {}
        self.inner: set[str] = set()

    def add(self, record: Record, unused: Iterable[str], fields: Mapping[str, str]) -> str | None:
        """Returns a column of this row that holds bad ratings, here or in another row."""
        cells = [(column, record[column]) for column in unused]
        spoken = [fields[name] for name in ("messages", "completion") if name in fields]
        inner = list(_inner_ratings(cells + [(column, messages_with_notes(record[column])) for column in spoken]))
        self.inner.update(column for column, _ in inner)
        for column, value in cells + inner:
            words = self.values[column]
            if len(words) > MOST_VALUES or isinstance(value, list | dict) or is_empty(value):
                continue
            if (word := undecorated(as_word(value))) not in words:
                words.add(word)
                self.with_bad_ratings.pop(column, None)
                if len(words) <= MOST_VALUES and _has_bad_ratings(column, words):
                    self.with_bad_ratings[column] = None
        return next(
            (name for name, value in cells + inner if name in self.with_bad_ratings and value is not None), None
        )

    def label_column(self) -> str | None:
        """The one column whose name and values both say so. With good ones alone, the rows are demonstrations."""
        if len(self.with_bad_ratings) != 1:
            return None
        (column,) = self.with_bad_ratings
        words = self.values[column]
        is_plain = _are_labels(words) and not {"0", "-1"} <= words and name_says(column) >= Says.APPROVAL
        return column if is_plain and column not in self.inner else None

    def possible_labels(self) -> dict[str, str]:
        """Each such column, likeliest first, and the settings that would read it."""
        columns = [
            column for column, words in self.values.items() if words and (name_says(column) or _are_labels(words))
        ]
        columns.sort(key=name_says, reverse=True)
        return {column: self._settings_for(column) for column in dict.fromkeys([*self.with_bad_ratings, *columns])}

    def refusal(self, column: str) -> BadRow:
        values = ", ".join(f"{word!r:.30}" for word in sorted(self.values[column]))
        return BadRow(
            f"it seems to rate the replies ({values}), and the bad ones would be taken as examples to follow. Set "
            f"{self._settings_for(column)}. If it is no rating, set columns.label={NO_COLUMN}.",
            column,
        )

    def _settings_for(self, column: str) -> str:
        words, named = self.values[column], f"columns.label={column}"
        if mapping := complaint_mapping(column, words):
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
            is_speech = name.endswith((".content", ".value", ".text"))
            if name_says(name) or (not is_speech and isinstance(value, str) and undecorated(as_word(value)) in _THUMBS):
                yield name, value


def _has_bad_ratings(column: str, words: set[str]) -> bool:
    says = name_says(column)
    if words & _BAD:
        return True
    if says is Says.COMPLAINT:
        return any(map(usual, words))
    has_bad_label = any(usual(word) is False for word in words)
    if says is not Says.RATING:  # With 0, 1 and 2, `correct` says which choice is.
        is_index = str(column).lower() == "correct" and {"0", "2"} <= words
        return bool(says) and has_bad_label and not is_index
    numbers = [number for number in map(as_number, words) if number is not None]
    # No list could hold every word for a poor grade, so a grade that is not known to be good may be one.
    grades = [word for word in words if as_number(word) is None and len(word.split()) <= MOST_WORDS]
    is_low = len(numbers) > 1 and min(numbers) <= max(numbers) / 2
    return has_bad_label or is_low or (len(grades) > 1 and not all(map(usual, grades)))


def _are_labels(words: set[str]) -> bool:
    return all(usual(word) is not None for word in words)
