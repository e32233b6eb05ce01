"""The charts of tuning and of sizes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from twinrun.formats.ablations import Trend
from twinrun.formats.results import ROLES, ComparisonResult, Result, Role
from twinrun.formats.spec import Scalar
from twinrun.report.drawing.charts import ARM_LINES, ARM_MARKERS, INK, MUTED, TONES, Chart, Legend, label_of
from twinrun.report.words.ablations import arm_name, primaries

_COMPUTE = {"flops": "training FLOPs", "parameter-steps": "parameters times steps", "order": "size"}
_MOST_TICKS = 7
# A value that nearly diverged would flatten all the others.
_HIGHEST_SHOWN = 1.5


def trend_charts(result: Result) -> Iterator[tuple[str, str, Chart]]:
    """Yield a title, a caption and a chart."""
    by_name = {c.name: c for c in result.comparisons}
    for trend in result.trends:
        ordered = [by_name[size.comparison] for size in trend.sizes]
        which = f", {trend.name}" * (len(result.trends) > 1)
        caption = "An arrow reaches the compute at which the baseline matches the candidate."
        yield f"Loss by compute{which}", caption, partial(loss_by_compute, trend=trend, ordered=ordered)
        caption = "Each size's delta with its 95 % interval, and the fitted line."
        yield f"Delta by size{which}", caption, partial(delta_by_size, trend=trend, ordered=ordered)


def tuning_charts(result: Result) -> Iterator[tuple[str, str, Chart]]:
    comparisons = primaries(result)
    for c in comparisons:
        names = list({**c.tuned.baseline, **c.tuned.candidate}) if c.tuned else []
        which = f", {c.size if len(result.trends) == 1 else c.name}" * (len(comparisons) > 1)
        caption = "One run for each value, on the tuning seed" + ", at its best other setting" * (
            len(names) > 1
        )
        for name in names:
            yield f"Tuning {name}{which}", f"{caption}.", partial(loss_by_setting, c=c, name=name)


def loss_by_setting(axes: Axes, c: ComparisonResult, name: str) -> Legend:
    assert c.tuning
    assert c.tuned
    profiles: list[dict[Scalar, float]] = [{}, {}]
    for profile, arm in zip(profiles, c.tuning.arms, strict=True):
        for run in (run for run in arm.runs if name in run.values):
            profile[run.values[name]] = min(profile.get(run.values[name], math.inf), run.loss or math.inf)
    places = _setting_axis(axes, list(profiles[0] | profiles[1]))
    legend: Legend = []
    for role, profile, best in zip(ROLES, profiles, (c.tuned.baseline, c.tuned.candidate), strict=True):
        if not profile:
            continue
        style, values = (
            {**ARM_LINES[role], "marker": ARM_MARKERS[role]},
            sorted(profile, key=places.__getitem__),
        )
        losses = [profile[value] if math.isfinite(profile[value]) else math.nan for value in values]
        axes.plot([places[value] for value in values], losses, linewidth=1.2, ms=4, **style)
        axes.plot(places[best[name]], profile[best[name]], "o", ms=11, mfc="none", color=style["color"])
        for value in (value for value in values if math.isinf(profile[value])):
            axes.plot(
                places[value],
                1,
                "X",
                color=style["color"],
                transform=axes.get_xaxis_transform(),
                clip_on=False,
            )
        legend.append(Line2D([], [], label=_short_name(c, role), ms=4, **style))
    finite = [loss for profile in profiles for loss in profile.values() if math.isfinite(loss)]
    if max(finite) > (
        ceiling := _HIGHEST_SHOWN * max(min(profile.values()) for profile in profiles if profile)
    ):
        axes.set_ylim(min(finite) - (ceiling - min(finite)) / 20, ceiling)
    axes.set(xlabel=label_of(name), ylabel=label_of(c.metric))
    legend.append(Line2D([], [], color=MUTED, marker="o", ms=9, mfc="none", linestyle="", label="best"))
    if len(finite) < sum(map(len, profiles)):
        legend.append(Line2D([], [], color=MUTED, marker="X", linestyle="", label="diverged"))
    return legend


def _setting_axis(axes: Axes, values: Sequence[Scalar]) -> dict[Scalar, float]:
    """Mark the values on the x axis, and return where each lies."""
    places: dict[Scalar, float] = {value: index for index, value in enumerate(values)}
    if not any(isinstance(value, str | bool) for value in values):
        places = {value: float(value) for value in sorted(values, key=float)}
        if 0 < 3 * min(places.values()) < max(places.values()):
            axes.set_xscale("log")
    marked = list(places)[:: math.ceil(len(places) / _MOST_TICKS)]
    axes.set_xticks([places[value] for value in marked], [label_of(str(value), 12) for value in marked])
    axes.xaxis.set_minor_locator(NullLocator())
    return places


def loss_by_compute(axes: Axes, trend: Trend, ordered: Sequence[ComparisonResult]) -> Legend:
    legend: Legend = []
    for role in ROLES:
        costs = [c.ablation.of(role) for c in ordered if c.ablation]
        places = [
            cost.compute(trend.axis) or place for cost, place in zip(costs, trend.positions, strict=True)
        ]
        style = {**ARM_LINES[role], "marker": ARM_MARKERS[role]}
        axes.plot(places, [cost.loss or math.nan for cost in costs], linewidth=1.2, ms=4, **style)
        legend.append(Line2D([], [], label=_short_name(ordered[0], role), ms=4, **style))
    for size, cost, place in zip(trend.sizes, costs, places, strict=True):
        if size.multiplier and cost.loss:
            start, end = (place, cost.loss), (place * size.multiplier, cost.loss)
            axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": INK, "linewidth": 0.9})
            axes.annotate(
                f"{size.multiplier:.2g}x", start, (-6, -4), textcoords="offset points", ha="right", va="top"
            )
    _size_axis(axes, trend)
    if trend.axis != "order":
        axes.set_xticks(trend.positions, [f"{position:.2g}" for position in trend.positions])
    axes.set(xlabel=_COMPUTE[trend.axis], ylabel=label_of(ordered[0].metric))
    return legend


def delta_by_size(axes: Axes, trend: Trend, ordered: Sequence[ComparisonResult]) -> Legend:
    axes.axhline(0, color=MUTED, linewidth=0.9)
    legend: Legend = [Line2D([], [], color=INK, marker="o", ms=4, label="delta, 95 % interval")]
    for place, c in zip(trend.positions, ordered, strict=True):
        if c.delta is None:
            axes.plot(place, 1, "X", color=TONES["bad"], transform=axes.get_xaxis_transform(), clip_on=False)
            continue
        axes.plot(place, c.delta, "o", color=INK, ms=4)
        if c.ci:
            axes.plot(
                [place] * 2, [math.nan if end is None else end for end in c.ci], color=INK, linewidth=1.3
            )
    if trend.fitted_pct:
        ends = trend.positions[0], trend.positions[-1]
        legend += axes.plot(
            ends, trend.fitted_pct, color=MUTED, linestyle=":", label=f"trend: {trend.direction}"
        )
    _size_axis(axes, trend)
    axes.yaxis.set(
        major_locator=MaxNLocator(6),
        major_formatter=FuncFormatter(lambda value, _: f"{value:+g}" if value else "0"),
    )
    axes.set(
        xlabel="size",
        ylabel=f"{_short_name(ordered[0], 'candidate')} against {_short_name(ordered[0], 'baseline')}, %",
    )
    return legend


def _size_axis(axes: Axes, trend: Trend) -> None:
    axes.set_xscale("linear" if trend.axis == "order" else "log")
    axes.set_xticks(trend.positions, [label_of(size.size, 12) for size in trend.sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.15)


def _short_name(c: ComparisonResult, role: Role) -> str:
    return label_of(arm_name(c, role).removeprefix(f"{c.size}-"), 18)
