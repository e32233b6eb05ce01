"""Refuse replicates that are really one run: they spread so little that luck passes for an effect."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum

import numpy as np

from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.readers.runs import segments
from twinrun.errors import InputError
from twinrun.wording import place

_FEWEST_POINTS = 4
_POINTS_SAMPLED = 500
_COARSER = 5
# Reruns on a cluster can print equal digits for a while, and then part by a digit at a time.
_SUDDEN_FORK_SHARE, _SLOW_FORK_SHARE = 0.05, 0.5
_CLEAR_UNITS, _CLEAR_SHARE = 5, 1e-5
_RANK_IN_PATH = re.compile(
    r"(?:(?<![a-z])rank|workerlog)[ _.=-]?\d+|(?<=attempt_\d/)\d+(?=/)"
    r"|(?<![a-z\d])(?:gpu|cuda|device|worker|proc|process|node|host|task)[ _.=:-]?\d+(?![a-z\d])",
    re.IGNORECASE,
)
_RANK_SETTINGS = ("rank", "global_rank", "process_index")


def refuse_dependent_runs(arm: Sequence[Run], others: Sequence[Run] = ()) -> None:
    """Check one arm or set. `others` are the runs that it is compared with."""
    segments.refuse_copies(arm)
    segments.refuse_segments(arm)
    _refuse_runs_of_one_file(arm)
    # twinrun trained these itself, each on its own.
    runs = [run for run in arm if "twinrun.varied" not in run.settings]
    _refuse_ranks(runs)
    # Memory or a learning rate can be equal in true replicates.
    runs = [run for run in runs if run.kind != "other"]
    for fine, coarse in rounded_copies(runs):
        raise InputError(
            f"{fine.name} and {coarse.name} are one curve written with more and fewer digits, "
            "so they are the same run, not replicates. Give only one of them."
        )
    starts: dict[bytes, list[Run]] = {}
    for run in runs:
        starts.setdefault(run.values[run.steps.searchsorted(0, "right") :][:2].tobytes(), []).append(run)
    for alike in starts.values():
        for first, second in itertools.combinations(alike, 2):
            _refuse_fork(first, second, others)


def rounded_copies(runs: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Find each run and its copy with fewer digits."""
    units = {run: _loss_resolution(run) for run in runs}
    if units and max(units.values()) > _COARSER * min(units.values()):
        for fine, coarse in itertools.permutations(runs, 2):
            if units[coarse] > _COARSER * units[fine] and _is_rounded_copy(fine, coarse, units[coarse]):
                yield fine, coarse


def shared_values(first: Run, second: Run, *columns: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the steps that both runs have, and there each run's values, or else its own of `columns`."""
    ours, theirs = columns or (first.values, second.values)
    size = min(first.steps.size, second.steps.size)
    if np.array_equal(first.steps[:size], second.steps[:size]):
        return first.steps[:size], ours[:size], theirs[:size]
    steps, *places = np.intersect1d(first.steps, second.steps, assume_unique=True, return_indices=True)
    return steps, ours[places[0]], theirs[places[1]]


def _refuse_runs_of_one_file(arm: Sequence[Run]) -> None:
    """Refuse runs that were all read from one file.

    Runs that follow each other in a file may be two arms, or an old run and a new one.
    """
    unchosen = [run for run in arm if run.runs_in_file > 1]
    for file, count in Counter((run.location or "").rpartition("#")[0] for run in unchosen).items():
        if count > 1:
            raise InputError(
                f"{count} of these runs follow each other in {file}, so they need not be replicates. "
                f"Read each one that you mean by name, as in '{file}#1'."
            )


class _RankSign(Enum):
    """What the files of one run's ranks share."""

    NAME = "are named alike but for the rank or the device. If they are runs of their own, rename them"
    SETTINGS = "have the same settings but for the rank"
    NORMS = "have equal grad norms and different losses"


def _refuse_ranks(runs: Sequence[Run]) -> None:
    """Refuse logs that look like ranks of one run.

    Ranks that log one all-reduced loss give equal curves, which count as one run anyway.
    """
    seen: dict[object, Run] = {}
    for run in runs:
        for mark, sign in _shared_by_ranks(run):
            other = seen.setdefault(mark, run)
            if other is not run and _are_ranks(other, run, sign):
                raise InputError(
                    f"{other.name} and {run.name} look like two ranks of one run, not like replicates: they "
                    f"{sign.value}. Give one file for each run, with the loss averaged over its ranks."
                )


def _shared_by_ranks(run: Run) -> Iterator[tuple[object, _RankSign]]:
    if _RANK_IN_PATH.search(path := run.location or run.name):
        yield _RANK_IN_PATH.sub("", path), _RankSign.NAME
    if any(name in run.settings for name in _RANK_SETTINGS):
        rest = frozenset(item for item in run.settings.items() if not item[0].endswith(("rank", "_index")))
        yield rest, _RankSign.SETTINGS
    norms = run.guards.get("grad_norm", np.empty(0))[:_POINTS_SAMPLED]
    if np.unique(norms).size > 2 * _FEWEST_POINTS:
        yield norms.tobytes(), _RankSign.NORMS


def _are_ranks(first: Run, second: Run, sign: _RankSign) -> bool:
    _, ours, theirs = shared_values(first, second)
    if sign is _RankSign.NORMS:
        # Reruns that differ by rounding can print equal norms too, but their losses are then as close.
        ours, theirs = ours[:_POINTS_SAMPLED], theirs[:_POINTS_SAMPLED]
        return bool(ours.size and np.mean(~np.isclose(ours, theirs, rtol=3e-3, equal_nan=True)) > 0.25)
    is_one_rank = all(first.settings.get(name) == second.settings.get(name) for name in _RANK_SETTINGS)
    if sign is _RankSign.SETTINGS and is_one_rank:
        return False
    return not np.array_equal(ours, theirs, equal_nan=True)


def _loss_resolution(run: Run) -> float:
    """Return the smallest difference that the log's number format can show, late in the run."""
    late = run.values[-_POINTS_SAMPLED:]
    late = late[np.isfinite(late)]
    if late.size < _FEWEST_POINTS:
        return 0.0
    mantissas, exponents = np.frexp(late)
    # bfloat16, float16 and float32.
    bits = next((bits for bits in (8, 11, 24) if not (np.ldexp(mantissas, bits) % 1).any()), 53)
    return max(run.resolution or 0.0, float(np.ldexp(1.0, int(exponents[-1]) - bits)))


def _is_rounded_copy(fine: Run, coarse: Run, unit: float) -> bool:
    _, exact, rounded = shared_values(fine, coarse)
    levels = np.unique(rounded[:: 1 + rounded.size // _POINTS_SAMPLED]).size
    if levels < _FEWEST_POINTS or not np.isfinite(rounded).all() or np.array_equal(exact, rounded):
        return False
    # Early losses are larger, and a format of significant digits rounds them more coarsely.
    larger = np.abs(rounded) > 1.001 * abs(rounded[-1])
    gaps = np.abs(exact - rounded)
    return bool((gaps <= unit * np.where(larger, 10, 1)).all() and np.median(gaps) <= unit / 2)


def _refuse_fork(first: Run, second: Run, others: Sequence[Run]) -> None:
    steps, ours, theirs = shared_values(first, second)
    fork = int((ours != theirs).argmax()) if steps.size else 0
    if fork < 2 or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return
    clear = max(_CLEAR_UNITS * (first.resolution or 0.0), _CLEAR_SHARE * abs(ours[fork]))
    apart = np.abs(ours[fork:] - theirs[fork:]) > clear
    share = (steps[fork - 1] - steps[0]) / (steps[-1] - steps[0])
    if not apart.any() or share < (_SUDDEN_FORK_SHARE if apart[:3].any() else _SLOW_FORK_SHARE):
        return
    # Where all runs come from one checkpoint, the shared history is no part of the difference.
    if any(_differ_before_step(first, other, steps[fork], clear) for other in others):
        raise InputError(
            f"{first.name} and {second.name} are equal up to {place(steps[fork - 1], first.step_unit)}, so "
            "they are forks of one run, not replicates: they share its luck, which the other arm does not. "
            "Give only one of them, or train each replicate from the start."
        )


def _differ_before_step(run: Run, other: Run, step: float, clear: float) -> bool:
    steps, ours, theirs = shared_values(run, other)
    before = steps < step
    return bool(before.any() and np.abs(ours[before] - theirs[before]).max() > clear / _CLEAR_UNITS)
