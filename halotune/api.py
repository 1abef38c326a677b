"""Runs any mode from Python, given a composed config. Failures are raised as `HalotuneError`."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

# Lazy, so that --help, a mistake in the settings and mode=report do not wait for transformers.
lazy import transformers

from halotune.core.console import is_rank_zero, log
from halotune.runs.settings import ExportSettings, ReportSettings, Settings
from halotune.runs.validation import changed_settings, check_config
lazy from halotune.commands.check import check
lazy from halotune.commands.evaluate import evaluate
lazy from halotune.commands.export import export
lazy from halotune.commands.label import label
lazy from halotune.commands.sample import sample
lazy from halotune.commands.train import train
lazy from halotune.core.versions import known_conflicts
lazy from halotune.report.page import compare_runs
lazy from halotune.runtime.accelerate_config import apply_accelerate_config
lazy from halotune.runtime.devices import reuse_freed_memory, without_cudnn_attention
lazy from halotune.runtime.environment import processes_to_start
lazy from halotune.runtime.gpus import check_computes, check_gpus_are_available
lazy from halotune.runtime.group import process_group
lazy from halotune.runtime.supervisor import supervise

Config = dict[str, Any]
Command = Callable[[], float | None]


def run(config: Config) -> float | None:
    """`config` is `validation.defaults()` with changes. Returns the `eval_metric` of training or of an evaluation."""
    return prepare(config, (), changed_settings(config))()


def prepare(config: Config, arguments: Sequence[str], explicit: Sequence[str]) -> Command:
    """Validates the config and imports the code that it needs. Call the result to run it.

    `arguments` are recorded in run.json. The `explicit` settings win over those saved with a run's model.
    """
    return prepare_checked(*check_config(config, explicit), arguments)


def prepare_checked(
    settings: Settings | ExportSettings | ReportSettings, config: Config, arguments: Sequence[str]
) -> Command:
    """`config` is what gave these settings. It is sent to any worker processes."""
    if isinstance(settings, ReportSettings):
        return partial(compare_runs, settings)
    if _needs_device(settings):
        check_gpus_are_available()
    if isinstance(settings, Settings) and _uses_all_ranks(settings) and (node := processes_to_start(settings)):
        return partial(supervise, node, config, arguments)
    modes = {"train": train, "eval": evaluate, "sample": sample, "label": label, "check": check, "export": export}
    recorded = () if config["mode"] in ("check", "export") else (arguments,)  # These two write no run.json.
    return partial(_run_here, modes[config["mode"]], settings, *recorded)


def _run_here(mode: Any, settings: Settings | ExportSettings, *recorded: Sequence[str]) -> float | None:
    if not (is_rank_zero() and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for conflict in known_conflicts():
        log(conflict)

    with process_group() as world, without_cudnn_attention():
        if _needs_device(settings):
            check_computes(world.device)
        if world.device.type == "cpu":
            reuse_freed_memory()
        if isinstance(settings, Settings):
            settings = apply_accelerate_config(settings)
        if _uses_all_ranks(settings):
            return mode(settings, world, *recorded)
        if world.is_rank_zero:
            mode(settings, world.alone(), *recorded)
    return None


def _uses_all_ranks(settings: Settings | ExportSettings) -> bool:
    return isinstance(settings, Settings) and settings.mode in ("train", "eval", "sample") and not settings.server.url


def _needs_device(settings: Settings | ExportSettings) -> bool:
    labels_locally = isinstance(settings, Settings) and settings.mode == "label" and settings.labeler.reward_model
    return _uses_all_ranks(settings) or bool(labels_locally)
