"""Binary labels: parsing them, deriving them from scores, and weighting the two classes."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from halotune.dataloaders.example import BadRow
from halotune.dataloaders.formats.column_names import is_negative_name
from halotune.dataloaders.readers.cells import is_empty
from halotune.settings import LabelSettings

Weight = float | Literal["auto"]

THUMBS = [
    *((f"{thumb}{gap}up", f"{thumb}{gap}down") for thumb in ("thumbs", "thumb") for gap in (" ", "-", "")),
    *(("👍", "👎"), ("desirable", "undesirable")),
]
_FLAGS = [("true", "false"), ("1", "0"), ("yes", "no"), ("y", "n"), ("t", "f")]
"""These take their meaning from the column's name: under `thumbs_down`, true is bad."""
_OPPOSITES = [
    *THUMBS,
    *_FLAGS,
    *(("+1", "-1"), ("good", "bad"), ("great", "poor"), ("excellent", "terrible")),
    *(("positive", "negative"), ("pos", "neg"), ("up", "down"), ("like", "dislike"), ("liked", "disliked")),
    *(("upvote", "downvote"), ("chosen", "rejected"), ("helpful", "unhelpful"), ("correct", "incorrect")),
]
_DEFAULTS = {good: True for good, _ in _OPPOSITES} | {bad: False for _, bad in _OPPOSITES}
_NEGATED = {f"not {good}": bad for good, bad in _OPPOSITES}
_SHORTCODE = re.compile(r":([^:]+):(:skin-tone-\d:)?")
TIES = ("0.5", "tie")
_WINNERS = {f"{prefix}{side}": side == "a" for prefix in ("", "output ", "model ") for side in "ab"}
# The KTO paper advises this range for the desirable rows' total weight over the undesirable rows'.
ADVISED_BALANCE = (1, 4 / 3)


class UnknownLabel(BadRow):
    """The caller adds the column's other values to the message."""

    ADVICE = (
        "Labels such as true/false, 1/0, yes/no and good/bad are read as they are. Map others with "
        "labels.desirable=[...] and labels.undesirable=[...], or ratings with labels.threshold=N."
    )


class Labels:
    """Reads one file's labels."""

    def __init__(self, settings: LabelSettings) -> None:
        self.threshold = settings.threshold
        self.mapped = dict.fromkeys(map(as_word, settings.desirable), True)
        self.mapped |= dict.fromkeys(map(as_word, settings.undesirable), False)
        self.seen: set[str] = set()

    def of_label(self, value: Any, column: str) -> bool | None:
        """None for a row that nobody rated."""
        word = as_word(value)
        if (label := self._from_settings(word)) is not None:
            return label
        if is_empty(value):
            return None
        # Once the user maps numbers, an unlisted 1 is more likely the worst rating than "true".
        is_unlisted = as_number(value) is not None and any(as_number(key) is not None for key in self.mapped)
        if (label := default_label(word)) is None or is_unlisted:
            raise UnknownLabel(f"{value!r:.60} is not a label.", column)
        if mapping := inverse_mapping(column, [word]):
            raise BadRow(f"its name is negative, so {value!r} may mean the opposite of usual. Set {mapping}.", column)
        self.seen.add(word)
        if {"0", "-1"} <= self.seen:
            raise UnknownLabel("both 0 and -1 occur, so 0 may mean neutral.", column)
        return label

    def prefers_a(self, value: Any, column: str) -> bool | None:
        word = as_word(value)
        return _WINNERS[word] if word in _WINNERS and word not in self.mapped else self.of_label(value, column)

    def of_score(self, score: float) -> bool | None:
        return self.mapped.get(as_word(score), None if self.threshold is None else score >= self.threshold)

    def are_for_other_data(self, values: Iterable[Any], names_winner: bool, is_only_dataset: bool) -> bool:
        """Whether the settings would misread a column of these values: a threshold of 4 makes both 0 and 1 bad."""
        if (self.threshold is None and not self.mapped) or (is_only_dataset and not names_winner):
            return False
        words = set()
        for word in (as_word(value) for value in values if not is_empty(value)):
            if default_label(word) is None and not names_winner:
                return False
            words.add(word)
        words -= {*TIES, *_WINNERS} if names_winner else set()
        if None in map(default_label, words) or {"0", "-1"} <= words:
            return names_winner and not {True, False} <= set(map(self._from_settings, words))
        affected = (word for word in words if word in self.mapped or as_number(word) is not None)
        if all(self._from_settings(word) == default_label(word) for word in affected):
            return False
        if names_winner:
            return not (is_only_dataset and {True, False} <= set(map(self.mapped.get, words | {"0", "1"})))
        return len(words) > 1 and set(map(self._from_settings, words)) != {True, False}

    def _from_settings(self, word: str) -> bool | None:
        if word in self.mapped or self.threshold is None or (number := as_number(word)) is None:
            return self.mapped.get(word)
        return number >= self.threshold


def default_label(word: str) -> bool | None:
    """What a label means with no settings."""
    return _DEFAULTS.get(word if word in _DEFAULTS else bare_word(word))


def bare_word(word: str) -> str:
    """Strips a thumb emoji's skin tone, caption or :shortcode: colons, and turns `not helpful` to `unhelpful`."""
    if code := _SHORTCODE.fullmatch(word):
        return code[1]
    thumbs = [thumb for thumb in "👍👎" if thumb in word]
    return thumbs[0] if len(thumbs) == 1 and word.startswith(thumbs[0]) else _NEGATED.get(word, word)


def inverse_mapping(column: str, words: Iterable[str]) -> str | None:
    """The settings that read a column such as `thumbs_down`. None for any other."""
    flags = [pair for pair in _FLAGS if set(pair) & set(words)] if is_negative_name(column) else []
    if not flags:
        return None
    bad, good = map(",".join, zip(*flags, strict=True))
    return f"labels.desirable=[{good}] labels.undesirable=[{bad}]"


def read_score(value: Any, column: str) -> float | None:
    """None for a row that nobody rated."""
    if (score := as_number(value)) is None and not is_empty(value):
        raise BadRow(f"{value!r:.60} is not a number. Write a score as 4 or 0.75.", column)
    return score


def class_weights(desirable: Weight, undesirable: Weight, n_desirable: int, n_undesirable: int) -> tuple[float, float]:
    """Fills in `auto` so that both classes carry the same total weight. With both auto, a row's mean weight is 1."""
    if not n_desirable or not n_undesirable or 0 in (desirable, undesirable):
        return 1.0 if desirable == "auto" else desirable, 1.0 if undesirable == "auto" else undesirable
    if desirable == "auto":
        total = (n_desirable + n_undesirable) / 2 if undesirable == "auto" else undesirable * n_undesirable
        desirable = total / n_desirable
    if undesirable == "auto":
        undesirable = desirable * n_desirable / n_undesirable
    return desirable, undesirable


def explain_weights(desirable: Weight, undesirable: Weight, n_desirable: int, n_undesirable: int) -> Iterator[str]:
    w_d, w_u = class_weights(desirable, undesirable, n_desirable, n_undesirable)
    if not n_desirable or not n_undesirable:
        only = "desirable" if n_desirable else "undesirable"
        yield f"There is only one class: every row is {only}. It trains, with weight {w_d if n_desirable else w_u:.3g}."
        return
    is_balanced = "auto" in (desirable, undesirable) and w_d and w_u
    reason = "so that both classes carry the same total" if is_balanced else "as set"
    weights = f"{w_d:.3g} for {n_desirable:,} desirable rows and {w_u:.3g} for {n_undesirable:,} undesirable"
    yield f"Weights: {weights}, {reason}."
    low, high = ADVISED_BALANCE
    if not low * w_u * n_undesirable - 1e-6 <= w_d * n_desirable <= high * w_u * n_undesirable + 1e-6:
        yield (
            f"The classes then weigh {w_d * n_desirable:,.0f} to {w_u * n_undesirable:,.0f}. The KTO paper "
            f"advises a ratio from {low} to {high:.2f}, which auto weights give."
        )


def as_word(value: Any) -> str:
    return " ".join(str(value).lower().replace("_", " ").split()).removesuffix(".0")


def as_number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None
