"""What a column's name says about whether it rates the replies."""

import re
from enum import IntEnum
from functools import lru_cache


class Says(IntEnum):
    NOTHING = 0
    MAYBE = 1
    """As `verdict`, which may as well be the task's own answer."""
    COMPLAINT = 2
    """As `thumbs_down`, where true is bad."""
    APPROVAL = 3
    """As `is_helpful`."""
    RATING = 4
    """As `rating`, which is one whatever its values are."""


_PRAISE = {"up", "thumbsup", "upvoted", "like", "liked", "helpful", "desirable", "good", "correct", "approved"}
_COMPLAINTS = {
    *("down", "thumbsdown", "downvote", "downvoted", "dislike", "disliked", "unhelpful", "undesirable", "bad"),
    *("incorrect", "wrong"),
}
_WORDS = {
    Says.RATING: {"rating", "stars", "thumb", "thumbs", "feedback"},
    Says.APPROVAL: {"vote", "reaction", *_PRAISE},
    Says.MAYBE: {"verdict", "label", "quality", "judgment", "judgement", "not", *_COMPLAINTS},
}
_FILLERS = {
    *("is", "was", "or", "user", "human", "customer", "answer", "response", "reply"),
    *("star", "value", "type", "score"),
}


@lru_cache(maxsize=1024)
def name_says(column: str) -> Says:
    """Every word counts, so `movie_rating` says nothing."""
    outer, _, key = str(column).rpartition(".")
    words = _words_in(key)
    name = set(words) - _FILLERS
    if outer and not name:  # As feedback.value.
        return name_says(outer)
    is_gold_answer = len(words) > 1 and words[0] in ("correct", "incorrect", "wrong")
    if is_gold_answer or name <= {"up", "down", "not"} or not name <= set().union(*_WORDS.values()):
        return Says.NOTHING
    return Says.COMPLAINT if is_complaint(key) else next(says for says, known in _WORDS.items() if name & known)


@lru_cache(maxsize=1024)
def is_complaint(column: str) -> bool:
    """One word is enough, as in `clicked_thumbs_down`. `not_bad` and `thumbs_up_down` are none."""
    name = set(_words_in(str(column)))
    blame, praise = (_PRAISE, _COMPLAINTS) if "not" in name else (_COMPLAINTS, _PRAISE)
    return bool(name & blame) and not name & praise


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
