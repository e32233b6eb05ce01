"""Lines that the user describes with a regular expression."""

import itertools
import math
import re
from collections.abc import Iterator

from twinrun.analysis.curves.run import kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import CUT_OFF, LogFile
from twinrun.analysis.readers.log import Log, NoCurveError, SeriesBuilder, Statement
from twinrun.errors import InputError
from twinrun.formats.megatron_output import strip_colours
from twinrun.secrets import scrub

NAME = "lines that match the pattern"
_EXAMPLE = r"'step (?P<step>\d+) loss (?P<loss>\S+)'"
_GROUPED = re.compile(r"\d{1,3}(,\d{3})+(\.\d+)?")
_NON_FINITE = re.compile(r"-?(?<![a-z])(?:nan|inf)\b", re.IGNORECASE)
_MOST_NON_FINITE = 100
_SHOWN = 200


def read(file: LogFile, pattern: str, metric: str | None) -> Log:
    compiled = _compile(file, pattern, metric)
    log, recorder = Log(format=NAME, series={}), SeriesBuilder()
    planned, length_before, last_loss = None, 0, "1.0"
    losses = [name for name in compiled.groupindex if kind_of(name) != "other"]
    for number, (line, is_whole) in enumerate(_lines(file), 1):
        for found, texts in _matches(compiled, line, last_loss):
            if (
                not is_whole
                and found.end() == len(line)
                and found.string == line
                and len(texts.get(found.lastgroup or "", "")) < length_before
            ):
                log.warnings.append(CUT_OFF)
                continue
            length_before = len(texts.get(found.lastgroup or "", ""))
            row = {
                name: _number(name, text, f"{file.path}, line {number}", line) for name, text in texts.items()
            }
            if (step := row.pop("step", None)) is None:
                raise InputError(
                    f"{file.path}, line {number}: --pattern matches {_shown(line)!r} without a step."
                )
            if (stated := row.pop("planned_steps", planned)) != planned:
                planned = stated
                log.statements.append(Statement(recorder.count, planned_steps=planned))
            for name, value in row.items():
                recorder.add(name, step, value)
            last_loss = next(
                (texts[name] for name in losses if math.isfinite(row.get(name, math.nan))), last_loss
            )
            log.matched = log.matched or _shown(line)
    log.series = recorder.series()
    if not log.series:
        raise NoCurveError(f"--pattern matches no line of {file.path}. {_sample(file)}")
    if not names.candidates(list(log.series), None):
        log.default_metric = "validation_loss"
    return log


def _matches(
    compiled: re.Pattern[str], line: str, stand_in: str
) -> Iterator[tuple[re.Match[str], dict[str, str]]]:
    """Yield each match with its groups, also where a group that takes only digits meets a `nan`."""
    matches = list(compiled.finditer(line))
    replaced: set[int] = set()
    if not matches and len(parts := _NON_FINITE.split(line, _MOST_NON_FINITE)) > 1:
        # The last loss stands in, since the pattern is known to take a number of its shape.
        ends = itertools.accumulate(len(part) + len(stand_in) for part in parts[:-1])
        replaced = {end - len(stand_in) for end in ends}
        matches = list(compiled.finditer(stand_in.join(parts)))
    for found in matches:
        texts = {name: text for name, text in found.groupdict().items() if text is not None}
        hidden = {name: "nan" for name in texts if found.start(name) in replaced}
        if not replaced or (hidden and not hidden.keys() & {"step", "planned_steps"}):
            yield found, texts | hidden


def _compile(file: LogFile, pattern: str, metric: str | None) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"--pattern is no regular expression: {error}. Write it like {_EXAMPLE}. {_sample(file)}"
        ) from None
    groups = list(compiled.groupindex)
    has_value = names.candidates(groups, metric) or any(kind_of(name) != "other" for name in groups)
    if "step" not in groups or not has_value:
        raise InputError(
            f"--pattern needs the named groups `step` and `loss`, as in {_EXAMPLE}. {_sample(file)}"
        )
    return compiled


def _lines(file: LogFile) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether a newline ends it."""
    for block in file.blocks():
        *whole, last = strip_colours(block).split("\n")
        yield from ((line, True) for line in whole)
        if last:
            yield last, False


def _number(name: str, text: str, place: str, line: str) -> float:
    spelled = text.strip().rstrip(",;")
    if _GROUPED.fullmatch(spelled) and ("." in spelled or kind_of(name) == "other"):
        spelled = spelled.replace(",", "")
    try:
        return float(spelled)
    except ValueError:
        raise InputError(
            f"{place}: the group `{name}` of --pattern matches {_shown(text)!r}, which is no "
            f"number, in {_shown(line)!r}."
        ) from None


def _sample(file: LogFile) -> str:
    """Quote the file's line that the pattern was most likely meant for."""
    lines = [line for line in strip_colours(file.start()).split("\n") if line.strip()]
    numbered = [line for line in lines if re.search(r"\d\.\d", line)]
    likely = [line for line in numbered if "loss" in line.lower()] or numbered or lines
    return f"A line of the file: {_shown(likely[len(likely) // 2])!r}" if likely else "The file is empty."


def _shown(line: str) -> str:
    return scrub(line[: 10 * _SHOWN]).strip()[:_SHOWN]
