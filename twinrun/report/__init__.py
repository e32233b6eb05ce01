"""The reports of a stored result: a page, and Markdown with its figure. They read nothing but the result."""

import importlib.metadata
from pathlib import Path

from twinrun.formats.results import Result
from twinrun.formats.spec import digest_of
from twinrun.formats.stored_files import as_json, write_whole

PAGE, MARKDOWN, FIGURE = "report.html", "report.md", "report.png"
_HEAD_BYTES = 1024


def write_report(result: Result, folder: Path) -> None:
    # Imported here, so that asking whether a report is current does not wait for matplotlib.
    from twinrun.report.documents import markdown, page
    from twinrun.report.drawing import figures

    with page.drawing_pictures(result) as pictures:
        files = {
            FIGURE: figures.main_figure(result),
            MARKDOWN: markdown.render(result, FIGURE).encode(),
            # Written last, since `is_current` takes its stamp to mean that all three are whole.
            PAGE: page.render(result, pictures, _stamp(result)).encode(),
        }
    for name, content in files.items():
        write_whole(folder / name, content)


def is_current(result: Result, folder: Path) -> bool:
    """Tell whether the folder holds the reports of this very result."""
    if not all((folder / name).is_file() for name in (PAGE, MARKDOWN, FIGURE)):
        return False
    with (folder / PAGE).open("rb") as file:
        return _stamp(result).encode() in file.read(_HEAD_BYTES)


def _stamp(result: Result) -> str:
    return f"twinrun {importlib.metadata.version('twinrun')}, result {digest_of(as_json(result))}"
