"""Read the logs at the locations that a user names: a file, a folder or an address, or `FILE#RUN`."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from twinrun.analysis.readers import known_formats
from twinrun.analysis.readers.files import MIB, LogFile
from twinrun.analysis.readers.frameworks import megatron
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.runs import attempts
from twinrun.errors import InputError
from twinrun.parallel import mapped
from twinrun.wording import printable

Group = tuple[Sequence[str], str | None]
"""Locations that belong together, such as an arm's, and the metric to read from them."""

PARALLEL_FROM_BYTES = 16 * MIB
_BYTES_TO_OPEN = 32 * 1024
"""Opening a log takes about as long as reading this much of it."""
_GZIP_RATIO = 10


def read_logs(locations: Sequence[str], metric: str | None, pattern: str | None = None) -> list[Log]:
    """Return one log for each run at these locations."""
    with reading([(locations, metric)], pattern) as groups:
        return next(groups)


@contextlib.contextmanager
def reading(groups: Sequence[Group], pattern: str | None = None) -> Iterator[Iterator[list[Log]]]:
    """Yield each group's logs in turn. Many or large ones are read on several cores."""
    requests = [(location, metric) for locations, metric in groups for location in locations]
    in_parallel = len(requests) > 1 and _is_worth_parallel_reading([location for location, _ in requests])
    with mapped(functools.partial(_read_request, pattern=pattern), requests, in_parallel=in_parallel) as read:
        yield (_as_one_group(itertools.islice(read, len(locations))) for locations, _ in groups)


def bytes_at(location: str) -> int | None:
    """Estimate how much there is to read, or return None for an address or an unreadable path."""
    path = Path(location if _exists(location) else location.rpartition("#")[0] or location)
    try:
        if path.is_dir():
            return sum(
                file.stat().st_size for file in (*path.glob("metrics-*.jsonl"), *path.rglob("*tfevents*"))
            )
        return path.stat().st_size * (_GZIP_RATIO if path.suffix == ".gz" else 1)
    except (OSError, ValueError):
        return None


def _is_worth_parallel_reading(locations: Sequence[str]) -> bool:
    """Tell whether to read on several cores. An address is read here, where the user's login is."""
    sizes = [bytes_at(location) for location in locations]
    return None not in sizes and sum((size or 0) + _BYTES_TO_OPEN for size in sizes) >= PARALLEL_FROM_BYTES


@contextlib.contextmanager
def _printable_errors() -> Iterator[None]:
    """Escape control characters in an error, since it quotes names and lines of the user's files."""
    try:
        yield
    except InputError as error:
        raise InputError(printable(str(error))) from None


def _read_request(request: tuple[str, str | None], pattern: str | None) -> list[Log]:
    with _printable_errors():
        return _read_location(*request, pattern)


def _as_one_group(read: Iterator[list[Log]]) -> list[Log]:
    with _printable_errors():
        return megatron.with_arguments_shared([log for logs in read for log in logs])


def _read_location(location: str, metric: str | None, pattern: str | None) -> list[Log]:
    marks = [] if _exists(location) else [at for at, letter in enumerate(location) if letter == "#"]
    at = next((at for at in marks if _exists(location[:at])), None)
    if marks and "://" in location and location[marks[-1] + 1 :].isdecimal():
        at = marks[-1]
    if at is None:
        return _read_runs(location, metric, pattern)
    place, wanted = location[:at], location[at + 1 :]
    logs = _read_runs(place, metric, pattern, column=wanted)
    prefix = f"{Path(place).resolve()}#"
    runs = {
        log.location.removeprefix(prefix)
        if log.location.startswith(prefix)
        else log.location.rpartition("#")[2]: log
        for log in logs
    }
    if wanted not in runs:
        held = (
            f"Its runs are {', '.join(map(repr, list(runs)[:40]))}"
            if len(logs) > 1
            else "Give it without the #"
        )
        raise InputError(f"{place} has no run {wanted!r}. {held}.")
    runs[wanted].runs_in_file = 1
    return [runs[wanted]]


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).exists()
    except OSError:
        return False


def _read_runs(
    location: str, metric: str | None, pattern: str | None, column: str | None = None
) -> list[Log]:
    """Read a location, and name the runs that follow each other in it `NAME#1`, `NAME#2` and so on."""
    runs = []
    for _, logs in itertools.groupby(
        _read_whole(location, metric, pattern, column), lambda log: log.location
    ):
        parts = [part for log in logs for part in attempts.separate(log, metric, log.name)]
        for number, part in enumerate(parts, 1) if len(parts) > 1 else ():
            part.name, part.location = f"{part.name}#{number}", f"{part.location}#{number}"
            part.runs_in_file = len(parts)
        for earlier in parts[:-1]:
            earlier.crashed = False
        runs += parts
    return runs


def _read_whole(location: str, metric: str | None, pattern: str | None, column: str | None) -> list[Log]:
    if (logs := known_formats.read_address(location, metric)) is not None:
        return logs
    path = Path(location)
    # A relative path is shown as the user typed it.
    name = path.name if path.is_absolute() else str(path)
    try:
        if path.is_dir():
            return known_formats.read_folder(path, name, metric)
        if not path.is_file():
            problem = "is a pipe or a device; save it to a file first" if path.exists() else "does not exist"
            raise InputError(f"{location!r} {problem}.")
        file = LogFile(path)
        logs = known_formats.read_file(file, metric, pattern, column)
    except MemoryError:
        raise InputError(
            f"Cannot read {location!r}: out of memory. Allow more, or keep only every tenth line."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {location!r}: {error.strerror or error}.") from None
    for log in logs:
        log.location = str(path.resolve()) + (f"#{log.name}" if log.name else "")
        log.name = log.name or name
        log.warnings += sorted(file.warnings)
    return logs
