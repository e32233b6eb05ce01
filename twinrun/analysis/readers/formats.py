"""Chooses the reader for a source, by its content."""

from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.readers import (
    attempts,
    events,
    json_files,
    megatron,
    mlflow,
    printed,
    run_folder,
    table,
    text,
    wandb_history,
)
from twinrun.analysis.readers import pattern as by_pattern
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log
from twinrun.errors import InputError
from twinrun.formats.store import RunFolder
from twinrun.wording import printable

FORMATS = (
    "twinrun reads: the standard output of Megatron, torchtitan and NeMo; Megatron's golden-value JSON; "
    "TensorBoard event files and folders; Hugging Face trainer_state.json; MLPerf and MLflow logs; "
    "CSV (also W&B, TensorBoard and Lightning exports) and JSONL with `step` and `loss` columns; "
    "printed lines with a step and a loss (describe others with --pattern); "
    "any of these gzipped; its own run folders; and wandb://ENTITY/PROJECT/RUN."
)


def read_logs(sources: Sequence[str], metric: str | None, pattern: str | None = None) -> list[Log]:
    """One log for each run in these sources."""
    try:
        return _with_dumps_shared(
            [log for source in sources for log in _read_chosen(source, metric, pattern)]
        )
    except InputError as error:
        raise InputError(printable(str(error))) from None


def _with_dumps_shared(logs: list[Log]) -> list[Log]:
    """Megatron's first rank prints the arguments and its last the losses, often to two files."""
    dumps = [log for log in logs if log.format == megatron.FORMAT and not _has_lines(log)]
    for dump in dumps:
        folder = Path(dump.source).parent
        near = [log for log in logs if log.format == megatron.FORMAT and Path(log.source).parent == folder]
        takers = [log for log in near if _has_lines(log) and len(log.settings) < 2]
        if len(near) != 2 or not takers:
            raise InputError(
                f"{dump.name} holds Megatron's arguments but no iteration line. The last rank prints the "
                "losses: give its log too, from the same folder. If the run never started, leave it out."
            )
        takers[0].settings |= dump.settings
        takers[0].ended_on_purpose |= dump.ended_on_purpose
        takers[0].warnings.append(f"Its arguments are taken from {dump.name}.")
    return [log for log in logs if not any(log is dump for dump in dumps)]


def _has_lines(log: Log) -> bool:
    return bool(log.metrics) or any(
        series.steps.size for name, series in log.series.items() if name != megatron.PEAK_MEMORY
    )


def _read_chosen(source: str, metric: str | None, pattern: str | None) -> list[Log]:
    """`FILE#NAME` is one of the runs in a file."""
    marks = [] if _exists(source) else [at for at, letter in enumerate(source) if letter == "#"]
    at = next((at for at in marks if _exists(source[:at])), None)
    if source.startswith(wandb_history.SCHEME) and source.rpartition("#")[2].isdecimal():
        at = marks[-1]
    if at is None:
        return _read_source(source, metric, pattern)
    place, wanted = source[:at], source[at + 1 :]
    logs = _read_source(place, metric, pattern, column=wanted)
    prefix = f"{Path(place).resolve()}#"
    runs = {
        log.source.removeprefix(prefix)
        if log.source.startswith(prefix)
        else log.source.rpartition("#")[2]: log
        for log in logs
    }
    if wanted not in runs:
        held = (
            f"Its runs are {', '.join(map(repr, list(runs)[:40]))}"
            if len(logs) > 1
            else "Give it without the #"
        )
        raise InputError(f"{place} has no run {wanted!r}. {held}.")
    runs[wanted].one_of = 1
    return [runs[wanted]]


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).exists()
    except OSError:
        return False


def _separated(log: Log, metric: str | None) -> list[Log]:
    """The runs of a log that already has its name and its source."""
    logs = attempts.separate(log, metric, log.name)
    for number, each in enumerate(logs, 1) if len(logs) > 1 else ():
        each.name, each.source = f"{log.name}#{number}", f"{log.source}#{number}"
    return logs


def _read_source(
    source: str, metric: str | None, pattern: str | None, column: str | None = None
) -> list[Log]:
    return [each for log in _read_whole(source, metric, pattern, column) for each in _separated(log, metric)]


def _read_whole(source: str, metric: str | None, pattern: str | None, column: str | None) -> list[Log]:
    if source.startswith(wandb_history.SCHEME):
        return wandb_history.read(source, metric)
    path = Path(source)
    # A relative path is shown as the user typed it.
    name = path.name if path.is_absolute() else str(path)
    try:
        if path.is_dir():
            return _read_folder(path, name, metric)
        if not path.is_file():
            problem = "is a pipe or a device; save it to a file first" if path.exists() else "does not exist"
            raise InputError(f"{source!r} {problem}.")
        file = LogFile(path)
        logs = _read_file(file, metric, pattern, column)
    except OSError as error:
        raise InputError(f"Cannot read {source!r}: {error.strerror or error}.") from None
    for log in logs:
        log.source = str(path.resolve()) + (f"#{log.name}" if log.name else "")
        log.name = log.name or name
        log.warnings += sorted(file.warnings)
    return logs


def _read_folder(folder: Path, name: str, metric: str | None) -> list[Log]:
    if RunFolder(folder).exists():
        return [run_folder.read(RunFolder(folder))]
    found = events.find(folder)
    if not found and (paths := mlflow.find(folder)):
        log = mlflow.read([LogFile(path) for path in paths], metric)
        log.name, log.source = name, str(folder.resolve()).removesuffix("/metrics")
        return [log]
    logs, without_scalars = [], []
    for place, paths in found.items():
        log = events.read([LogFile(path) for path in paths], metric)
        log.name = name if len(found) == 1 else str(name / place.relative_to(folder))
        # A folder with one event file is the same run as that file.
        log.source = str((paths[0] if len(paths) == 1 else place).resolve())
        if log.choices():
            logs.append(log)
        else:
            without_scalars.append(log.name)
    if not logs:
        raise InputError(
            f"The folder {folder} is no run folder and has no TensorBoard scalars. "
            f"Give the log files in it instead. {FORMATS}"
        )
    if without_scalars:
        logs[0].warnings.append(f"Left out, for holding no scalars: {', '.join(without_scalars)}.")
    return logs


def _read_file(file: LogFile, metric: str | None, pattern: str | None, column: str | None) -> list[Log]:
    file.refuse_oversized_archive()
    head = file.head(events.HEADER.size)
    if events.recognises(head):
        return [events.read([LogFile(file.path)], metric)]
    start = file.start()
    if pattern is not None and not _is_binary(start):
        return [by_pattern.read(file, pattern, metric)]
    if reader := text.find_reader(start):
        return [text.read(file, reader, metric)]
    try:
        logs = _read_structured(file, start, metric, column)
    except InputError as error:
        # Printed output can begin with its settings as JSON, or with a line that looks like a header.
        try:
            logs = printed.read(LogFile(file.path), metric, plainly_only=True)
        except InputError:
            raise error from None
        if not logs:
            raise
    if logs is None and not _is_binary(start):
        logs = _read_text(file, metric)
    if logs:
        return logs
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        problem = "is UTF-16 text. Save it as UTF-8"
    elif _is_binary(start):
        problem = "is a binary file"
    elif not start.strip():
        problem = "is empty"
    else:
        problem = (
            f"has no loss line of a known framework and no `step` column; it begins {start.strip()[:60]!r}"
        )
    raise InputError(f"{file.path} {problem}. {FORMATS}")


def _read_structured(file: LogFile, start: str, metric: str | None, column: str | None) -> list[Log] | None:
    """None for a file that is neither JSON nor a table."""
    if json_files.recognises(start):
        return json_files.read(file, start, metric)
    if mlflow.recognises(start):
        return [mlflow.read([file], metric)]
    if layout := table.find_layout(start):
        return table.read(file, layout, metric, column)
    return None


def _read_text(file: LogFile, metric: str | None) -> list[Log]:
    """Start-up output can fill many megabytes before a framework's first loss."""
    started_megatron = False
    for block in file.blocks():
        if reader := text.find_reader(block):
            return [text.read(file, reader, metric)]
        started_megatron = started_megatron or "- arguments -" in block
    logs = printed.read(file, metric, plainly_only=started_megatron)
    return logs or ([text.read(file, megatron, metric)] if started_megatron else [])


def _is_binary(start: str) -> bool:
    sample = start[:4096]
    return 10 * (sample.count("\0") + sample.count("\ufffd")) > len(sample)
