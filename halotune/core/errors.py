"""Expected failures. The command line prints their message, without a traceback, and exits with their status."""

from collections.abc import Iterable
from difflib import get_close_matches


class HalotuneError(Exception):
    status = 1
    is_node_local = False  # If true, rank 0 may not have this error, so the node that has it prints it.


class UsageError(HalotuneError):
    """A mistake in the settings or the data: what is wrong, where, and what to do."""

    status = 2


class TrainingError(HalotuneError):
    """The run cannot learn, or did not."""


class WorkerFailed(HalotuneError):
    def __init__(self, status: int) -> None:
        super().__init__(f"A worker process exited with status {status}. It printed the reason.")
        self.status = status


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
