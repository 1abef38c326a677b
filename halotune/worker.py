"""The entry point of each worker process that the supervisor starts: python -m halotune.worker FOLDER"""

import gc
import json
import os
import sys
import threading
from pathlib import Path
from typing import NoReturn

import yaml

from halotune.api import prepare_checked
from halotune.cli import exit_on_error, resume_gc
from halotune.runs.validation import check_settings
from halotune.runtime.hard_exit import hard_exit
lazy from halotune.runtime.supervisor import COMMAND, RESULT


def work(folder: Path) -> None:
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    gc.disable()  # Until the imports are done, as in cli.py.
    request = yaml.safe_load((folder / COMMAND).read_bytes())
    with exit_on_error():
        command = prepare_checked(check_settings(request["config"]), **request)
        resume_gc()
        if (metric := command()) is not None:
            (folder / RESULT).write_text(json.dumps(metric))
    hard_exit(0)


def _die_with_supervisor() -> NoReturn:
    """Our stdin closes however the supervisor dies. An orphaned worker would keep the run folder locked."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
