"""The life cycle that every mode shares: name the run, lock its folder, check its identity, start it, finish it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from halotune.core.console import log
from halotune.core.versions import package_versions
from halotune.runs.identity import as_dict, derived_name, inputs_of
from halotune.runs.resolve import with_absolute_paths
from halotune.runs.settings import Settings
from halotune.runtime.signals import StopRequest
from halotune.runtime.world import World
from halotune.storage.run_folder import FORMAT_VERSION, RunFolder

Summary = dict[str, Any]


@dataclass(frozen=True)
class Run:
    settings: Settings
    """With `exp_name` filled in."""
    identity: dict[str, Any]

    @staticmethod
    def named(settings: Settings, model: str, identity: dict[str, Any]) -> "Run":
        return Run(replace(settings, exp_name=settings.exp_name or derived_name(settings, model, identity)), identity)

    @property
    def folder(self) -> RunFolder:
        path = Path(self.settings.cache_dir).expanduser() / str(self.settings.exp_name)
        return RunFolder(path, "train" if self.settings.is_for_training else self.settings.mode)

    def execute(self, work: Callable[[Callable[[], bool]], Summary], world: World, arguments: Sequence[str]) -> Summary:
        """The whole life cycle, for a mode with one stage. `work` is passed a `should_stop` function."""
        with open_run(self, world, inputs_of(self.settings)) as active:
            if active.is_finished:
                return self.folder.read("summary.json")
            active.start(date.today(), arguments)
            with StopRequest(world) as should_stop:
                return active.finish(work(should_stop))


@dataclass(frozen=True)
class ActiveRun:
    """A run whose folder is locked. Its methods are collectives: call them on every rank."""

    run: Run
    world: World
    is_new: bool
    is_finished: bool

    def start(self, today: date, arguments: Sequence[str]) -> None:
        """A new run deletes the folder's earlier results here, so call this only after the run's checks have passed."""
        folder = self.run.folder
        if self.world.is_rank_zero:
            if self.is_new:
                folder.start(self.run.identity, today, arguments)
            folder.write("config.yaml", as_dict(with_absolute_paths(self.run.settings)))
        log(f"Run: {folder.path}")

    def finish(self, results: Summary, write_reports: Callable[[Summary], None] | None = None) -> Summary:
        """summary.json marks a finished run, so it is written last."""
        summary = {"format_version": FORMAT_VERSION, **results, "world_size": self.world.size}
        summary |= {"distributed": self.run.settings.distributed, "versions": package_versions()}
        if self.world.is_rank_zero:
            if write_reports:
                write_reports(summary)
            self.run.folder.write("summary.json", summary)
        return summary


@contextmanager
def open_run(run: Run, world: World, inputs: Sequence[Path]) -> Iterator[ActiveRun]:
    """Locks the folder. Refuses one that holds another run, or where this run would delete one of its `inputs`."""
    folder = run.folder
    with folder.locked() if world.is_rank_zero else nullcontext():
        # Outside training, an attempt with no results, such as one with a misspelt name, does not block the next.
        has_begun = bool(folder.record()) if folder.mode == "train" else folder.holds_results()
        is_new = world.gather(run.settings.overwrite or not has_begun)[0]
        folder.check_can_run(run.identity, is_new, inputs)
        is_finished = world.gather(folder.is_finished())[0] and not is_new
        if is_finished and (folder.mode != "train" or folder.holds_model()):
            log(f"{folder.path} is already finished, and is left untouched. overwrite=true starts it over.")
        yield ActiveRun(run, world, is_new, is_finished)
