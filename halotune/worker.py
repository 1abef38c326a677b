"""One of the processes that a supervisor starts: python -m halotune.worker FOLDER"""

import gc
import json
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

import yaml

from halotune.cli import reporting
from halotune.runs.validation import check_settings
from halotune.runtime.hard_exit import hard_exit
lazy from halotune.api import start
lazy from halotune.runtime.supervisor import COMMAND, RESULT


def work(folder: Path) -> None:
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    gc.disable()  # Until modes.py is imported, as in cli.py.
    command = yaml.safe_load((folder / COMMAND).read_bytes())
    with reporting():
        figure = start(check_settings(command["composed"]), **command)
    if figure is not None:
        (folder / RESULT).write_text(json.dumps(figure))
    hard_exit(0)


def _die_with_supervisor() -> NoReturn:
    """Its end of our standard input closes however it dies. An orphan would keep the run's folder locked."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
