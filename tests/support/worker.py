"""Runs many commands in one set of real processes, since starting them takes longer than a tiny run does.

Usage, on each rank: python -m tests.support.worker COMMANDS.json
"""

import gc
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from halotune import api, cli
from halotune.runtime.group import process_group
from halotune.runtime.hard_exit import hard_exit
from halotune.runtime.signals import Stopped
from halotune.trainers.loop import Trainer
from tests.support import overhead

overhead.remove()
cli.time = SimpleNamespace(sleep=lambda _: None)  # No launcher is here, so a rank that stops need not wait for rank 0.
save_if_due = Trainer._save_if_due


def run(command, stop_after):
    """Stops after that step, as a signal would have it. 0: never."""
    Trainer._save_if_due = lambda self: save_if_due(replace(self, should_stop=lambda: self.state.step == stop_after))
    gc.collect()
    gc.freeze()
    try:
        cli.main(command)
    except SystemExit as stop:
        if stop.code != Stopped.status:
            raise


with process_group() as world:
    api.process_group = lambda: nullcontext(world)
    for command, stop_after in json.loads(Path(sys.argv[1]).read_text()):
        run(command, stop_after)
hard_exit(0)
