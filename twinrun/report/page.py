"""report.html: one page that needs no other file, no script and no network."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jinja2
from markupsafe import Markup, escape

from twinrun.formats.results import ComparisonResult, Result
from twinrun.report import charts, content, figures, statements
from twinrun.wording import printable


@dataclass(frozen=True)
class _Picture:
    title: str
    caption: str
    address: str


def render(result: Result, stamp: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["unbroken"] = _unbroken
    forest, height = partial(charts.forest, result=result), figures.forest_height(result)
    return environment.get_template("report.html").render(
        result=result,
        stamp=stamp,
        content=content,
        statements=statements,
        pictures=_pictures,
        forest=charts.forest_rows(result)
        and {
            "wide": _address(figures.svg(forest, figures.WIDE, height)),
            "narrow": _address(figures.svg(partial(forest, narrow=True), figures.NARROW, height + 0.2)),
        },
    )


def _unbroken(words: str) -> Markup:
    """Keep a percent sign on the line of its number."""
    return escape(printable(words)).replace(" %", Markup("&nbsp;%"))


def _pictures(c: ComparisonResult) -> Iterator[_Picture]:
    def picture(title: str, caption: str, chart: figures.Chart) -> _Picture:
        return _Picture(title, caption, _address(figures.svg(chart)))

    curves, window = c.curves, c.window
    if not curves:
        return
    yield picture("Every run", "Each replicate, over all of training.", partial(charts.run_curves, c=c))
    if (
        window.ends
        and not c.window.at_end
        and sum(window.ends[0] <= x <= window.ends[1] for x in curves.baseline[0].x) > 1
    ):
        zoomed = partial(charts.run_curves, c=c, window_only=True)
        yield picture("The window, enlarged", "The stretch that the verdict is about.", zoomed)
    if curves.delta:
        against = "its partner" if c.paired else "the baseline's mean"
        title = "Delta until the first divergence" if c.diverged else f"Delta over {curves.axis}"
        yield picture(title, f"Thin lines are each run against {against}.", partial(charts.delta, c=c))
    if window.points:
        caption = "The verdict compares these numbers."
        yield picture("One number a run", caption, partial(charts.window_means, c=c))


def _address(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
