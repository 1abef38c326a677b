"""Starts the processes that a mode needs, and hands the settings to it."""

import atexit
import gc
import sys
from dataclasses import replace
from typing import Any

import transformers

from halotune.check import check
from halotune.console import say, speaks
from halotune.evaluate import evaluate
from halotune.export import export_run
from halotune.identity import as_dict
from halotune.job import plan_job
from halotune.label import label
from halotune.launch.accelerate_config import with_accelerates_choices
from halotune.launch.environment import processes_to_start
from halotune.launch.gpus import check_computes, check_gpus_are_available
from halotune.launch.group import joined
from halotune.launch.supervisor import supervise
from halotune.models.devices import reuse_freed_memory
from halotune.run import train
from halotune.sample import sample
from halotune.settings import ExportSettings, Settings
from halotune.trainers.world import World
from halotune.versions import known_conflicts

gc.freeze()  # The imports made a million objects, which each full collection would walk through again.
gc.enable()
atexit.register(gc.unfreeze)  # Or they are never freed, which triton reports as a leak.


def start(settings: Settings | ExportSettings, composed: dict[str, Any], arguments: list[str]) -> float | None:
    """Returns a training run's or an evaluation's `eval_metric`.

    `composed` is the configuration that gave these settings, for any processes that are started.
    """
    needs_device = isinstance(settings, Settings) and _runs_a_model(settings)
    if needs_device:
        check_gpus_are_available()
    if isinstance(settings, Settings) and _uses_every_device(settings) and (node := processes_to_start(settings)):
        return supervise(node, composed, arguments)
    if not (speaks() and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for conflict in known_conflicts():
        say(conflict)

    with joined() as world:
        if needs_device:
            check_computes(world.device)
        if world.device.type == "cpu":
            reuse_freed_memory()
        if isinstance(settings, Settings):
            settings = with_accelerates_choices(settings)
            if _uses_every_device(settings):
                run = {"train": train, "eval": evaluate, "sample": sample}[settings.mode]
                return run(settings, world, arguments)
        if world.is_first:
            _on_one_process(settings, world.alone(), arguments)
    return None


def _uses_every_device(settings: Settings) -> bool:
    return settings.mode in ("train", "eval", "sample") and not settings.server.url


def _runs_a_model(settings: Settings) -> bool:
    return _uses_every_device(settings) or (settings.mode == "label" and bool(settings.labeler.reward_model))


def _on_one_process(settings: Settings | ExportSettings, world: World, arguments: list[str]) -> None:
    if isinstance(settings, ExportSettings):
        export_run(settings, world)
    elif settings.mode == "check":
        check(settings, world)
    elif settings.mode == "sample":
        sample(settings, world, arguments)
    elif settings.mode == "label":
        label(settings, world, arguments)
    else:  # The training command with mode=export added: its settings say which run is meant.
        name = settings.exp_name or plan_job(replace(settings, mode="train"), world.device).settings.exp_name
        request = {key: getattr(settings, key) for key in ("cache_dir", "checkpoint", "save_dtype", "hub", "model")}
        export_run(ExportSettings(exp_name=str(name), loss=as_dict(settings)["loss"], **request), world)
