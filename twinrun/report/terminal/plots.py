"""The delta over training in Braille dots, and several deltas as a forest plot, in a few lines each."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from twinrun.formats.results import ComparisonResult
from twinrun.wording import count, printable

_ROWS, _MOST_COLUMNS, _FEWEST_COLUMNS = 6, 60, 20
_GUTTER = 12
_LONGEST_NAME = 24


@dataclass(frozen=True)
class Plot:
    title: str
    picture: Text


def forest_plot(comparisons: Sequence[ComparisonResult], console: Console) -> Plot | None:
    rows = [
        (
            printable(c.name)[-_LONGEST_NAME:],
            c.delta,
            [c.delta if end is None else end for end in c.ci or [None] * 2],
        )
        for c in comparisons
        if c.delta is not None
    ]
    gutter = max((len(name) for name, _, _ in rows), default=0)
    columns, margin = min(_MOST_COLUMNS, console.width - gutter - 4), comparisons[0].margin
    if not rows or columns < _FEWEST_COLUMNS or console.options.ascii_only:
        return None
    ends = [-margin, margin, *(end for _, _, interval in rows for end in interval)]
    low, high = min(ends), max(ends)

    def column(value: float) -> int:
        return round((value - low) / (high - low) * (columns - 1))

    lines = []
    for name, delta, (start, end) in rows:
        marks = {column(-margin): "┊", column(margin): "┊", column(0): "│"}
        marks |= dict.fromkeys(range(column(start), column(end) + 1), "━") | {column(delta): "●"}
        lines.append(f"  {name:>{gutter}}  {''.join(marks.get(at, ' ') for at in range(columns))}".rstrip())
    left, unit = f"{low:+.3g}", " %" if comparisons[0].unit == "%" else ""
    lines.append(f"  {'':{gutter}}  {left}{f'{high:+.3g}{unit}':>{columns - len(left)}}")
    return Plot("each delta and its 95 % interval; │ is 0 and ┊ the margin", Text("\n".join(lines)))


def delta_plot(comparison: ComparisonResult, console: Console) -> Plot | None:
    """Plot the delta over training in characters.

    None where there is no curve, or the terminal has no room or no characters for one.
    """
    curves, columns = comparison.curves, min(_MOST_COLUMNS, console.width - _GUTTER - 2)
    if not (curves and curves.delta) or columns < _FEWEST_COLUMNS or console.options.ascii_only:
        return None
    delta, axis, window = curves.delta, curves.axis, comparison.window
    points = [(x, y) for x, y in zip(delta.x, delta.mean, strict=True) if y is not None]
    if len(points) < 2:
        return None
    import plotille

    first, last = delta.start, delta.end
    # The margin sets the least height, so that a tiny delta looks tiny.
    # One pair's band is drawn, since it comes from this very curve.
    band = [y for y in comparison.noise_band or () if y is not None] * (comparison.method == "scatter")
    low = min(-comparison.margin, *band, *(y for _, y in points))
    high = max(comparison.margin, *band, *(y for _, y in points))
    right, top = 2 * columns - 1, 4 * _ROWS - 1

    def dot(x: float, y: float) -> tuple[int, int]:
        return round(min(max(x - first, 0) / (last - first), 1) * right), round(
            (y - low) / (high - low) * top
        )

    canvas = plotille.Canvas(columns, _ROWS, xmax=right + 1, ymax=top + 1)
    zero = dot(first, 0)[1]
    for x in range(0, right, 4):
        canvas.point(x, zero)
    for y, ends in itertools.product(band, filter(None, [window.ends])):
        for x in range(dot(ends[0], y)[0], dot(ends[1], y)[0], 2):
            canvas.point(x, dot(first, y)[1])
    for start, end in itertools.pairwise(points):
        canvas.line(*dot(*start), *dot(*end))

    unit = " %" if comparison.unit == "%" else ""
    labels = {_ROWS - 1 - zero // 4: "0", 0: f"{high:+.3g}{unit}", _ROWS - 1: f"{low:+.3g}{unit}"}
    lines = [
        f"{labels.get(row, ''):>{_GUTTER}} {'┤' if row in labels else '│'}{dots}".replace(
            "\u2800", " "
        ).rstrip()
        for row, dots in enumerate(canvas.plot().splitlines())
    ]
    inside = range(0)
    if window.ends:
        inside = range(dot(window.ends[0], 0)[0] // 2, dot(window.ends[1], 0)[0] // 2 + 1)
    lines.append(f"{'':{_GUTTER}} └{''.join('━' if column in inside else '─' for column in range(columns))}")
    left = count(first, axis)
    lines.append(f"{'':{_GUTTER}}  {left}{f'{count(last, axis)} {axis}':>{columns - len(left)}}")
    title = "delta over training; ━ is the window" if window.points else "delta until the first divergence"
    return Plot(title + ", with the noise band dotted" * bool(band), Text("\n".join(lines)))
