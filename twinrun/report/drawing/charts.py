"""Each chart, drawn on the axes that it is given. Shape, dashes or a word repeat all that colour says."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from twinrun.formats.results import ROLES, ComparisonResult, LastTenth, Result, Role
from twinrun.report.words import content, statements
from twinrun.wording import amount, between, count, printable

INK, MUTED, NOISE, WINDOW = "#1c2430", "#5b6573", "#d3d9e1", "#eef1f6"
TONES = {"good": "#14714a", "bad": "#b42318", "open": "#8a5a00"}
ARM_LINES: dict[str, dict[str, Any]] = {
    "baseline": {"color": "#0072b2", "linestyle": "-"},
    "candidate": {"color": "#d55e00", "linestyle": (0, (4, 1.6))},
}
ARM_MARKERS = {"baseline": "o", "candidate": "D"}
_VERDICT_MARKERS = {"worse": "^", "higher": "^", "better": "v", "lower": "v", "inconclusive": "o"}
_MARGIN: dict[str, Any] = {"color": MUTED, "linestyle": (0, (1, 1.5)), "linewidth": 1.3}
_FAMILY_COLOURS = ("#ee9b57", "#0072b2", "#009e73", "#7a5195", "#1c2430", "#b58900")
_FAMILY_MARKERS = "os^Dv*P"
_LONGEST_LABEL = 28
_FEW_POINTS = 12
_SPIKE_HEIGHTS = 6

Legend = list[Artist]
Chart = Callable[[Axes], Legend]
Floats = NDArray[np.float64]


def forest_rows(result: Result) -> list[tuple[str, ComparisonResult | LastTenth, ComparisonResult]]:
    """List the forest plot's rows. A single comparison shows its window and its last tenth."""
    comparisons = result.comparisons_and_contrasts
    if len(comparisons) > 1:
        return [(c.name, c, c) for c in comparisons]
    [c] = comparisons
    if c.delta is not None and c.window.at_end:
        return [("final value", c, c)]
    if c.delta is not None and c.stopped_early:
        return [("window", c, c)]
    return [] if c.delta is None or not c.last_tenth else [("window", c, c), ("last 10 %", c.last_tenth, c)]


def forest(axes: Axes, result: Result, *, narrow: bool = False) -> Legend:
    """Draw the deltas with their intervals, against the margin and each one's noise band."""
    rows = forest_rows(result)
    for row, (label, estimate, c) in enumerate(rows):
        is_main = estimate is c
        colour = TONES[content.tone(c)] if is_main else MUTED
        verdict = f"{c.verdict}{' so far' * bool(c.stopped_early and not c.diverged)}"
        said = [", ".join(filter(None, [verdict, statements.short_objection(c)]))] if is_main else []
        if estimate.delta is not None:
            interval = f" ({between(estimate.ci, c.unit)})" if estimate.ci and not narrow else ""
            said.append(amount(estimate.delta, c.unit) + interval)
        # Words go above the row, which leaves the whole width to the data on a phone.
        above: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center", "in_layout": False}
        axes.text(0, row - 0.42, label_of(label, 20 if narrow else 24), fontweight="bold", **above)
        axes.text(1, row - 0.42, ": ".join(said), color=colour, ha="right", **above)
        axes.axhline(row + 0.33, color=WINDOW, linewidth=1)
        span = row - 0.24, row + 0.24
        axes.plot([0, 0], span, color=MUTED, linewidth=0.9)
        for side in (-1, 1):
            axes.plot([side * c.margin] * 2, span, **_MARGIN)
        if is_main and c.noise_band:
            axes.fill_between(_floats(c.noise_band), row - 0.17, row + 0.17, color=NOISE, linewidth=0)
        for ends, width in ((estimate.ci, 1.3), (estimate.ci90, 3.6)):
            if ends:
                axes.plot(_floats(ends), [row] * 2, color=colour, lw=width, solid_capstyle="butt")
        marker = _VERDICT_MARKERS.get(c.verdict, "s") if is_main else "o"
        fill = "white" if c.verdict == "inconclusive" or not is_main else colour
        axes.plot(_floats([estimate.delta]), [row], marker, color=colour, markerfacecolor=fill, ms=6.5)
    first, one_metric = rows[0][2], len({c.metric for _, _, c in rows}) == 1
    axes.set(ylim=(len(rows) - 0.6, -0.62), yticks=[], xlabel=_delta_label(first, metric=one_metric))
    axes.spines.left.set_visible(False)
    axes.grid(visible=False)
    axes.xaxis.set(major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10]), major_formatter=_signed)

    margins = {statements.margin(c) for _, _, c in rows}
    legend: Legend = [Line2D([], [], label=f"margin {margins.pop() * (not margins)}".strip(), **_MARGIN)]
    if all(c.method == "scatter" for _, _, c in rows):
        legend += [
            Patch(color=NOISE, label="noise band"),
            Line2D([], [], color=INK, linewidth=3.6, label="interval"),
        ]
    elif any(c.ci for _, _, c in rows):
        legend += [
            Patch(color=NOISE, label="noise band"),
            Line2D([], [], color=INK, linewidth=1.3, label="95 % interval"),
            Line2D([], [], color=INK, linewidth=3.6, solid_capstyle="butt", label="90 % interval"),
        ]
    return legend


def run_curves(axes: Axes, c: ComparisonResult, *, window_only: bool = False) -> Legend:
    """Draw every replicate. Where a curve was thinned, a pale band reaches its extremes."""
    curves, window = c.curves, c.window.ends
    assert curves
    extremes, thinned = [], False
    for arm in ROLES:
        colour = ARM_LINES[arm]["color"]
        for run in curves.of(arm):
            x = _floats(run.x)
            shown = (x >= window[0]) & (x <= window[1]) if window_only and window else slice(None)
            x, mean = x[shown], _floats(run.mean)[shown]
            marker = ARM_MARKERS[arm] if x.size <= _FEW_POINTS else ""
            axes.plot(x, mean, linewidth=0.9, marker=marker, ms=3, **ARM_LINES[arm])
            low, high = (_floats(extreme or run.mean)[shown] for extreme in (run.min, run.max))
            extremes += [low, high]
            if run.max:
                thinned = True
                pale = 0.25 / len(curves.of(arm))
                axes.fill_between(x, low, high, fc=(colour, pale), ec=(colour, 0.3), linewidth=0.4)
                # A spike is one stretch wide, too narrow for a pale band to show.
                spikes = high - mean > _SPIKE_HEIGHTS * np.median(_floats(run.max) - _floats(run.mean))
                axes.vlines(x[spikes], mean[spikes], high[spikes], linewidth=1.1, color=colour)
            if run.diverged_at is not None:
                axes.axvline(run.diverged_at, color=TONES["bad"], linewidth=0.8)
                edge = axes.get_xaxis_transform()
                axes.plot(run.diverged_at, 1, "X", color=TONES["bad"], transform=edge, clip_on=False)
    _choose_scale(axes, np.concatenate(extremes))
    _training_axis(axes, curves.axis)
    axes.set_ylabel(label_of(c.metric))

    legend: Legend = [Line2D([], [], label=_arm_label(c, arm), **ARM_LINES[arm]) for arm in ROLES]
    if thinned:
        legend.append(Patch(facecolor=(MUTED, 0.2), edgecolor=MUTED, lw=0.4, label="lowest to highest"))
    if c.diverged:
        legend.append(Line2D([], [], color=TONES["bad"], marker="X", linestyle="", label="diverged"))
    return legend if window_only else legend + _shade_window(axes, c)


def delta(axes: Axes, c: ComparisonResult) -> Legend:
    """Draw the arms' difference over training, with each run's own distance from the baseline."""
    assert c.curves and c.curves.delta
    curve, legend = c.curves.delta, Legend()
    x, rows = _floats(curve.x), [_floats(row) for arm in ROLES for row in curve.of(arm)]
    marker = "o" if x.size <= _FEW_POINTS else ""
    legend += axes.plot(
        x, _floats(curve.mean), color=INK, lw=1.6, marker=marker, ms=3, label="delta", zorder=3
    )
    for arm in ROLES:
        for row in curve.of(arm):
            axes.plot(x, _floats(row), linewidth=0.8, alpha=0.75, **ARM_LINES[arm])
        if curve.of(arm):
            name = "each pair" if c.paired else f"{arm} runs"
            legend.append(Line2D([], [], label=name, **ARM_LINES[arm]))
    if c.noise_band and c.window.ends and not c.window.at_end:
        legend.append(
            axes.fill_between(c.window.ends, *_floats(c.noise_band), color=NOISE, lw=0, label="noise band")
        )
    return legend + _delta_frame(axes, c, x, rows)


def family_deltas(axes: Axes, comparisons: Sequence[ComparisonResult]) -> Legend:
    """Draw several comparisons' deltas over one axis."""
    legend = Legend()
    styles = zip(itertools.cycle(_FAMILY_COLOURS), itertools.cycle(_FAMILY_MARKERS))
    for index, (c, (colour, marker)) in enumerate(zip(comparisons, styles, strict=False)):
        assert c.curves and c.curves.delta
        x, mean = _floats(c.curves.delta.x), _floats(c.curves.delta.mean)
        every = max(1, x.size // 5)
        marks = (index * every // len(comparisons), every)
        # The primary one is broad, so that a curve which coincides with it shows on top.
        width = 1.0 if index else 2.8
        legend += axes.plot(
            x, mean, color=colour, lw=width, marker=marker, markevery=marks, ms=4.5 + width / 2
        )
        legend[-1].set_label(label_of(c.name))
    return legend + _delta_frame(axes, comparisons[0], np.empty(0), [])


def window_means(axes: Axes, c: ComparisonResult) -> Legend:
    """Draw each run's window mean, the number on which the verdict rests."""
    metric = label_of(c.metric)
    for row, arm in enumerate(ROLES):
        means = _floats([run.window_mean for run in c.of(arm)])
        heights = row + (np.linspace(-0.2, 0.2, means.size) if means.size > 1 else 0 * means)
        axes.plot(means, heights, ARM_MARKERS[arm], color=ARM_LINES[arm]["color"], ms=6, mec="white")
    axes.set(
        ylim=(1.6, -0.6), xlabel=f"final {metric}" if c.window.at_end else f"mean {metric} in the window"
    )
    axes.set_yticks([0, 1], ROLES, rotation=90, va="center")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.margins(x=0.1)
    axes.grid(visible=False, axis="y")
    axes.grid(visible=True, axis="x")
    return [
        Line2D(
            [], [], color=ARM_LINES[arm]["color"], marker=ARM_MARKERS[arm], ls="", label=_arm_label(c, arm)
        )
        for arm in ROLES
    ]


def _delta_frame(axes: Axes, c: ComparisonResult, x: Floats, rows: Sequence[Floats]) -> Legend:
    assert c.curves
    axes.axhline(0, color=MUTED, linewidth=0.9)
    for side in (-1, 1):
        margin = axes.axhline(side * c.margin, label=f"margin {statements.margin(c)}", **_MARGIN)
    legend = [margin, *_shade_window(axes, c)]
    _training_axis(axes, c.curves.axis)
    axes.set_ylabel(_delta_label(c))
    axes.yaxis.set_major_formatter(_signed)
    return legend + _cut_early_swings(axes, c, x, rows)


def _cut_early_swings(axes: Axes, c: ComparisonResult, x: Floats, rows: Sequence[Floats]) -> Legend:
    """Clip the axis, since warm-up can swing a hundred times further than the window."""
    if not rows or not c.window.ends:
        return []
    values = np.nan_to_num(rows)
    later = values[:, x >= min(c.window.ends[0], x[-1] / 4)]
    reach = 3 * max(c.margin, np.abs(later).max(initial=0))
    legend = Legend()
    for side, marker in ((1, "^"), (-1, "v")):
        if (beyond := x[(side * values > reach).any(axis=0)]).size:
            axes.set_ylim(bottom=-reach if side < 0 else None, top=reach if side > 0 else None)
            edge = np.full(beyond.size, side * reach)
            legend = [*axes.plot(beyond, edge, marker, color=INK, ms=4, clip_on=False, label="off the scale")]
    if legend:
        low, high = axes.get_ylim()
        inside = min(values.min(), -c.margin) - reach / 10, max(values.max(), c.margin) + reach / 10
        axes.set_ylim(max(low, inside[0]), min(high, inside[1]))
    return legend


def _shade_window(axes: Axes, c: ComparisonResult) -> Legend:
    if not c.window.ends:
        return []
    axes.axvspan(*c.window.ends, color=WINDOW, zorder=0)
    return [Patch(facecolor=WINDOW, edgecolor=NOISE, label="window")]


def _training_axis(axes: Axes, axis: str) -> None:
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: count(value, axis)))
    axes.margins(x=0.02)


def _choose_scale(axes: Axes, values: Floats) -> None:
    """Use a log scale for a loss that falls or blows up several times over."""
    values = values[np.isfinite(values)]
    if not values.size or values.min() <= 0 or values.max() < 3 * values.min():
        return
    axes.set_yscale("log")
    subs = (1, 1.5, 2, 3, 5, 7) if values.max() < 15 * values.min() else (1,)
    axes.yaxis.set(major_locator=LogLocator(subs=subs, numticks=6), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _signed(value: float, _: object) -> str:
    return "0" if abs(value) < 1e-15 else f"{value:+.4g}"


def _delta_label(c: ComparisonResult, *, metric: bool = True) -> str:
    return f"delta{' in ' + label_of(c.metric) if metric else ''}{', %' if c.unit == '%' else ''}"


def _arm_label(c: ComparisonResult, arm: Role) -> str:
    return label_of(content.arm_label(c, arm))


def label_of(name: str, longest: int = _LONGEST_LABEL) -> str:
    """Shorten a name in its middle, since names that share a long start differ at their ends."""
    name, half = printable(name), longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def _floats(values: Sequence[float | None]) -> Floats:
    return np.array(values, dtype=np.float64)
