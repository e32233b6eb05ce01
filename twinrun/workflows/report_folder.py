"""A folder with a result and its reports, as `compare --report` makes it."""

from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.comparing.result import with_command
from twinrun.errors import InputError
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.report import PAGE, write_report
from twinrun.secrets import redacted


def create_report_folder(folder: Path) -> None:
    """Call it before the logs are read, which can take minutes."""
    if ExperimentFolder(folder).plan.exists():
        raise InputError(
            f"--report {folder} would replace an experiment's own result. Choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--report needs a folder, and {folder} cannot be one: {error.strerror}.") from None


def store_report(result: Result, folder: Path, command: Sequence[str]) -> Path:
    """Write result.json and the reports, and return the page. `command` is the words after `twinrun`."""
    shared = redacted(with_command(result, command))
    shared.save(ExperimentFolder(folder).result)
    write_report(shared, folder)
    return folder / PAGE
