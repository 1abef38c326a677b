"""Line charts as SVG."""

import math
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from halotune.report.run_view import Points

LEFT, RIGHT, TOP, BOTTOM = 58, 468, 30, 220
MAX_POINTS = 300
# The Okabe-Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_LOADER = FileSystemLoader(Path(__file__).parent)
JINJA = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


class Line(NamedTuple):
    name: str
    points: Points
    colour: str
    has_markers: bool = False


def chart(title: str, lines: list[Line], x_title: str = "step") -> str:
    lines = [line._replace(points=_downsample(line.points)) for line in lines]
    xs = _ticks([x for line in lines for x, _ in line.points], min_step=x_title == "step")
    ys = _ticks([y for line in lines for _, y in line.points], min_step=0)
    return JINJA.get_template("chart.svg.jinja").render(
        title=title,
        x_title=x_title,
        lines=lines,
        x_ticks=xs,
        y_ticks=ys,
        pixel_x=lambda x: round(LEFT + (x - xs[0]) / (xs[-1] - xs[0]) * (RIGHT - LEFT), 1),
        pixel_y=lambda y: round(BOTTOM + (y - ys[0]) / (ys[-1] - ys[0]) * (TOP - BOTTOM), 1),
    )


def _downsample(points: Points) -> Points:
    """Averages a long run's steps in groups, so that the page stays small."""
    groups = batched(points, math.ceil(len(points) / MAX_POINTS))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(values: list[float], min_step: float) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, min_step, 1e-4 * max(abs(low), abs(high))) or 1
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]
