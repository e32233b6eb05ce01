"""Tell a copy of a log from a deterministic rerun. A copy must never count as evidence."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.independence import rounded_copies, shared_values
from twinrun.analysis.checks.variation import recorded
from twinrun.analysis.curves.run import Run
from twinrun.formats.results import Varied

_TIMINGS_SAMPLED, _FEWEST_TIMINGS = 200, 4
_PRINTED_SECONDS = 1e-4
_CLOCK_READING = re.compile(
    rb"\d\d:\d\d:\d\d|\d[\d.]{0,20} ?(?:ms|it/s|s/it)\b|(?:time|timestamp|elapsed)\w{0,20}\W{1,4}\d[\d.]*",
    re.IGNORECASE,
)
# An event file, a Trainer's summary, or a table with a column of the time of day.
_HAS_A_CLOCK = re.compile(
    rb"brain\.Event|train_runtime|\A[^\n]*(?:timestamp|wall.?time|_runtime)", re.IGNORECASE
)
_BYTES_SAMPLED, _COPIED_SHARE = 2**18, 0.9


def trained_apart(runs: Sequence[Run]) -> bool:
    """Tell whether the logs show that some two of these runs are trainings of their own."""
    return any(
        _same_timings(first, second) is False
        or _are_launched(first, second)
        or _same_clock(first, second) is False
        for first, second in itertools.combinations(runs, 2)
    )


def is_copy(first: Run, second: Run) -> bool:
    """Tell whether two runs with one curve also have one clock, which two trainings never have."""
    timings = _same_timings(first, second)
    return bool(_same_clock(first, second)) if timings is None else timings


def copies_across_arms(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    labels: Sequence[int],
    *,
    paired: bool,
    varied: Varied,
    are_equal: bool,
) -> Iterator[Caveat]:
    """Find a baseline run that stands in the candidate's arm too. `labels` are equal for equal curves."""
    split, rounded = len(baseline), [set(pair) for pair in rounded_copies([*baseline, *candidate])]
    # Reruns of one seed that differ among themselves cannot be repeated to the last digit.
    can_repeat = are_equal and not (varied == "rounding" and len(set(labels)) > 1)
    for (row, ours), (other, theirs) in itertools.product(enumerate(baseline), enumerate(candidate, split)):
        if labels[row] != labels[other] and {ours, theirs} not in rounded:
            continue
        pair = f"runs {ours.name!r} and {theirs.name!r}"
        if is_copy(ours, theirs):
            text = f"{pair} have equal losses and equal times, so one is a copy and the change was never run"
            yield Caveat("copy", text, "Give the candidate's own log.")
            return
        if not (can_repeat or len(labels) == 2 or trained_apart([ours, theirs])):
            advice = "" if paired else "If they share a seed, declare pairs."
            yield Caveat("copy", f"{pair} have equal curves, so the arms are not independent", advice)
            return


def _same_timings(first: Run, second: Run) -> bool | None:
    """Compare the step times. None if the logs have none, or too few different ones to tell."""
    if first.step_seconds is None or second.step_seconds is None:
        return None
    _, ours, theirs = shared_values(first, second, first.step_seconds, second.step_seconds)
    known = np.isfinite(ours) & np.isfinite(theirs)
    ours, theirs = ours[known][:_TIMINGS_SAMPLED], theirs[known][:_TIMINGS_SAMPLED]
    if not np.allclose(
        ours, theirs, rtol=1e-6, atol=_PRINTED_SECONDS * (first.resolution != second.resolution)
    ):
        return False
    return True if np.unique(ours).size >= _FEWEST_TIMINGS else None


def _are_launched(first: Run, second: Run) -> bool:
    """Tell whether twinrun trained these as two runs. A copy of a run folder keeps its id."""
    return len(recorded([first, second], "twinrun.run_id")) == 2


def timed_lines(run: Run) -> list[bytes]:
    """List the lines at the start of a run's log that hold a time. Empty if too few times differ."""
    start = _start_of(run)
    if _HAS_A_CLOCK.search(start):
        return start.splitlines()
    if len(set(_CLOCK_READING.findall(start))) < _FEWEST_TIMINGS:
        return []
    return [line for line in start.splitlines() if _CLOCK_READING.search(line)]


def _same_clock(first: Run, second: Run) -> bool | None:
    """Tell whether two logs have the same timed lines, but for a few that were cut. None without any."""
    ours, theirs = (set(timed_lines(run)) for run in (first, second))
    if not (ours and theirs):
        return None
    # One line can hold the only time, as a Trainer's summary does.
    summaries = [{line for line in lines if b"train_runtime" in line} for lines in (ours, theirs)]
    return summaries[0] == summaries[1] and len(ours & theirs) >= _COPIED_SHARE * min(len(ours), len(theirs))


def _start_of(run: Run) -> bytes:
    """Read the start of a run's log. It is empty unless the run is one whole file."""
    try:
        with Path(run.location or "").open("rb") as file:
            return file.read(_BYTES_SAMPLED)
    except OSError:
        return b""
