"""Failures that end the program with a message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HalotuneError(Exception):
    status = 1


class UsageError(HalotuneError):
    """A mistake in the settings or the data: what is wrong, where, and what to do."""

    status = 2


class TrainingError(HalotuneError):
    """The run cannot learn, or did not."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
