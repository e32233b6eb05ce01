"""Draw the reports of a stored result again."""

from pathlib import Path

from twinrun.formats.store import ExperimentFolder
from twinrun.report import FIGURE, MARKDOWN, PAGE, write_report
from twinrun.workflows.stored import find_experiment, stored_result


def redraw_reports(given: str | None) -> list[Path]:
    """Return the files. `given` is an experiment's folder, its `out`, or that of `compare --report`."""
    folder = ExperimentFolder(Path(given or "."))
    if not (given and folder.result.is_file()):
        folder = find_experiment(given)
    write_report(stored_result(folder), folder.path)
    return [folder.path / name for name in (PAGE, MARKDOWN, FIGURE)]
