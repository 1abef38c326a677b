"""Lets a run finish its step and save when it is told to stop."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from halotune.core.errors import HalotuneError
from halotune.runtime.world import World

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Stopped(HalotuneError):
    status = 75  # EX_TEMPFAIL: the same command goes on from here.


class StopRequest:
    """A signal is only noted. The processes agree on it between steps, and leave the loop together."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.received = False
        self.usual_handlers: dict[signal.Signals, Any] = {}

    def __call__(self) -> bool:
        """Every process must enter."""
        return self.world.any(self.received)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # With several processes, a launcher passes on the Ctrl-C that the terminal has already sent to all of them.
        if self.received and number == signal.SIGINT and self.world.size == 1:
            raise KeyboardInterrupt
        self.received = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self.usual_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.usual_handlers.items():
            signal.signal(number, handler)
