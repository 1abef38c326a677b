"""How one of several processes ends."""

import os
import sys
from typing import NoReturn


def hard_exit(status: int) -> NoReturn:
    """Skips Python's shutdown, during which a communication library's threads can hang or abort the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
