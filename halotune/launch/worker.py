"""One of the processes that a supervisor starts: python -m halotune.launch.worker FOLDER"""

import gc
import json
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

import yaml

from halotune.cli import reporting
from halotune.launch.leaving import exit_at_once
from halotune.validation import check_settings
lazy from halotune.launch.supervisor import COMMAND, RESULT
lazy from halotune.modes import start


def work(folder: Path) -> None:
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    gc.disable()  # Until modes.py is imported, as in cli.py.
    command = yaml.safe_load((folder / COMMAND).read_bytes())
    with reporting():
        figure = start(check_settings(command["composed"]), **command)
    if figure is not None:
        (folder / RESULT).write_text(json.dumps(figure))
    exit_at_once(0)


def _die_with_supervisor() -> NoReturn:
    """Its end of our standard input closes however it dies. An orphan would keep the run's folder locked."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
