"""A history's chart: each night's number, the normal level and the limits of a jump."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from twinrun.formats.history import HistoryResult
from twinrun.report.drawing import figures
from twinrun.report.drawing.charts import INK, MUTED, NOISE, TONES, Legend, label_of

_MARKS: dict[str, dict[str, Any]] = {
    "learning": {"marker": "o", "color": MUTED, "markerfacecolor": "white", "ms": 4},
    "steady": {"marker": "o", "color": INK, "ms": 4},
    "jump": {"marker": "^", "color": TONES["bad"], "ms": 7},
    "drift": {"marker": "s", "color": TONES["open"], "ms": 6},
}


def history_figure(result: HistoryResult) -> bytes:
    return figures.png(partial(_draw, result=result))


def _draw(axes: Axes, result: HistoryResult) -> Legend:
    nights = result.nights
    x = np.arange(1, len(nights) + 1)
    values = np.array([night.value for night in nights], dtype=float)
    normal = np.array([night.normal for night in nights], dtype=float)
    limits = np.array([night.limits for night in nights], dtype=float)
    states = np.array([night.state for night in nights])
    edges, known = np.arange(x.size + 1) + 0.5, np.isfinite(limits[:, 0])
    low, high = limits[known].T
    axes.bar(x[known], high - low, 1, low, color=NOISE, linewidth=0)
    axes.use_sticky_edges = False
    legend: Legend = [
        Patch(color=NOISE, label="no jump"),
        axes.stairs(normal, edges, baseline=None, color=MUTED, linewidth=1, label="normal level"),
    ]
    for state, mark in _MARKS.items():
        if (shown := (states == state) & np.isfinite(values)).any():
            legend += axes.plot(x[shown], values[shown], linestyle="", label=state, **mark)
    if (lost := x[np.isnan(values)]).size:
        edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        legend += axes.plot(lost, np.ones(lost.size), "X", color=TONES["bad"], label="diverged", **edge)
    accepted = [
        axes.axvline(at - 0.5, color=INK, linestyle=":", label="accepted")
        for at in x
        if nights[at - 1].accepted
    ]
    axes.set(xlabel="night", ylabel=label_of(result.metric), xlim=(0.5, x[-1] + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return [*legend, *accepted[:1]]
