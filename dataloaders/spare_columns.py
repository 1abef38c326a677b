"""Finds feedback in columns that no field uses, so that a reply that was rated down is never imitated unawares."""

import re
from collections import defaultdict
from collections.abc import Iterable

from halotune.dataloaders.cells import is_empty
from halotune.dataloaders.columns import NO_COLUMN
from halotune.dataloaders.example import BadRow, Record
from halotune.dataloaders.labels import THUMBS, USUAL, as_number, as_word

MOST_VALUES = 12
"""A column with more is text or a measurement."""

_FEEDBACK = {
    *("rating", "stars", "thumb", "thumbs", "up", "feedback", "vote", "upvoted", "verdict", "reaction", "label"),
    *("like", "liked", "helpful", "desirable", "good", "correct", "approved", "quality", "judgment", "judgement"),
}
_COMPLAINTS = {"down", "downvoted", "dislike", "disliked", "unhelpful", "undesirable", "bad", "incorrect", "wrong"}
_FILLERS = {"is", "was", "user", "human", "customer", "answer", "response", "reply", "star", "value", "type"}
_THUMBS = {word for words in THUMBS for word in words}
_BAD = {"bad", "down", "dislike", "disliked", "downvote", "unhelpful", *(bad for _, bad in THUMBS)}


class SpareColumns:
    """Collects their values, for as long as those may be labels."""

    def __init__(self) -> None:
        self.values: dict[str, set[str]] = defaultdict(set)
        self.with_bad_ratings: dict[str, None] = {}

    def add(self, record: Record, columns: Iterable[str]) -> None:
        for column in columns:
            words, value = self.values[column], record[column]
            if len(words) > MOST_VALUES or isinstance(value, list | dict) or is_empty(value):
                continue
            if (word := as_word(value)) not in words:
                words.add(word)
                self.with_bad_ratings.pop(column, None)
                if len(words) <= MOST_VALUES and _has_bad_ratings(column, words):
                    self.with_bad_ratings[column] = None

    def label_column(self) -> str | None:
        """The one column that plainly holds labels. With good ones alone, the rows are demonstrations."""
        if len(self.with_bad_ratings) != 1:
            return None
        (column,) = self.with_bad_ratings
        words = self.values[column]
        is_plain = words <= USUAL.keys() and not {"0", "-1"} <= words and not _name(column) & _COMPLAINTS
        return column if is_plain and (words <= _THUMBS or _is_named_as(column, _FEEDBACK)) else None

    def possible_labels(self) -> list[str]:
        return [
            column
            for column, words in self.values.items()
            if _is_named_as(column, _FEEDBACK) or (words and words <= USUAL.keys())
        ]

    def refusal(self) -> BadRow:
        column = next(iter(self.with_bad_ratings))
        values = ", ".join(f"{word!r:.30}" for word in sorted(self.values[column]))
        return BadRow(
            f"it seems to rate the replies ({values}), and the bad ones would be taken as examples to follow. Set "
            f"columns.label={column}, with labels.threshold=N for ratings, or labels.desirable=[...] and "
            f"labels.undesirable=[...] for other values. If it is no rating, set columns.label={NO_COLUMN}.",
            column,
        )


def _has_bad_ratings(column: str, words: set[str]) -> bool:
    if words & _BAD:
        return True
    if _name(column) & _COMPLAINTS:
        return _is_named_as(column, _COMPLAINTS | _FEEDBACK) and any(map(USUAL.get, words))
    if not _is_named_as(column, _FEEDBACK):
        return False
    numbers = [number for number in map(as_number, words) if number is not None]
    has_low_rating = _name(column) & {"rating", "stars"} and len(numbers) > 1 and min(numbers) <= max(numbers) / 2
    return bool(has_low_rating) or any(USUAL.get(word) is False for word in words)


def _name(column: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(column))} - _FILLERS


def _is_named_as(column: str, words: set[str]) -> bool:
    return bool(_name(column)) and _name(column) <= words
