"""What sampling, labelling and evaluating share: a folder that is resumed, left alone or refused, as a run's is."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from halotune.console import say
from halotune.identity import as_dict, derived_name, inputs_of
from halotune.paths import with_absolute_paths
from halotune.run_folder import FORMAT_VERSION, RunFolder
from halotune.settings import Settings
from halotune.trainers.signals import StopRequest
from halotune.trainers.world import World
from halotune.versions import package_versions

Summary = dict[str, Any]


class Errand:
    def __init__(self, settings: Settings, model: str, identity: dict[str, Any]) -> None:
        name = settings.exp_name or derived_name(settings, model, identity)
        self.settings, self.identity = replace(settings, exp_name=name), identity
        self.folder = RunFolder(Path(settings.cache_dir).expanduser() / name, settings.mode)

    def run(self, work: Callable[[Callable[[], bool]], Summary], world: World, arguments: Sequence[str]) -> Summary:
        """Returns the summary, also of a run that was finished before. Every process must enter."""
        folder = self.folder
        with folder.locked() if world.is_first else nullcontext():
            # An attempt that got nothing, say for a misspelt name, does not stand in the way of the next.
            starts_over = world.gather(self.settings.overwrite or not folder.holds_results())[0]
            folder.check_holds(self.identity, starts_over, inputs_of(self.settings))
            if world.gather(folder.is_finished())[0] and not starts_over:
                say(f"{folder.path} is already finished, and is left untouched. overwrite=true starts it over.")
                return folder.read("summary.json")
            if world.is_first:
                if starts_over:
                    folder.start(self.identity, date.today(), arguments)
                folder.write("config.yaml", as_dict(with_absolute_paths(self.settings)))
            say(f"Run: {folder.path}")
            with StopRequest(world) as should_stop:
                summary = {"format_version": FORMAT_VERSION, **work(should_stop)}
            summary |= {
                "world_size": world.size,
                "distributed": self.settings.distributed,
                "versions": package_versions(),
            }
            if world.is_first:
                folder.write("summary.json", summary)
            return summary
