"""The log formats that twinrun reads, and which of them a file or a folder is, by its content."""

import dataclasses
import functools
from pathlib import Path

from twinrun.analysis.readers import names, notebooks, parts
from twinrun.analysis.readers.files import DamagedJSONError, LogFile, Part
from twinrun.analysis.readers.frameworks import megatron, mlperf, nemo, torchtitan
from twinrun.analysis.readers.log import Log, NoLossError
from twinrun.analysis.readers.log_format import LogFormat, StdoutFormat
from twinrun.analysis.readers.printouts import pattern as by_pattern
from twinrun.analysis.readers.printouts import printed
from twinrun.analysis.readers.printouts.closing_lines import ends_in_a_crash
from twinrun.analysis.readers.tables import csv_files, html_tables, hugging_face, json_files, number_lists
from twinrun.analysis.readers.trackers import mlflow, run_folder, tensorboard_events, wandb_history
from twinrun.errors import InputError

FORMATS: list[LogFormat] = [
    megatron.FORMAT,
    torchtitan.FORMAT,
    mlperf.FORMAT,  # Before NeMo: a log with both has more digits in these lines.
    nemo.FORMAT,
    run_folder.FORMAT,  # Before TensorBoard: it may hold event files.
    tensorboard_events.FORMAT,
    hugging_face.FORMAT,  # After TensorBoard: event files also hold the steps since the last checkpoint.
    notebooks.FORMAT,
    html_tables.FORMAT,
    json_files.FORMAT,
    mlflow.FORMAT,
    number_lists.FORMAT,
    csv_files.FORMAT,
    wandb_history.FORMAT,
]
"""Where two formats fit, the earlier one wins. Text that none fits is read as printed lines."""


def read_address(address: str, metric: str | None) -> list[Log] | None:
    """Read the logs at an address such as `wandb://`, or return None for a path."""
    answers = (known.address(address, metric) for known in FORMATS if known.address)
    return next((logs for logs in answers if logs is not None), None)


def read_folder(folder: Path, name: str, metric: str | None) -> list[Log]:
    answers = (known.folder(folder, name, metric) for known in FORMATS if known.folder)
    if logs := next((logs for logs in answers if logs is not None), None):
        return logs
    raise InputError(
        f"The folder {folder} is no run folder and has no TensorBoard scalars or trainer_state.json. "
        f"Give the log files in it instead. {_describe_known_formats()}"
    )


def read_file(file: LogFile, metric: str | None, pattern: str | None, column: str | None) -> list[Log]:
    file.refuse_oversized_archive()
    for known in FORMATS:
        if known.binary and (logs := known.binary(file, metric, column)) is not None:
            return logs
    start = file.start()
    for known in FORMATS:
        if known.container and (texts := known.container(file, start)) is not None:
            readers = [functools.partial(_read_part, part, pattern, column) for part in texts]
            return parts.curves(readers, metric, str(file.path))
    return _read_text(file, start, metric, pattern, column)


def _read_part(part: Part, pattern: str | None, column: str | None, metric: str | None) -> list[Log]:
    # Cells print all kinds of numbers. Only one that names the metric can be a log.
    lowered = part.text.lower()
    if pattern is None and not any(word in lowered for word in (*names.LOSS_WORDS, *names.hints(metric))):
        return []
    try:
        logs = _read_text(part, part.start(), metric, pattern, column)
    except DamagedJSONError:
        return []
    except InputError as error:
        raise type(error)(f"In {part.title} of {error}") from None
    for log in logs:
        log.warnings += sorted(part.warnings)
        log.source = part.title
    return logs


def _read_text(
    file: LogFile, start: str, metric: str | None, pattern: str | None, column: str | None
) -> list[Log]:
    logs: list[Log] | None
    if pattern is not None and not _is_binary(start):
        logs = [by_pattern.read(file, pattern, metric)]
    elif output := _output_in(start):
        logs = [output.read(file, metric)]
    else:
        logs = _read_document(file, start, metric, column)
    if logs is None and not _is_binary(start):
        logs = _read_other_text(file, metric)
    if not logs:
        raise NoLossError(f"{file.path} {_why_unread(file, start)}. {_describe_known_formats()}")
    logs[-1].crashed = ends_in_a_crash(file)
    return logs


def _output_in(text: str) -> StdoutFormat | None:
    return next((known.output for known in FORMATS if known.output and known.output.is_in(text)), None)


def _read_document(file: LogFile, start: str, metric: str | None, column: str | None) -> list[Log] | None:
    answers = (known.document(file, start, metric, column) for known in FORMATS if known.document)
    try:
        return next((logs for logs in answers if logs is not None), None)
    except InputError as error:
        # Printed output can begin with its settings as JSON, or with a line that looks like a header.
        try:
            logs = printed.read(dataclasses.replace(file, warnings=set()), metric, must_have_steps=True)
        except InputError:
            raise error from None
        if not logs:
            raise
        return logs


def _read_other_text(file: LogFile, metric: str | None) -> list[Log]:
    """Read text whose first megabyte showed no format. A framework's first loss can come much later."""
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


def _describe_known_formats() -> str:
    return (
        f"twinrun reads: {'; '.join(known.description for known in FORMATS)}; and printed lines with a step "
        "and a loss (describe others with --pattern). Any file may be gzipped."
    )
