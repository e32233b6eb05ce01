"""report.html: one page that needs no other file, no script and no network."""

import base64
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from twinrun.formats.results import ComparisonResult, Result
from twinrun.parallel import mapped
from twinrun.report.documents.templating import template
from twinrun.report.drawing import ablation_charts, charts, figures
from twinrun.report.words import ablations, content, statements

# By the number of comparisons with charts.
PARALLEL_FROM = 8
FIXED_MARGINS_FROM = 20


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    address: str


def drawing_pictures(result: Result) -> AbstractContextManager[Iterator[list[Picture]]]:
    """Draw each comparison's pictures in turn. Many are drawn on several cores, while the caller goes on."""
    comparisons = result.comparisons_and_contrasts
    with_charts = sum(bool(c.curves) for c in comparisons)
    draw = partial(_pictures, svg=figures.quick_svg if with_charts >= FIXED_MARGINS_FROM else figures.svg)
    return mapped(draw, comparisons, in_parallel=with_charts >= PARALLEL_FROM)


def render(result: Result, pictures: Iterable[list[Picture]], stamp: str) -> str:
    forest, height = partial(charts.forest, result=result), figures.forest_height(result)
    return template("report.html").render(
        result=result,
        stamp=stamp,
        content=content,
        statements=statements,
        forest=charts.forest_rows(result)
        and {
            "wide": _address(figures.svg(forest, figures.WIDE, height)),
            "narrow": _address(figures.svg(partial(forest, narrow=True), figures.NARROW, height + 0.2)),
        },
        pictures=list(pictures),
        sections=ablations.sections(result),
        section_pictures=[
            Picture(title, caption, _address(figures.svg(chart)))
            for title, caption, chart in (
                *ablation_charts.trend_charts(result),
                *ablation_charts.tuning_charts(result),
            )
        ],
    )


def _pictures(c: ComparisonResult, svg: Callable[[charts.Chart], bytes]) -> list[Picture]:
    return [Picture(title, caption, _address(svg(chart))) for title, caption, chart in _charts(c)]


def _charts(c: ComparisonResult) -> Iterator[tuple[str, str, charts.Chart]]:
    curves, window = c.curves, c.window
    if not curves:
        return
    stretch = "until the early stop" if c.stopped_early else "over all of training"
    yield "Every run", f"Each replicate, {stretch}.", partial(charts.run_curves, c=c)
    if (
        window.ends
        and not c.window.at_end
        and sum(window.ends[0] <= x <= window.ends[1] for x in curves.baseline[0].x) > 1
    ):
        zoomed = partial(charts.run_curves, c=c, window_only=True)
        yield "The window, enlarged", "The stretch that the verdict is about.", zoomed
    if curves.delta:
        against = "its partner" if c.paired else "the baseline's mean"
        title = "Delta until the first divergence" if c.diverged else f"Delta over {curves.axis}"
        yield title, f"Thin lines are each run against {against}.", partial(charts.delta, c=c)
    if window.points:
        caption = "The verdict compares these numbers."
        yield "One number a run", caption, partial(charts.window_means, c=c)


def _address(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
