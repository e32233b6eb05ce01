"""The HTML templates, in which users' words stay text."""

import jinja2
from markupsafe import Markup, escape

from twinrun.wording import printable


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
    return environment.get_template(name)


def _unbroken(words: str) -> Markup:
    """Keep a percent sign on the line of its number."""
    return escape(printable(words)).replace(" %", Markup("&nbsp;%"))
