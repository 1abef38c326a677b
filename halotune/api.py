"""Starts the processes that a mode needs, and hands the settings to it."""

import atexit
import gc
import sys
from dataclasses import replace
from typing import Any

import transformers

from halotune.commands.check import check
from halotune.commands.evaluate import evaluate
from halotune.commands.export import export_run
from halotune.commands.job import plan_job
from halotune.commands.label import label
from halotune.commands.sample import sample
from halotune.commands.train import train
from halotune.core.console import is_rank_zero, log
from halotune.core.versions import known_conflicts
from halotune.runs.identity import as_dict
from halotune.runs.settings import ExportSettings, Settings
from halotune.runtime.accelerate_config import with_accelerates_choices
from halotune.runtime.devices import reuse_freed_memory
from halotune.runtime.environment import processes_to_start
from halotune.runtime.gpus import check_computes, check_gpus_are_available
from halotune.runtime.group import process_group
from halotune.runtime.supervisor import supervise
from halotune.runtime.world import World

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
    if not (is_rank_zero() and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for conflict in known_conflicts():
        log(conflict)

    with process_group() as world:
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
