"""Lets a run finish its step and save a checkpoint when it receives a stop signal."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from halotune.core.errors import HalotuneError
from halotune.runtime.world import World

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(HalotuneError):
    status = 75  # EX_TEMPFAIL: the same command resumes the run.


def on_stop_signal(handler: Callable[[int, object], None]) -> ExitStack:
    """Installs the handler until the result is closed. Python only allows that on the main thread."""
    restore = ExitStack()
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            restore.callback(signal.signal, number, signal.signal(number, handler))
    return restore


class StopRequest:
    """A signal only sets a flag. The ranks share it between steps, so that they all leave the loop together."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.received = False

    def __call__(self) -> bool:
        """This is a collective: call it on every rank."""
        return self.world.any(self.received)

    def _handle(self, number: int, _frame: object) -> None:
        # With several processes, one Ctrl-C arrives twice: from the terminal, and forwarded by the launcher.
        if self.received and number == signal.SIGINT and self.world.size == 1:
            raise KeyboardInterrupt
        self.received = True

    def __enter__(self) -> Self:
        self.handlers = on_stop_signal(self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self.handlers.close()
