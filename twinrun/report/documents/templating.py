"""The HTML templates, in which users' words stay text."""

import jinja2
from markupsafe import Markup, escape

from twinrun.wording import printable

_LONGEST_WHOLE_WORD = 20


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["unbroken"] = _unbroken
    environment.filters["wrapping"] = _wrapping
    return environment.get_template(name)


def _wrapping(cell: object) -> str:
    """Return the CSS class of a table's cell. Only a word too long for any column may be broken."""
    return "long-word" if max(map(len, str(cell).split()), default=0) > _LONGEST_WHOLE_WORD else "whole-words"


def _unbroken(words: str) -> Markup:
    """Keep a percent sign on the line of its number."""
    return escape(printable(words)).replace(" %", Markup("&nbsp;%"))
