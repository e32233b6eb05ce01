"""Charts as image files."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from functools import partial

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure

from twinrun.formats.results import ComparisonResult, Result
from twinrun.report.drawing import ablation_charts, charts
from twinrun.report.drawing.charts import INK, MUTED, NOISE, Chart
from twinrun.report.drawing.svg import as_svg
from twinrun.report.words import content

WIDE, NARROW, HEIGHT = 8.6, 4.2, 3.0
"""In inches. Two narrow figures fill a desktop's page, and one is still legible on a phone."""
_PNG_DPI, _PNG_PANELS = 130, (5.9, 4.6)
_PANELS_A_ROW, _MOST_TUNING_PANELS = 3, 6
_STYLE = {
    # A `$` in a run's name is a dollar.
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": NOISE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.unicode_minus": False,
    "grid.color": "#e3e7ed",
    "grid.linewidth": 0.6,
    "xtick.color": NOISE,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.5,
    # Text stays text, so the browser supplies any alphabet.
    "svg.fonttype": "none",
    "svg.hashsalt": "twinrun",
}
_INCHES_PER_LETTER, _INCHES_PER_KEY = 0.062, 0.45
_INCHES_PER_LEGEND_ROW = 0.19
_MARGIN_INCHES = (0.95, 0.3, 0.2, 0.55)
"""Left, right, top and bottom."""


def svg(chart: Chart, width: float = NARROW, height: float = HEIGHT) -> bytes:
    with _styled():
        figure = Figure((width, height), layout="constrained")
        _draw(figure, chart, width)
        return as_svg(figure)


def quick_svg(chart: Chart) -> bytes:
    """Draw a chart as SVG with fixed, wide margins. Fitting them is a third of a chart's time."""
    with _styled():
        return as_svg(_with_fixed_margins(chart))


def _with_fixed_margins(chart: Chart) -> Figure:
    figure = Figure((NARROW, HEIGHT))
    legend_rows = _draw(figure, chart, NARROW)
    left, right, top, bottom = _MARGIN_INCHES
    bottom += legend_rows * _INCHES_PER_LEGEND_ROW
    figure.subplots_adjust(
        left=left / NARROW, right=1 - right / NARROW, top=1 - top / HEIGHT, bottom=bottom / HEIGHT
    )
    return figure


def png(chart: Chart) -> bytes:
    with _styled():
        figure = Figure((WIDE, HEIGHT + 0.4), layout="constrained")
        _draw(figure, chart, WIDE)
        return _as_png(figure)


def forest_height(result: Result) -> float:
    return 1.0 + 0.52 * len(charts.forest_rows(result))


def main_figure(result: Result) -> bytes:
    """Draw the PNG for a pull request: the intervals beside the delta, or a diverged run's curves."""
    if result.trend or any(c.tuning for c in result.comparisons):
        return _ablation_figure(result)
    primary, panels = result.comparisons[0], list[Chart]()
    if charts.forest_rows(result):
        panels.append(lambda axes: charts.forest(axes, result))
    elif primary.curves:
        panels.append(lambda axes: charts.run_curves(axes, primary))
    drawn = [c for c in result.comparisons if c.curves and c.curves.delta]
    if len(drawn) > 1:
        # One frame has one axis, window and margin.
        alike = [c for c in drawn if _frame(c) == _frame(drawn[0])]
        panels.append(lambda axes: charts.family_deltas(axes, alike))
    elif drawn:
        panels.append(lambda axes: charts.delta(axes, drawn[0]))
    widths = _PNG_PANELS[: len(panels) or 1]
    with _styled():
        figure = Figure((sum(widths), max(HEIGHT, forest_height(result)) + 0.3))
        figure.set_layout_engine("constrained", w_pad=0.14, h_pad=0.1)
        parts = figure.subfigures(1, len(widths), width_ratios=widths, squeeze=False)[0]
        for part, panel, width in zip(parts, panels, widths, strict=False):
            _draw(part, panel, width)
        return _as_png(figure, {"Title": ascii(content.headline(result))})


def _ablation_figure(result: Result) -> bytes:
    """Draw the first trend, or else the intervals, above the first charts of tuning."""
    top = [(title, chart) for title, _, chart in ablation_charts.trend_charts(result)][:2]
    tuning = [(title, chart) for title, _, chart in ablation_charts.tuning_charts(result)][
        :_MOST_TUNING_PANELS
    ]
    rows = [top or [("", partial(charts.forest, result=result))] * bool(charts.forest_rows(result))]
    rows += [tuning[start : start + _PANELS_A_ROW] for start in range(0, len(tuning), _PANELS_A_ROW)]
    rows, width = [row for row in rows if row], sum(_PNG_PANELS)
    heights = [HEIGHT + 0.3 if row[0][0] else forest_height(result) + 0.3 for row in rows]
    with _styled():
        figure = Figure((width, sum(heights)))
        figure.set_layout_engine("constrained", w_pad=0.14, h_pad=0.1)
        for row, strip in zip(
            rows, figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0], strict=True
        ):
            for (title, chart), part in zip(
                row, strip.subfigures(1, len(row), squeeze=False)[0], strict=True
            ):
                _draw(part, chart, width / len(row))
                part.axes[0].set_title(charts.label_of(title, 40), loc="left", fontweight="bold", fontsize=10)
        return _as_png(figure, {"Title": ascii(content.headline(result))})


def _frame(c: ComparisonResult) -> tuple[object, ...]:
    return c.curves and c.curves.axis, c.window.text, c.metric, c.margin


def _draw(figure: Figure | SubFigure, chart: Chart, width: float) -> int:
    """Draw the chart with its legend below it, and return the legend's rows."""
    legend = chart(figure.subplots())
    labels = [str(artist.get_label()) for artist in legend]
    fit = max(1, int(width / (_INCHES_PER_KEY + _INCHES_PER_LETTER * max(map(len, labels)))))
    columns = math.ceil(len(labels) / math.ceil(len(labels) / fit))
    # The space keeps a name that starts with an underscore from being dropped.
    figure.legend(legend, [f" {label}" for label in labels], loc="outside lower center", ncols=columns)
    return math.ceil(len(labels) / columns)


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    """Apply twinrun's style, whatever the user's own matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from")
        yield


def _as_png(figure: Figure, metadata: dict[str, str] | None = None) -> bytes:
    """Render a figure as PNG in one pass. `savefig` draws a figure with a layout engine twice."""
    file = io.BytesIO()
    figure.set_dpi(_PNG_DPI)
    FigureCanvasAgg(figure).print_png(file, metadata=metadata)
    return file.getvalue()
