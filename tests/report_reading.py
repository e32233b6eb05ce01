"""Read a report as its reader would see it."""

import base64
import html
import re
from xml.etree import ElementTree

from markdown_it import MarkdownIt


def visible(markup):
    body = re.sub(r"<style>.*?</style>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).replace("\u2060", "").split())


def as_html(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def charts(page):
    """Each SVG in the page, parsed."""
    found = re.findall(r"data:image/svg\+xml;base64,([^\"]+)", page)
    return [ElementTree.fromstring(base64.b64decode(encoded)) for encoded in found]


def labels(chart):
    return ["".join(text.itertext()).strip() for text in chart.findall(".//{*}text")]


def read_reports(folder):
    """The page's source, and the words of both reports."""
    page, markdown = ((folder / name).read_text(encoding="utf-8") for name in ("report.html", "report.md"))
    return page, visible(page), visible(as_html(markdown))
