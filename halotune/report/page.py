"""report.html: one run or several, on a page that needs no script and no network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cache
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import Any

import xxhash
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halotune.core.atomic import write_text
from halotune.core.console import gigabytes, log
from halotune.core.errors import UsageError
from halotune.report.charts import COLOURS, Chart, Line, chart
from halotune.report.run_view import RunView
from halotune.report.verdict import verdict_on
from halotune.runs.settings import ReportSettings
from halotune.settings import dotted
from halotune.storage.run_folder import REPORT, RunFolder, check_may_replace

# Each chart's figures. One that training logs is drawn with its held-out twin.
_CHARTS = {
    "Loss": ["loss"],
    "Rewards": ["rewards/chosen", "rewards/rejected"],
    "KL estimate": ["kl_raw"],
    "Accuracy": ["accuracy"],
    "Perplexity of good replies": ["perplexity"],
    "Win rate": ["win_rate"],
    "Overlap with reference replies": ["bleu", "rougeL"],
    "Gradient norm": ["grad_norm"],
    "Learning rate": ["lr"],
    "Tokens a second": ["tokens_per_second"],
}
_COUNTS = ("examples", "pairs", "desirable", "undesirable", "truncated_prompts", "truncated_replies", "duplicates")

Table = dict[str, list[str]]
"""Each row's title, and its cell for each run."""


def compare_runs(settings: ReportSettings) -> None:
    """mode=report."""
    root, names = Path(settings.cache_dir).expanduser(), settings.runs or tuple(filter(None, [settings.exp_name]))
    if not names:
        raise UsageError("mode=report needs runs: a list of names or folders, as in runs=[first,second].")
    folders = [RunFolder(root / name if (root / name).is_dir() else Path(name).expanduser()) for name in names]
    for folder in folders:
        record = folder.record()
        if not (record and record.get("mode", "train") in ("train", "eval") and folder.config()):
            raise UsageError(f"runs: there is no training run or evaluation in {folder.path}. Check it and cache_dir.")
    derived = root / f"report-{xxhash.xxh3_64_hexdigest(repr(names).encode())[:8]}"
    target = RunFolder(root / settings.exp_name if settings.exp_name else derived if names[1:] else folders[0].path)
    if target.record() and [target.path.resolve()] != [folder.path.resolve() for folder in folders]:
        raise UsageError(f"{target.path} holds a run, whose own report this would replace. Use another exp_name.")
    try:
        target.path.mkdir(parents=True, exist_ok=True)
        write_report(folders, target.path / REPORT)
    except OSError as error:
        raise UsageError(f"Cannot write to {target.path}: {error.strerror}. Set exp_name and cache_dir.") from None
    log(f"Report: {target.path / REPORT}")


def write_report(folders: list[RunFolder], path: Path, summary: dict[str, Any] | None = None) -> None:
    """`summary` is for a single run that has yet to write its own."""
    runs = [RunView.of(folder, summary) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        runs = [replace(run, name=str(folder.path)) for run, folder in zip(runs, folders, strict=True)]
    settings = _table(runs, lambda run: dotted(run.config))
    tables = {
        "Held-out figures": _table(runs, _figures),
        "Data": _table(runs, _data),
        "Speed and memory": _table(runs, _speed),
    }
    differing = {name: cells for name, cells in settings.items() if len(set(cells)) > 1 and name != "exp_name"}
    page = render(
        "report.html.jinja",
        runs=runs,
        verdicts=list(map(verdict_on, runs)),
        charts=list(_charts(runs)),
        tables={"Settings that differ": differing, **tables},
        settings=settings,
    )
    check_may_replace(path)
    write_text(path, page)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def _charts(runs: list[RunView]) -> Iterator[Chart]:
    """A single run's figures share a chart, each in its colour. Of several runs, each has its colour."""
    trained = [(run, colour) for run, colour in zip(runs, cycle(COLOURS)) if run.is_training]
    for title, figures in _CHARTS.items():
        lines: dict[str, list[Line]] = {}
        for (figure, figures_colour), (run, runs_colour) in product(zip(figures, COLOURS, strict=False), trained):
            heading = f"{title}: {figure.rpartition('/')[2]}" if runs[1:] and figures[1:] else title
            look = (run.name, runs_colour) if runs[1:] else (figure, figures_colour)
            lines.setdefault(heading, []).extend(_lines(run, figure, *look))
        yield from (chart(heading, found) for heading, found in lines.items() if found)


def _lines(run: RunView, figure: str, name: str, colour: str) -> Iterator[Line]:
    if figure in run.curves:
        yield Line(name, run.curves[figure], colour)
    if f"eval/{figure}" in run.curves:
        yield Line(f"{name}, held out", run.curves[f"eval/{figure}"], colour, is_marked=True)


def _table(runs: list[RunView], cells_of: Callable[[RunView], dict[str, Any]]) -> Table:
    columns = list(map(cells_of, runs))
    return {title: [str(column.get(title, "")) for column in columns] for column in columns for title in column}


def _figures(run: RunView) -> dict[str, str]:
    before = run.before
    return {
        name.removeprefix("eval/"): f"{before[name]:.4g} → {value:.4g}" if name in before else f"{value:.4g}"
        for name, value in run.after.items()
    }


def _data(run: RunView) -> dict[str, str]:
    cells: dict[str, str] = {}
    for side, counts in run.data.items():
        if run.is_training or side == "test":
            shown = {name.replace("_", " "): counts[name] for name in _COUNTS if counts[name] or "truncated" in name}
            shown |= {f"dropped for {reason}": count for reason, count in counts["dropped"].items()}
            cells |= {f"{side}: {name}": f"{count:,}" for name, count in shown.items()}
    return cells


def _speed(run: RunView) -> dict[str, str]:
    cells: dict[str, str] = {}
    summary = run.summary
    if seconds := run.values("seconds"):
        cells["steps"] = f"{len(seconds):,}"
        cells["time in steps"] = str(timedelta(seconds=round(sum(seconds))))
        cells["tokens a second (median)"] = f"{median(run.values('tokens_per_second')):,.0f}"
    if "peak_memory_bytes" in summary:
        cells["peak memory a process"] = gigabytes(summary["peak_memory_bytes"])
        cells["processes"] = f"{summary['world_size']} ({summary['distributed']})"
        cells["arithmetic"] = f"{summary['precision']}, {summary['attention']} attention"
    return cells
