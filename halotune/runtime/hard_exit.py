"""Exits a rank without Python's shutdown, during which a communication library's threads can hang or abort."""

import os
import sys
from typing import NoReturn


def hard_exit(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
