"""The log formats that twinrun reads, and which of them a file or a folder is, by its content."""

from pathlib import Path

from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.frameworks import megatron, mlperf, nemo, torchtitan
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.log_format import LogFormat, Output
from twinrun.analysis.readers.printouts import pattern as by_pattern
from twinrun.analysis.readers.printouts import printed
from twinrun.analysis.readers.tables import csv_files, json_files
from twinrun.analysis.readers.trackers import mlflow, run_folder, tensorboard_events, wandb_history
from twinrun.errors import InputError

FORMATS: list[LogFormat] = [
    megatron.FORMAT,
    torchtitan.FORMAT,
    mlperf.FORMAT,  # Before NeMo: a log with both has more digits in these lines.
    nemo.FORMAT,
    run_folder.FORMAT,  # Before TensorBoard: it may hold event files.
    tensorboard_events.FORMAT,
    json_files.FORMAT,
    mlflow.FORMAT,
    csv_files.FORMAT,
    wandb_history.FORMAT,
]
"""Where two formats fit, the earlier one wins. Text that none fits is read as printed lines."""


def read_address(address: str, metric: str | None) -> list[Log] | None:
    """None for a path."""
    for each in FORMATS:
        if each.address and (logs := each.address(address, metric)) is not None:
            return logs
    return None


def read_folder(folder: Path, name: str, metric: str | None) -> list[Log]:
    answers = (each.folder(folder, name, metric) for each in FORMATS if each.folder)
    if logs := next((logs for logs in answers if logs is not None), None):
        return logs
    raise InputError(
        f"The folder {folder} is no run folder and has no TensorBoard scalars. "
        f"Give the log files in it instead. {_what_is_read()}"
    )


def read_file(file: LogFile, metric: str | None, pattern: str | None, column: str | None) -> list[Log]:
    file.refuse_oversized_archive()
    for each in FORMATS:
        if each.binary and (logs := each.binary(file, metric)) is not None:
            return logs
    start = file.start()
    if pattern is not None and not _is_binary(start):
        return [by_pattern.read(file, pattern, metric)]
    if output := _output_in(start):
        return [output.read(file, metric)]
    logs = _read_document(file, start, metric, column)
    if logs is None and not _is_binary(start):
        logs = _read_other_text(file, metric)
    if not logs:
        raise InputError(f"{file.path} {_why_unread(file, start)}. {_what_is_read()}")
    return logs


def _output_in(text: str) -> Output | None:
    return next((each.output for each in FORMATS if each.output and each.output.is_in(text)), None)


def _read_document(file: LogFile, start: str, metric: str | None, column: str | None) -> list[Log] | None:
    answers = (each.document(file, start, metric, column) for each in FORMATS if each.document)
    try:
        return next((logs for logs in answers if logs is not None), None)
    except InputError as error:
        # Printed output can begin with its settings as JSON, or with a line that looks like a header.
        try:
            logs = printed.read(LogFile(file.path), metric, must_have_steps=True)
        except InputError:
            raise error from None
        if not logs:
            raise
        return logs


def _read_other_text(file: LogFile, metric: str | None) -> list[Log]:
    """Start-up output can fill many megabytes before a framework's first loss, so look through all of it."""
    has_megatrons_arguments = False
    for block in file.blocks():
        if output := _output_in(block):
            return [output.read(file, metric)]
        has_megatrons_arguments = has_megatrons_arguments or megatron.ARGUMENTS_TITLE in block
    logs = printed.read(file, metric, must_have_steps=has_megatrons_arguments)
    return logs or ([megatron.OUTPUT.read(file, metric)] if has_megatrons_arguments else [])


def _is_binary(start: str) -> bool:
    sample = start[:4096]
    return 10 * (sample.count("\0") + sample.count("\ufffd")) > len(sample)


def _why_unread(file: LogFile, start: str) -> str:
    if file.head(2) in (b"\xff\xfe", b"\xfe\xff"):
        return "is UTF-16 text. Save it as UTF-8"
    if _is_binary(start):
        return "is a binary file"
    if not start.strip():
        return "is empty"
    return f"has no loss line of a known framework and no `step` column; it begins {start.strip()[:60]!r}"


def _what_is_read() -> str:
    return (
        f"twinrun reads: {'; '.join(each.description for each in FORMATS)}; and printed lines with a step "
        "and a loss (describe others with --pattern). Any file may be gzipped."
    )
