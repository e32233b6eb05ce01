"""The delta over training, in a few lines of Braille dots."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from twinrun.analysis.wording import count

_ROWS, _MOST_COLUMNS, _FEWEST_COLUMNS = 6, 60, 20
_GUTTER = 12


@dataclass(frozen=True)
class Plot:
    title: str
    picture: Text


def delta_plot(comparison: Mapping[str, Any], console: Console) -> Plot | None:
    """None where there is no curve, or the terminal has no room or no characters for one."""
    curves, columns = comparison.get("curves"), min(_MOST_COLUMNS, console.width - _GUTTER - 2)
    if not (curves and curves["delta"]) or columns < _FEWEST_COLUMNS or console.options.ascii_only:
        return None
    delta, axis, window = curves["delta"], curves["axis"], comparison["window"]
    points = [(x, y) for x, y in zip(delta["x"], delta["mean"], strict=True) if y is not None]
    if len(points) < 2:
        return None
    import plotille

    first, last = delta["start"], delta["end"]
    # The margin sets the least height, so that a tiny delta looks tiny.
    low = min(-comparison["margin"], *(y for _, y in points))
    high = max(comparison["margin"], *(y for _, y in points))
    right, top = 2 * columns - 1, 4 * _ROWS - 1

    def dot(x: float, y: float) -> tuple[int, int]:
        return round(min(max(x - first, 0) / (last - first), 1) * right), round(
            (y - low) / (high - low) * top
        )

    canvas = plotille.Canvas(columns, _ROWS, xmax=right + 1, ymax=top + 1)
    zero = dot(first, 0)[1]
    for x in range(0, right, 4):
        canvas.point(x, zero)
    for start, end in itertools.pairwise(points):
        canvas.line(*dot(*start), *dot(*end))

    unit = " %" if comparison["unit"] == "%" else ""
    labels = {_ROWS - 1 - zero // 4: "0", 0: f"{high:+.3g}{unit}", _ROWS - 1: f"{low:+.3g}{unit}"}
    lines = [
        f"{labels.get(row, ''):>{_GUTTER}} {'┤' if row in labels else '│'}{dots}".replace(
            "\u2800", " "
        ).rstrip()
        for row, dots in enumerate(canvas.plot().splitlines())
    ]
    inside = range(0)
    if window["points"]:
        inside = range(dot(window["start"], 0)[0] // 2, dot(window["end"], 0)[0] // 2 + 1)
    lines.append(f"{'':{_GUTTER}} └{''.join('━' if column in inside else '─' for column in range(columns))}")
    left = count(first, axis)
    lines.append(f"{'':{_GUTTER}}  {left}{f'{count(last, axis)} {axis}':>{columns - len(left)}}")
    title = "delta over training; ━ is the window" if window["points"] else "delta until the first divergence"
    return Plot(title, Text("\n".join(lines)))
