"""The command line. It imports nothing heavy until the settings are composed, so that --help is quick."""

import gc
import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from halotune.core.console import is_rank_zero
from halotune.core.errors import HalotuneError, UsageError, did_you_mean, first_line
from halotune.core.user_code import is_import_path
from halotune.runs.saved_config import with_runs_settings
from halotune.runs.settings import ExportSettings, ReportSettings, Settings
from halotune.runs.validation import check_settings, check_some_settings, defaults
from halotune.runtime.hard_exit import hard_exit
from halotune.settings import dotted
lazy from halotune.api import start
lazy from halotune.report.page import compare_runs

ConfigStore.instance().store(name="defaults_of_settings", node=defaults())


@hydra.main(config_path="pkg://halotune.config", config_name="config", version_base="1.3")
def _hydra_program(config: DictConfig) -> float | None:
    """What it returns goes to a sweeper."""
    with reporting():  # Here too, or Hydra would add a line of its own to the message.
        job = HydraConfig.get()
        overrides = list(job.overrides.task)
        if job.mode == RunMode.MULTIRUN and config.get("exp_name"):  # Derived names differ by themselves.
            config.exp_name = f"{config.exp_name}-{job.job.num}"
            overrides.append(f"++exp_name='{config.exp_name}'")
        composed = _composed(config, overrides)
        settings = _checked(composed)

        if isinstance(settings, ReportSettings):
            compare_runs(settings)
            return None

        return start(settings, composed, [*_config_flags(), *overrides])


def _composed(config: DictConfig, overrides: list[str]) -> dict[str, Any]:
    composed: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if not {"mode", "model", "server"} <= composed.keys():
        name = HydraConfig.get().job.config_name
        raise UsageError(f"The config file {name} lacks halotune's defaults. Begin it with defaults: [config, _self_]")
    if composed["mode"] not in ("sample", "eval"):
        return composed
    given = [override.lstrip("+").partition("=")[0] for override in overrides]
    if _config_flags():  # What the user's own file changes is as good as typed.
        usual = dotted(defaults())
        given += [name for name, value in dotted(composed).items() if value not in (usual.get(name), [])]
    return with_runs_settings(composed, given)


def _config_flags() -> list[str]:
    """Those that chose the config file. A run records them with its overrides."""
    job = HydraConfig.get()
    paths = {source.provider: source.path for source in job.runtime.config_sources}
    flags = {
        "config-path": paths.get("main"),
        "config-dir": paths.get("command-line"),
        "config-name": job.job.config_name,
    }
    return [f"--{flag}={value}" for flag, value in flags.items() if value not in (None, "halotune.config", "config")]


def _checked(composed: dict[str, Any]) -> Settings | ExportSettings | ReportSettings:
    mode = composed["mode"]
    if mode == "export" and composed["exp_name"]:
        return check_some_settings(ExportSettings, composed)
    if mode == "report":
        return check_some_settings(ReportSettings, composed)
    if mode in ("train", "check", "export") and "_target_" not in composed.get("loss", {}):
        raise _missing("exp_name=RUN" if mode == "export" else "loss=kto")
    is_named = composed["model"]["name_or_path"] or composed["model"]["load_from"] or composed["server"]["url"]
    if mode != "label" and not is_named and not HydraConfig.get().runtime.choices.get("model"):
        raise _missing("model.load_from=RUN or model=smollm135m" if mode in ("sample", "eval") else "model=smollm135m")
    return check_settings(composed)


def _missing(example: str) -> UsageError:
    return UsageError(f"{re.split('[.=]', example)[0]} is required, as in {example}. --help lists the choices.")


def main(arguments: list[str] | None = None) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and the message and exit status are ours.
    # Hydra takes overrides only in one stretch, and the SLURM scripts add theirs after the user's flags.
    sys.argv[1:] = sorted(map(_forced, arguments or sys.argv[1:] or ["--help"]), key=_is_no_override)
    if arguments is None:
        gc.disable()  # Until modes.py is imported: collecting among the imports' objects takes a second.
    with reporting():
        _hydra_program()
    if arguments is None and os.environ.get("WORLD_SIZE", "1") != "1":
        hard_exit(0)


@contextmanager
def reporting() -> Iterator[None]:
    """Ends the program with a failure's message and status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Data is shown, and a batch job's locale may be ASCII.
    try:
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(_hydra_complaint(error)) from None
    except HalotuneError as error:
        is_nodes_first = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
        if is_rank_zero() or (getattr(error, "is_of_one_node", False) and is_nodes_first):
            print(f"halotune: {error}", file=sys.stderr)
        else:  # The first process has the same error. Leaving at once could get it ended before it has said so.
            time.sleep(5)
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _is_no_override(argument: str) -> bool:
    return not re.match(r"~\w|\+*[A-Za-z_][\w./@]*=", argument)


def _forced(argument: str) -> str:
    """Lets Hydra accept any key. The schema then judges it, so that a typo has one message, with or without ++."""
    match = re.match(r"\+{0,2}([A-Za-z_][\w.]*)=", argument)
    if not match or match[1].partition(".")[0] == "hydra":
        return argument
    if match[1] == "judge.criteria" and not argument[match.end() :].startswith(("'", '"')):
        text = argument[match.end() :].replace("${", "\\${")  # Prose, whose commas and brackets are not Hydra's.
        return f"++judge.criteria={QuotedString(text, Quote.single).with_quotes()}"
    if match[1] == "loss" and is_import_path(argument[match.end() :]):
        return f"++loss._target_={argument[match.end() :]}"
    return ("" if match[1] in ("loss", "model") else "++") + argument.lstrip("+")


def _hydra_complaint(error: Exception) -> str:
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
