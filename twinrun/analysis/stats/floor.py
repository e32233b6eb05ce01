"""A floor: run-to-run variance, measured once and stored. It never holds a mean."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import divergences
from twinrun.analysis.checks.guards import guard_levels
from twinrun.analysis.checks.independence import refuse_dependent_runs
from twinrun.analysis.checks.variation import check_matching, what_varied
from twinrun.analysis.curves.align import AXES, positions_on
from twinrun.analysis.curves.coverage import uneven_lengths, unfinished
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scaled import Curves, curves_of
from twinrun.analysis.curves.window import Window, parse_window, window_or_end
from twinrun.analysis.stats.estimate import Noise, pool, spread
from twinrun.errors import InputError
from twinrun.formats.results import Varied
from twinrun.formats.store import floor_file
from twinrun.formats.stored_files import DamagedError, read_as, write_json
from twinrun.wording import count

# Related recipes differ in noise, so no number of them is worth more than 11 reruns of the recipe itself.
MOST_BORROWED_DF = 10.0


@dataclass(frozen=True)
class FloorRun:
    """Recognises one of a floor's reruns, also under another name or after it has trained further."""

    name: str
    points: int
    digest: str


@dataclass(frozen=True, kw_only=True)
class Floor:
    """Run-to-run noise for `compare`. Make one with `noise_floor`; keep it with `save` and `load`."""

    metric: str
    window: str
    varied: Varied
    paired: bool
    absolute: bool
    sets: int
    noise: Mapping[str, Noise]
    """Of the `window`, and where it could be measured of the `last_tenth` and each guard."""
    lengths: Mapping[str, float]
    """The median run's length, on each axis that all have."""
    window_points: int
    """The number of points in the window, in the median set."""
    runs: tuple[FloorRun, ...]
    warnings: tuple[str, ...] = ()

    @property
    def sd_pct(self) -> float | None:
        """The sd of a run's window mean, or of a pair's difference. None for an absolute floor."""
        return None if self.absolute else 100 * self.noise["window"].sd

    @property
    def public(self) -> bool:
        """Whether this is the floor from public reruns, the only one that lists no runs."""
        return not self.runs

    @property
    def df(self) -> float:
        return self.noise["window"].df

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), {"floor": dataclasses.asdict(self)})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Floor":
        """Open a floor's file, or the floor of a history that `twinrun track` keeps."""
        if not (path := floor_file(Path(path))).is_file():
            raise InputError(f"There is no floor file at {path}. Make one with `twinrun floor`.")
        try:
            return read_as(_FloorFile, path).floor
        except DamagedError:
            raise InputError(
                f"{path} is damaged, or is not a floor. Make one with `twinrun floor`."
            ) from None


@dataclass(frozen=True)
class _FloorFile:
    floor: Floor

    def __post_init__(self) -> None:
        floor = self.floor
        parse_window(floor.window)
        sizes = [size for noise in floor.noise.values() for size in (noise.sd, noise.df)]
        sizes += [*floor.lengths.values(), *(run.points for run in floor.runs)]
        if "window" not in floor.noise or not all(0 < size < math.inf for size in sizes):
            raise ValueError("its sizes are not all positive")


def noise_floor(
    sets: Sequence[Sequence[Run]],
    *,
    window: str | None = None,
    at: str | None = None,
    varied: Varied | None = None,
    paired: bool = False,
    absolute: bool = False,
) -> Floor:
    """Measure a floor on sets of reruns, one set for each recipe.

    With `paired`, the sets come in twos that share their seeds in order, and the floor is that of a pair's
    difference. `absolute` makes a floor for comparisons with `margin_abs`, and `at="end"` one for
    final values.
    """
    if not isinstance(sets, Sequence) or not sets:
        raise InputError("A floor needs a list of sets of reruns, such as noise_floor([reruns]).")
    groups = [replicates.as_runs(runs, "Each set of reruns") for runs in sets]
    runs = [run for group in groups for run in group]
    parsed = parse_window(window_or_end(window, at))
    replicates.refuse_repeats(runs)
    warnings = replicates.check_metrics(runs)
    for group in groups:
        refuse_dependent_runs(group)
    kind = what_varied(groups, varied)
    if paired and len(groups) % 2:
        raise InputError(
            "A paired floor needs sets in twos: each pair of sets holds the same seeds in order."
        )

    measured, points = [], []
    size = 2 if paired else 1
    known: dict[str, tuple[int, str]] = {}
    for first in range(0, len(groups), size):
        arms = groups[first : first + size]
        if paired:
            warnings += check_matching(arms[0], arms[1], kind, paired=True)
        for run in (run for arm in arms for run in arm):
            seen_in, name = known.setdefault(digest(run, run.values.size), (first, run.name))
            if seen_in != first:
                raise InputError(
                    f"Runs {name!r} and {run.name!r} are the same run, in two sets. Give it once."
                )
        noise, curves, notes = _measure(arms, parsed, absolute)
        points.append(curves.window.weights.size)
        measured.append(noise)
        warnings += curves.warnings + notes
    combined = {
        key: combine([noise[key] for noise in measured])
        for key in measured[0]
        if all(key in noise for noise in measured)
    }
    last_steps = [run.steps[-1] for run in runs]
    if max(last_steps) > 2 * min(last_steps):
        warnings.append(
            f"The sets' runs differ in length by more than 2x ({count(min(last_steps), 'steps')} to "
            f"{count(max(last_steps), 'steps')} steps), and noise changes with length."
        )
    return Floor(
        metric=runs[0].metric,
        window=parsed.text,
        varied=kind,
        paired=paired,
        absolute=absolute,
        sets=len(measured),
        noise={key: noise for key, noise in combined.items() if noise.sd > 0},
        lengths=lengths_of(runs),
        window_points=int(np.median(points)),
        runs=tuple(FloorRun(run.name, run.values.size, digest(run, run.values.size)) for run in runs),
        warnings=(*(f"{run.name}: {warning}" for run in runs for warning in run.warnings), *warnings),
    )


def _measure(
    arms: Sequence[list[Run]], window: Window, absolute: bool
) -> tuple[dict[str, Noise], Curves, list[str]]:
    """Return the noise of one set, or of the differences between two paired sets."""
    runs = [run for arm in arms for run in arm]
    if len(arms[0]) < 2:
        raise InputError(f"Run {runs[0].name!r} is alone in its set. A floor needs 2 or more reruns a set.")
    for divergence in divergences(runs):
        raise InputError(f"{divergence} A floor needs reruns that all finished.")
    curves = curves_of(runs, window, absolute=absolute)
    shortfall = uneven_lengths(runs) if curves.at_end else curves.shortfall
    if shortfall and shortfall.far:
        raise InputError(f"A floor needs reruns that all cover the window, and {shortfall.cause}.")
    groups = [range(start, start + len(arms[0])) for start in range(0, len(runs), len(arms[0]))]
    labels = replicates.first_with_equal_curve(runs, curves)
    rows, warnings = replicates.distinct(runs, labels, groups, paired=len(arms) == 2)
    if stopped := unfinished(runs):
        warnings.append(f"This is the noise of unfinished runs: {stopped.cause}.")
    levels = {
        "window": curves.window.mean(curves.values),
        "last_tenth": curves.last_tenth.mean(curves.values),
        **guard_levels(runs, curves)[0],
    }
    noise = {
        key: spread(level[rows[0]], less=level[rows[1]] if len(arms) == 2 else None)
        for key, level in levels.items()
    }
    if noise["window"].sd == 0:
        raise InputError(
            f"The reruns in the set of {runs[0].name!r} have no variance, so they say nothing about noise. "
            "Where training is deterministic, give each rerun a new seed."
        )
    return noise, curves, warnings


def combine(noises: Sequence[Noise]) -> Noise:
    """Pool one or two sets; fit a scaled inverse chi-square to more (Smyth 2004, section 6.2)."""
    pooled = pool(noises)
    if len(noises) < 3:
        return pooled
    most = min(MOST_BORROWED_DF, pooled.df)
    if any(noise.sd == 0 for noise in noises):
        # A tie in the printed digits of a last point has no logarithm.
        return Noise(pooled.sd, most)
    from scipy.optimize import brentq

    half_df = np.array([noise.df for noise in noises]) / 2
    logs = 2 * np.log([noise.sd for noise in noises]) - special.digamma(half_df) + np.log(half_df)
    excess = logs.var(ddof=1) - special.polygamma(1, half_df).mean()
    df = most
    if excess > special.polygamma(1, most / 2):
        df = brentq(lambda df: special.polygamma(1, df / 2) - excess, 1e-6, most)
    return Noise(math.exp((logs.mean() + special.digamma(df / 2) - math.log(df / 2)) / 2), df)


def check_fit(
    floor: Floor, *, metric: str, window: Window, varied: Varied, paired: bool, absolute: bool
) -> list[str]:
    """Refuse a floor that measured something else. Needs no runs, so it can come before training."""
    if not isinstance(floor, Floor):
        raise InputError("The floor must come from twinrun.noise_floor or twinrun.Floor.load.")
    pairing = {True: "paired", False: "unpaired"}
    scale = {True: "the metric's own units", False: "percent"}
    if not replicates.same_metric(floor.metric, metric):
        misfit = f"it is for the metric {floor.metric!r}, and the runs hold {metric!r}"
    elif parse_window(floor.window) != window:
        misfit = f"it is for the window {floor.window}, and the comparison uses {window.text}"
    elif floor.paired != paired:
        misfit = f"it is for {pairing[floor.paired]} runs, and the comparison is {pairing[paired]}"
    elif floor.absolute != absolute:
        misfit = f"it is in {scale[floor.absolute]}, and the margin is in {scale[absolute]}"
    elif floor.public:
        # Seeds add to rounding noise, so it errs on the safe side for either kind.
        return []
    elif {floor.varied, varied} == {"rounding", "seed"}:
        misfit = f"its reruns differ by {floor.varied}, and these replicates differ by {varied}"
    elif floor.varied != varied:
        return [
            f"What varied between reruns is {floor.varied} for the floor and {varied} for the arms. "
            "A floor of rounding noise is far too low for runs with different seeds."
        ]
    else:
        return []
    raise InputError(f"The floor does not fit: {misfit}. Match it, or make another with `twinrun floor`.")


def check_runs(floor: Floor, runs: Sequence[Run], curves: Curves) -> list[str]:
    """Refuse runs to which the floor does not apply, and warn where it may not."""
    digests = {(member.points, member.digest) for member in floor.runs}
    for run in runs:
        for points in {points for points, _ in digests if points <= run.values.size}:
            if (points, digest(run, points)) in digests:
                raise InputError(
                    f"Run {run.name!r} is one of the floor's own reruns, so its noise would count twice. "
                    "Use a new run, or a floor made without it."
                )
    if curves.shortfall and curves.shortfall.far:
        raise InputError(
            f"The floor does not fit: it is for runs that cover the window, and {curves.shortfall.cause}. "
            "Finish the run, or compare without the floor."
        )
    lengths = lengths_of(runs)
    axis = next((axis for axis in AXES if axis in lengths and axis in floor.lengths), None)
    warnings = []
    if axis and not 0.5 <= lengths[axis] / floor.lengths[axis] <= 2:
        warnings.append(
            f"The floor's runs have {count(floor.lengths[axis], axis)} {axis} and these have "
            f"{count(lengths[axis], axis)}. Noise changes with length, and these differ by more than 2x."
        )
    sampled = runs[0].kind == "training_loss" and runs[0].sampling != "interval_mean"
    if sampled and 2 * curves.window.weights.size < floor.window_points:
        warnings.append(
            f"The floor's runs have {floor.window_points:,} points in the window and these have "
            f"{curves.window.weights.size:,}. A mean of fewer batches is noisier than the floor says."
        )
    return warnings


def lengths_of(runs: Sequence[Run]) -> dict[str, float]:
    return {
        axis: float(np.median([getattr(run, axis)[-1] for run in runs]))
        for axis in AXES
        if all(positions_on(run, axis) is not None for run in runs)
    }


def digest(run: Run, points: int) -> str:
    sample = run.values[:points][:: -(1 + points // 1000)]
    return hashlib.sha256(sample.astype("<f8").tobytes()).hexdigest()[:32]
