"""The command line: composes the config with Hydra, calls `halotune.api`, and turns errors into exit statuses."""

import atexit
import gc
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halotune import api
from halotune.core.console import is_rank_zero
from halotune.core.errors import HalotuneError, UsageError, WorkerFailed, did_you_mean, first_line
from halotune.core.user_code import is_import_path
from halotune.runs.validation import changed_settings, defaults
from halotune.runtime.hard_exit import hard_exit

ConfigStore.instance().store(name="defaults_of_settings", node=defaults())


@hydra.main(config_path="pkg://halotune.config", config_name="config", version_base="1.3")
def _hydra_program(config: DictConfig) -> float | None:
    """Hydra passes the return value to its sweeper."""
    with exit_on_error():  # Here too, or Hydra would add a line of its own to the message.
        job = HydraConfig.get()
        overrides = list(job.overrides.task)
        if job.mode == RunMode.MULTIRUN and config.get("exp_name"):  # Derived names are already unique.
            config.exp_name = f"{config.exp_name}-{job.job.num}"
            overrides.append(f"++exp_name='{config.exp_name}'")
        composed: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        flags = _config_flags()
        explicit = [override.lstrip("+").partition("=")[0] for override in overrides]
        if flags:  # What the user's own config file sets counts as if it were on the command line.
            explicit += [*changed_settings(composed), *filter(job.runtime.choices.get, ["model"])]
        command = api.prepare(composed, [*flags, *overrides], explicit)
        resume_gc()
        return command()


def _config_flags() -> list[str]:
    """The flags that chose a config file other than the default. run.json records them with the overrides."""
    job = HydraConfig.get()
    paths = {source.provider: source.path for source in job.runtime.config_sources}
    flags = {
        "config-path": paths.get("main"),
        "config-dir": paths.get("command-line"),
        "config-name": job.job.config_name,
    }
    return [f"--{flag}={value}" for flag, value in flags.items() if value not in (None, "halotune.config", "config")]


def main(arguments: list[str] | None = None) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, so that we choose the message and exit status.
    # Hydra needs the overrides next to each other, but the SLURM scripts add theirs after the user's flags.
    sys.argv[1:] = sorted(map(_as_hydra_override, arguments or sys.argv[1:] or ["--help"]), key=_is_not_override)
    if arguments is None:
        gc.disable()  # Until the imports are done: collections during them would take a second.
    with exit_on_error():
        _hydra_program()
    if arguments is None and os.environ.get("WORLD_SIZE", "1") != "1":
        hard_exit(0)


@cache
def resume_gc() -> None:
    gc.freeze()  # The imports made a million objects, which each full collection would walk through again.
    gc.enable()
    atexit.register(gc.unfreeze)  # Otherwise they are never freed, which triton reports as a leak.


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Prints a `HalotuneError` without a traceback, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Data gets printed, and a batch job's locale may be ASCII.
    try:
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(_explain_hydra_error(error)) from None
    except WorkerFailed as error:  # The worker has printed the reason.
        sys.exit(error.status)
    except HalotuneError as error:
        local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
        if is_rank_zero() or (error.is_node_local and local_rank == "0"):
            print(f"halotune: {error}", file=sys.stderr)
        else:  # Rank 0 has the same error. Exiting at once could make the launcher kill it before it prints.
            time.sleep(5)
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _is_not_override(argument: str) -> bool:
    return not re.match(r"~\w|\+*[A-Za-z_][\w./@]*=", argument)


def _as_hydra_override(argument: str) -> str:
    """Makes Hydra accept any key. We validate keys ourselves, so a typo gets the same message with or without ++."""
    match = re.match(r"\+{0,2}([A-Za-z_][\w.]*)=", argument)
    if not match or match[1].partition(".")[0] == "hydra":
        return argument
    if match[1] == "judge.criteria" and not argument[match.end() :].startswith(("'", '"')):
        text = argument[match.end() :].replace("${", "\\${")  # Free text: Hydra must not parse its commas.
        return f"++judge.criteria={QuotedString(text, Quote.single).with_quotes()}"
    if match[1] == "loss" and is_import_path(argument[match.end() :]):
        return f"++loss._target_={argument[match.end() :]}"
    return ("" if match[1] in ("loss", "model") else "++") + argument.lstrip("+")


def _explain_hydra_error(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.partition("/")
        for argument in sys.argv:
            name = argument.removeprefix(f"{group}=") if argument.startswith(f"{group}=") else name
        other = f" For any other model: model=hf model.name_or_path={name}" if group == "model" else ""
        choices = ", ".join(error.options)
        return f"There is no {group}={name}.{did_you_mean(name, error.options)} The choices: {choices}.{other}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the argument {error.override.lstrip('+')}. Write name=value, with no spaces in a list. "
            "Quote a value that holds spaces, brackets or letters outside ASCII: 'datasets=[\"my data.jsonl\"]'."
        )
    return first_line(error)
