"""Tell a copy of a log from a deterministic rerun. A copy must never count as evidence."""

import filecmp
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
_CLOCK = re.compile(
    rb"\d\d:\d\d:\d\d|\d(?:it/s|s/it)|(?i:timestamp|wall_?time|runtime\b|elapsed)|brain\.Event"
)
_BYTES_SAMPLED = 2**18


def trained_apart(runs: Sequence[Run]) -> bool:
    """Tell whether the logs show that some two of these runs are trainings of their own."""
    return any(
        _same_timings(first, second) is False or _are_launched(first, second)
        for first, second in itertools.combinations(runs, 2)
    )


def is_copy(first: Run, second: Run) -> bool:
    """Tell whether two runs with one curve also have one clock, which two trainings never have."""
    return bool(_same_timings(first, second)) or _are_one_timed_file(first, second)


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


def _are_one_timed_file(first: Run, second: Run) -> bool:
    ours, theirs = (Path(run.location or "") for run in (first, second))
    try:
        if not (ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)):
            return False
        with ours.open("rb") as file:
            return bool(_CLOCK.search(file.read(_BYTES_SAMPLED)))
    except OSError:  # An address is no path.
        return False
