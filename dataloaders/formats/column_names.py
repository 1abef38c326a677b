"""What a column's name says about whether it rates the replies."""

import re
from enum import IntEnum
from functools import lru_cache


class NameHint(IntEnum):
    NOTHING = 0
    MAYBE = 1
    """Such as `verdict`, which could also be the answer to the task."""
    NEGATIVE = 2
    """Such as `thumbs_down`, where true is bad."""
    POSITIVE = 3
    """Such as `is_helpful`."""
    RATING = 4
    """Such as `rating`, which is a rating whatever its values are."""


_POSITIVE = {"up", "thumbsup", "upvoted", "like", "liked", "helpful", "desirable", "good", "correct", "approved"}
_NEGATIVE = {
    *("down", "thumbsdown", "downvote", "downvoted", "dislike", "disliked", "unhelpful", "undesirable", "bad"),
    *("incorrect", "wrong"),
}
_WORDS = {
    NameHint.RATING: {"rating", "stars", "thumb", "thumbs", "feedback"},
    NameHint.POSITIVE: {"vote", "reaction", *_POSITIVE},
    NameHint.MAYBE: {"verdict", "label", "quality", "judgment", "judgement", "not", *_NEGATIVE},
}
_FILLERS = {
    *("is", "was", "or", "user", "human", "customer", "answer", "response", "reply"),
    *("star", "value", "type", "score"),
}


@lru_cache(maxsize=1024)
def name_hint(column: str) -> NameHint:
    """Every word of the name must be a known one, so `movie_rating` gives no hint."""
    outer, _, key = str(column).rpartition(".")
    words = _words_in(key)
    name = set(words) - _FILLERS
    if outer and not name:  # Such as feedback.value.
        return name_hint(outer)
    is_gold_answer = len(words) > 1 and words[0] in ("correct", "incorrect", "wrong")
    if is_gold_answer or name <= {"up", "down", "not"} or not name <= set().union(*_WORDS.values()):
        return NameHint.NOTHING
    return NameHint.NEGATIVE if is_negative_name(key) else next(hint for hint, known in _WORDS.items() if name & known)


@lru_cache(maxsize=1024)
def is_negative_name(column: str) -> bool:
    """Whether true means bad, as under `clicked_thumbs_down`, but not under `not_bad` or `thumbs_up_down`."""
    name = set(_words_in(str(column)))
    negative, positive = (_POSITIVE, _NEGATIVE) if "not" in name else (_NEGATIVE, _POSITIVE)
    return bool(name & negative) and not name & positive


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
