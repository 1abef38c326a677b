"""FINAL/README.md. It travels with the model, so it holds no row of data, absolute path or server's address."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import yaml

from halotune.core.atomic import write_text
from halotune.report.run_view import RunView
from halotune.storage.model_files import ModelFiles
from halotune.storage.run_folder import RunFolder

_PRIVATE = ("cache_dir", "judge.url", "wandb.", "hydra.")


def write_model_card(folder: RunFolder, final: Path, summary: dict[str, Any]) -> None:
    run = RunView.of(folder, summary)
    model, loss = run.config["model"], run.config["loss"]["name"]
    start = model["load_from"] or model["name_or_path"]
    header: dict[str, Any] = {"tags": ["halotune", loss]}
    if (final / "config.json").exists():
        task = "text-classification" if loss == "bradley-terry" else "text-generation"
        header |= {"library_name": "transformers", "pipeline_tag": task}
    if not PurePath(start).is_absolute():
        header["base_model"] = start
    origin = _code(_without_folders(start))
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n\n# {_code(_without_folders(run.config['exp_name']))}\n",
        f"{origin}, trained with {_code(loss)} by halotune, as it was after step {summary['saved_step']:,}. "
        f"{summary['changed_parameters']:,} parameters differ from the start. "
        f"Load it with {'transformers' if 'library_name' in header else '`halotune.load(path)`'}.\n",
        *_command(run),
        *_data(run),
        *_figures(run),
    ]
    with ModelFiles(final.parent).staging(replaces_all=False) as staging:
        (staging / final.name).mkdir()
        write_text(staging / final.name / "README.md", "\n".join(lines))


def _command(run: RunView) -> Iterator[str]:
    shown = [argument for argument in run.record.get("arguments", ()) if not argument.lstrip("+").startswith(_PRIVATE)]
    if shown:
        plain = (_without_folders(re.sub(r"^\+\+", "", argument)) for argument in shown)
        yield f"## Command\n\n    {' '.join(shlex.join(['halotune', *plain]).split())}\n"
    config = run.config
    yield (
        f"The peak learning rate was {config['lr']:g}, with {config['model']['batch_size']} examples a step, "
        f"in {config['precision']}.\n"
    )


def _data(run: RunView) -> Iterator[str]:
    columns = ("examples", "pairs", "desirable", "undesirable", "truncated")
    yield f"## Data\n\n{', '.join(_code(_without_folders(item)) for item in run.config['datasets'])}\n"
    yield f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|"
    for side, counts in run.data.items():
        yield f"| {side} | {' | '.join(f'{counts[name]:,}' for name in columns)} |"


def _figures(run: RunView) -> Iterator[str]:
    yield "\n## Held-out figures\n"
    if not run.after:
        yield "None were taken for these weights.\n"
        return
    yield f"On {run.n_evaluated:,} examples.\n\n| | before | after |\n|---|---|---|"
    for name, value in run.after.items():
        before = f"{run.before[name]:.4g}" if name in run.before else ""
        yield f"| {name.removeprefix('eval/')} | {before} | {value:.4g} |"
    yield ""


def _without_folders(text: str) -> str:
    """Of an absolute path, the last name stays; of a run's model, the run's name too."""
    return re.sub(r"(?<![\w./-])[~/][^,\]'\"]*?([^/,\]'\"]+(?:/FINAL|/adapter)?)/?(?=$|[,\]'\"])", r"\1", text)


def _code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"
