"""A folder with a result and its reports, as `--report` makes it."""

import os
from collections.abc import Sequence
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.bisection import CommitBisection, SettingsBisection
from twinrun.formats.check import Check
from twinrun.formats.diff import Diff
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import is_written_by_twinrun
from twinrun.report import FIGURE, MARKDOWN, PAGE, write_report
from twinrun.secrets import redacted

# Each kind of stored result, with the reports that are written beside it.
_REPORTS = {
    "result.json": (PAGE, MARKDOWN, FIGURE),
    "check.json": (PAGE, MARKDOWN),
    "bisect.json": (PAGE, MARKDOWN),
    "diff.json": (PAGE, FIGURE),
}


def create_report_folder(folder: Path, result: str = "result.json") -> None:
    """Make the folder for a result's reports, unless they would replace a file that twinrun did not write.

    Call it before the work, which can take minutes.
    """
    if ExperimentFolder(folder).plan.exists():
        raise InputError(
            f"--report {folder} would replace an experiment's own result. Choose another folder."
        )
    for name in (result, *_REPORTS[result]):
        if os.path.lexists(folder / name) and not _is_a_report(folder / name):
            raise InputError(
                f"--report would replace {folder / name}, which twinrun did not write. Choose another folder."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--report needs a folder, and {folder} cannot be one: {error.strerror}.") from None


def _is_a_report(file: Path) -> bool:
    """Say whether a file is a result of twinrun's, or a report that it wrote beside one."""
    stored = [
        file.with_name(result) for result, reports in _REPORTS.items() if file.name in (result, *reports)
    ]
    if not file.is_file() or not any(result.is_file() and is_written_by_twinrun(result) for result in stored):
        return False
    return file.suffix in (".json", ".png") or b"twinrun" in file.read_bytes()


def store_report(result: Result, folder: Path, command: Sequence[str]) -> Path:
    """Write result.json and the reports, and return the page. `command` is the words after `twinrun`."""
    # Imported here, so that a diff does not wait for SciPy.
    from twinrun.analysis.comparing.result import with_command

    shared = redacted(with_command(result, command))
    shared.save(ExperimentFolder(folder).result)
    write_report(shared, folder)
    return folder / PAGE


def store_check_report(result: Check, folder: Path) -> Path:
    """Write check.json and the reports, and return the page."""
    from twinrun.report.documents.check import write_check_report

    write_check_report(result, folder)
    return folder / PAGE


def store_bisection_report(result: CommitBisection | SettingsBisection, folder: Path) -> Path:
    """Write bisect.json and the reports, and return the page."""
    from twinrun.report.documents.check import write_bisection_report

    write_bisection_report(result, folder)
    return folder / PAGE


def store_diff_report(result: Diff, folder: Path) -> Path:
    """Write diff.json, the picture and the page, and return the page."""
    from twinrun.report.documents.diff import write_diff_report

    write_diff_report(redacted(result), folder)
    return folder / PAGE
