"""A figure as SVG: what `savefig` writes, in less time. A large experiment's page has hundreds."""

import functools
import io
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

_DPI = 72
_NO_METADATA = dict.fromkeys(["Date", "Creator", "Type", "Format"])


def as_svg(figure: Figure) -> bytes:
    """Render a figure as SVG in one pass. `savefig` draws it twice, and measures its texts each time."""
    file = io.StringIO()
    figure.set_dpi(_DPI)
    renderer = _Canvas(figure, file).get_renderer()
    figure.draw(renderer)
    renderer.finalize()
    return file.getvalue().encode()


class _Canvas(FigureCanvasBase):
    def __init__(self, figure: Figure, file: io.StringIO) -> None:
        super().__init__(figure)
        width, height = figure.get_size_inches() * _DPI
        self._renderer = _Renderer(width, height, file, metadata=_NO_METADATA)

    def get_renderer(self) -> RendererSVG:
        """Return the renderer, with which the layout engine measures text."""
        return self._renderer


class _Renderer(RendererSVG):
    def get_text_width_height_descent(
        self, s: str, prop: FontProperties, ismath: Any
    ) -> tuple[float, float, float]:
        return _text_size(s, prop.copy(), ismath)


# The charts share most of their words and tick labels.
_text_size = functools.lru_cache(maxsize=4096)(text_to_path.get_text_width_height_descent)
