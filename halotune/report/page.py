"""Writes report.html for one run or several. The page needs no JavaScript and no network."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import cycle, product, starmap
from pathlib import Path
from statistics import median
from typing import Any

import xxhash

from halotune.core.atomic import write_text
from halotune.core.console import gigabytes, log
from halotune.core.errors import UsageError
from halotune.report import verdict
from halotune.report.charts import COLOURS, JINJA, Line, chart
from halotune.report.run_view import RunView
from halotune.runs.settings import ReportSettings
from halotune.settings import dotted
from halotune.storage.run_folder import REPORT, RunFolder, check_may_replace

# Each chart's metrics. The held-out value of each, eval/NAME, is drawn in the same chart.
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
    "Tokens per second": ["tokens_per_second"],
}
_COUNTS = ("examples", "pairs", "desirable", "undesirable", "truncated_prompts", "truncated_replies", "duplicates")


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
    """Pass `summary` for a single run that has not written summary.json yet."""
    runs = [RunView(folder, summary) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder.path)
    settings = _table(runs, lambda run: dotted(run.config))
    differing = {name: cells for name, cells in settings.items() if len(set(cells)) > 1 and name != "exp_name"}
    tables = {
        "Settings that differ": differing,
        "Held-out metrics": _table(runs, _metrics),
        "Data": _table(runs, _data),
        "Speed and memory": _table(runs, _speed),
    }
    template = JINJA.get_template("report.html.jinja")
    page = template.render(runs=runs, verdict=verdict, charts=list(_charts(runs)), tables=tables, settings=settings)
    check_may_replace(path)
    write_text(path, page)


def _charts(runs: list[RunView]) -> Iterator[str]:
    """With one run, each metric has its own colour. With several, each run has a colour and each metric a chart."""
    trained = [(run, colour) for run, colour in zip(runs, cycle(COLOURS)) if run.is_training]
    for title, metrics in _CHARTS.items():
        lines = defaultdict[str, list[Line]](list)
        for (metric, metric_colour), (run, run_colour) in product(zip(metrics, COLOURS, strict=False), trained):
            heading = f"{title}: {metric.rpartition('/')[2]}" if runs[1:] and metrics[1:] else title
            name, colour = (run.name, run_colour) if runs[1:] else (metric, metric_colour)
            if points := run.curves.get(metric):
                lines[heading].append(Line(name, points, colour))
            if points := run.curves.get(f"eval/{metric}"):
                lines[heading].append(Line(f"{name}, held out", points, colour, has_markers=True))
        yield from starmap(chart, lines.items())


def _table(runs: list[RunView], cells_of: Callable[[RunView], dict[str, Any]]) -> dict[str, list[str]]:
    """Maps each row's title to its cell for each run."""
    columns = list(map(cells_of, runs))
    return {title: [str(column.get(title, "")) for column in columns] for column in columns for title in column}


def _metrics(run: RunView) -> dict[str, str]:
    before = run.before
    return {
        name.removeprefix("eval/"): f"{before[name]:.4g} → {value:.4g}" if name in before else f"{value:.4g}"
        for name, value in run.after.items()
    }


def _data(run: RunView) -> dict[str, str]:
    cells: dict[str, str] = {}
    for split, counts in run.data.items():
        if run.is_training or split == "test":
            shown = {name.replace("_", " "): counts[name] for name in _COUNTS if counts[name] or "truncated" in name}
            shown |= {f"dropped for {reason}": count for reason, count in counts["dropped"].items()}
            cells |= {f"{split}: {name}": f"{count:,}" for name, count in shown.items()}
    return cells


def _speed(run: RunView) -> dict[str, str]:
    cells: dict[str, str] = {}
    summary = run.summary
    if seconds := run.values("seconds"):
        cells["steps"] = f"{len(seconds):,}"
        cells["training time"] = str(timedelta(seconds=round(sum(seconds))))
        cells["tokens per second (median)"] = f"{median(run.values('tokens_per_second')):,.0f}"
    if "peak_memory_bytes" in summary:
        cells["peak memory per process"] = gigabytes(summary["peak_memory_bytes"])
        cells["processes"] = f"{summary['world_size']} ({summary['distributed']})"
        cells["precision"] = f"{summary['precision']}, {summary['attention']} attention"
    return cells
