"""Writes FINAL/README.md. It is shared with the model, so it has no data rows, absolute paths or server URLs."""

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
    run = RunView(folder, summary)
    model, loss = run.config["model"], run.config["loss"]["name"]
    start = model["load_from"] or model["name_or_path"]
    header: dict[str, Any] = {"tags": ["halotune", loss]}
    if (final / "config.json").exists():
        task = "text-classification" if loss == "bradley-terry" else "text-generation"
        header |= {"library_name": "transformers", "pipeline_tag": task}
    if not PurePath(start).is_absolute():
        header["base_model"] = start
    origin = _code(_strip_paths(start))
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n\n# {_code(_strip_paths(run.config['exp_name']))}\n",
        f"{origin}, trained with {_code(loss)} by halotune and saved after step {summary['saved_step']:,}. "
        f"{summary['changed_parameters']:,} parameters differ from the starting model. "
        f"Load it with {'transformers' if 'library_name' in header else '`halotune.load(path)`'}.\n",
        *_command(run),
        *_data(run),
        *_metrics(run),
    ]
    with ModelFiles(final.parent).staging(replaces_all=False) as staging:
        (staging / final.name).mkdir()
        write_text(staging / final.name / "README.md", "\n".join(lines))


def _command(run: RunView) -> Iterator[str]:
    shown = [argument for argument in run.record.get("arguments", ()) if not argument.lstrip("+").startswith(_PRIVATE)]
    if shown:
        plain = (_strip_paths(re.sub(r"^\+\+", "", argument)) for argument in shown)
        yield f"## Command\n\n    {' '.join(shlex.join(['halotune', *plain]).split())}\n"
    lr, batch_size, precision = run.config["lr"], run.config["model"]["batch_size"], run.config["precision"]
    yield f"The peak learning rate was {lr:g}, the batch size {batch_size} and the precision {precision}.\n"


def _data(run: RunView) -> Iterator[str]:
    columns = ("examples", "pairs", "desirable", "undesirable", "truncated")
    yield f"## Data\n\n{', '.join(_code(_strip_paths(item)) for item in run.config['datasets'])}\n"
    yield f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|"
    for split, counts in run.data.items():
        yield f"| {split} | {' | '.join(f'{counts[name]:,}' for name in columns)} |"


def _metrics(run: RunView) -> Iterator[str]:
    yield "\n## Held-out metrics\n"
    if not run.after:
        yield "These weights were not evaluated.\n"
        return
    yield f"On {run.n_evaluated:,} examples.\n\n| | before | after |\n|---|---|---|"
    for name, value in run.after.items():
        before = f"{run.before[name]:.4g}" if name in run.before else ""
        yield f"| {name.removeprefix('eval/')} | {before} | {value:.4g} |"
    yield ""


def _strip_paths(text: str) -> str:
    """Shortens each absolute path to its last component, or to RUN/FINAL or RUN/adapter for a run's model."""
    return re.sub(r"(?<![\w./-])[~/][^,\]'\"]*?([^/,\]'\"]+(?:/FINAL|/adapter)?)/?(?=$|[,\]'\"])", r"\1", text)


def _code(text: str) -> str:
    return f"`{' '.join(text.replace('`', ' ').split())}`"
