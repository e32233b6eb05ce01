"""The whole procedure for one comparison: check the runs, measure them, and describe the difference."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import divergences, restarts
from twinrun.analysis.checks.guards import without_guards
from twinrun.analysis.checks.independence import refuse_dependent_runs
from twinrun.analysis.checks.settings import compare_settings
from twinrun.analysis.checks.step_time import compare_step_time
from twinrun.analysis.checks.variation import check_matching, emulated, what_varied
from twinrun.analysis.comparing.arms import Arms
from twinrun.analysis.comparing.comparison import Comparison, Replicate
from twinrun.analysis.comparing.measure import measure
from twinrun.analysis.comparing.thinning import whole_curves
from twinrun.analysis.curves.lag import lag_of
from twinrun.analysis.curves.parting import Parting, first_difference
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT, Margin
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window, window_or_end
from twinrun.analysis.stats.floor import Floor, check_fit
from twinrun.analysis.stats.looks import Looks
from twinrun.analysis.stats.onset import bins_of
from twinrun.analysis.stats.public_noise import PUBLIC, public_floor
from twinrun.analysis.stats.scatter import reach
from twinrun.errors import InputError
from twinrun.formats.results import EarlyStop, Varied


def compare(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    *,
    name: str = "candidate against baseline",
    floor: Floor | str | None = None,
    window: str | None = None,
    at: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    margin_abs: float | None = None,
    paired: bool = False,
    varied: Varied | None = None,
    max_runs: int | None = None,
    interleaved: bool = False,
    skip_guards: Sequence[str] = (),
) -> Comparison:
    """Say whether the candidate's runs differ from the baseline's by more than run-to-run noise.

    Args:
        floor: stored noise, or `"public"` for a cautious figure from public reruns of other recipes.
        window: `START:END` in tokens (`4B:16.8B`), steps (`1000:5000`) or percent; the second half if None.
        at: `"end"` compares each run's final value in place of a window, so lengths may differ.
        margin_pct: the largest difference that counts as `equivalent`.
        margin_abs: a margin in the metric's own units. It replaces `margin_pct` and drops the logarithm.
        paired: the arms hold the same seeds in the same order.
        varied: what differs between replicates, `rounding` or `seed`. Run folders record it themselves.
        max_runs: the most runs an arm, declared beforehand, if runs are added until the answer is clear.
        interleaved: the arms' jobs ran side by side or in turn, so their step times can be compared.
        skip_guards: guards that some of the logs lack, such as `param_norm`, to be left out.

    Raises:
        InputError: the runs or the settings do not allow an answer.
    """
    return measured(
        baseline,
        candidate,
        name=name,
        floor=floor,
        window=window,
        at=at,
        margin_pct=margin_pct,
        margin_abs=margin_abs,
        paired=paired,
        varied=varied,
        max_runs=max_runs,
        interleaved=interleaved,
        skip_guards=skip_guards,
    )


def measured(
    baseline: Sequence[Run],
    candidate: Sequence[Run],
    *,
    name: str = "candidate against baseline",
    floor: Floor | str | None = None,
    window: str | None = None,
    at: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    margin_abs: float | None = None,
    paired: bool = False,
    varied: Varied | None = None,
    max_runs: int | None = None,
    interleaved: bool = False,
    skip_guards: Sequence[str] = (),
    looks: Looks | None = None,
    early_look: EarlyStop | None = None,
    allowance: tuple[float, float, str] | None = None,
    reruns_differ: bool = False,
    described: bool = True,
) -> Comparison:
    """Do what `compare` does, with the options that only twinrun's own workflows need.

    Args:
        looks: all that an experiment declared, in place of `max_runs`.
        early_look: the look at which the runs were cut.
        allowance: how much higher and how much lower the true delta may be, as log ratios, and why.
        reruns_differ: another metric shows that no run is a copy of another.
        described: also find the lag, the onset, the step time and where the curves part. No rule needs them.
    """
    baseline = replicates.as_runs(baseline, "The baseline")
    candidate = replicates.as_runs(candidate, "The candidate")
    replicates.refuse_repeats(baseline + candidate)
    identities = [replicates.identity(run) for run in baseline + candidate]
    baseline, candidate = replicates.with_distinct_names(baseline, candidate)
    runs = without_guards(baseline + candidate, skip_guards)
    baseline, candidate = runs[: len(baseline)], runs[len(baseline) :]
    members = tuple(
        Replicate(run.name, identity, final=float(run.values[-1]))
        for run, identity in zip(runs, identities, strict=True)
    )
    margin = Margin(margin_pct) if margin_abs is None else Margin(margin_abs, absolute=True)
    parsed = parse_window(window_or_end(window, at))
    if isinstance(floor, str):
        if floor != PUBLIC:
            raise InputError(f"The floor must come from twinrun.noise_floor or Floor.load, or be {PUBLIC!r}.")
        floor = public_floor(runs[0], parsed)
    declared_looks = looks or Looks(max_runs)
    if (most := declared_looks.max_runs) is not None and max(len(baseline), len(candidate)) > most:
        raise InputError(f"An arm has more runs than the declared maximum of {most}.")
    warnings = [f"{run.name}: {warning}" for run in runs for warning in run.warnings]
    warnings += replicates.check_metrics(runs)
    refuse_dependent_runs(baseline, candidate)
    refuse_dependent_runs(candidate, baseline)
    varied = what_varied([baseline, candidate], varied)
    if floor is not None:
        warnings += check_fit(
            floor,
            metric=runs[0].metric,
            window=parsed,
            varied=varied,
            paired=paired,
            absolute=margin.absolute,
        )
    noise_kind = floor.varied if floor and varied == "unknown" else varied
    warnings += check_matching(baseline, candidate, noise_kind, paired=paired)
    settings = compare_settings([run.settings for run in baseline], [run.settings for run in candidate])
    diverged = divergences(runs)
    # One run that restarted after a NaN can be a bad node. If every candidate run did, and not every baseline
    # run, the change is to blame.
    if (
        not diverged
        and len(restarts(candidate)) == len(candidate)
        and len(restarts(baseline)) < len(baseline)
    ):
        diverged = restarts(candidate)
    declared = Comparison(
        name=name,
        metric=runs[0].metric,
        warnings=[*warnings, *settings.warnings],
        notes=[
            *_notes(runs, varied, floor),
            *(f"The guard {name} does not count here." for name in skip_guards),
        ],
        baseline=members[: len(baseline)],
        candidate=members[len(baseline) :],
        window=parsed,
        margin=margin,
        paired=paired,
        varied=varied,
        lower_is_better=runs[0].kind != "other",
        runs=tuple(runs),
        floor=floor,
        looks=declared_looks,
        early_look=early_look,
        settings=settings,
        divergences=tuple(diverged),
    )
    if diverged:
        return replace(declared, first_difference=_first_difference(declared))
    if allowance:
        declared = replace(declared, allowance=allowance[:2], allowance_for=allowance[2])
    result, arms = measure(declared, skipped_guards=skip_guards, reruns_differ=reruns_differ)
    if max_runs and not looks:
        # Whoever adds runs until it is clear has looked at the first pair, if that could give a verdict.
        first = [baseline[0], candidate[0]]
        could_decide = floor is not None or not reach(first, arms.curves, [0, len(baseline)])
        result = replace(result, looks=Looks(max_runs, from_one_pair=could_decide))
    return _with_descriptive_statistics(result, arms, interleaved) if described else result


def _with_descriptive_statistics(comparison: Comparison, arms: Arms, interleaved: bool) -> Comparison:
    assert comparison.measurement
    curves, runs, paired = arms.curves, comparison.runs, comparison.paired
    timing = compare_step_time(*arms.given, interleaved=interleaved, emulated=emulated(runs))
    measurement, parting = replace(comparison.measurement, step_time=timing), None
    if curves.at_end:
        parting = _first_difference(comparison)
    elif not arms.are_equal:
        parting = first_difference(curves, runs, arms.split, absolute=comparison.margin.absolute)
        ours, theirs = arms.values
        has_lag = comparison.lower_is_better and not comparison.early_look
        measurement = replace(
            measurement,
            bins=bins_of(curves, ours, theirs, paired=paired),
            lag=lag_of(curves, ours, theirs, comparison.evidence.window) if has_lag else None,
        )
    return replace(comparison, measurement=measurement, first_difference=parting)


def _first_difference(comparison: Comparison) -> Parting | None:
    """Find where the curves first differ, if a run diverged or only the final values were compared."""
    runs, absolute = comparison.runs, comparison.margin.absolute
    curves = whole_curves(comparison)
    parting = first_difference(curves, runs, len(comparison.baseline), absolute=absolute) if curves else None
    steps = [divergence.step for divergence in comparison.divergences]
    # If the curves are equal until some of the runs diverge, that is where they first differ.
    together = len(steps) == len(runs) and min(steps) == max(steps)
    if parting is None and steps and not together and (curves or min(steps) <= runs[0].steps[0]):
        return Parting(min(steps), math.nan)
    return parting


def check_declaration(
    *,
    steps: int,
    tokens_per_step: float | None = None,
    metric: str = "loss",
    floor: Floor | None = None,
    window: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    paired: bool = False,
    varied: Varied = "unknown",
    max_runs: int | None = None,
) -> None:
    """Refuse, before any training, the settings that could give no full answer on runs of this length."""
    Margin(margin_pct)
    Looks(max_runs)
    parsed = parse_window(window)
    if floor is not None:
        check_fit(floor, metric=metric, window=parsed, varied=varied, paired=paired, absolute=False)
    axis = np.arange(1.0, steps + 1)
    tokens = None if tokens_per_step is None else axis * tokens_per_step
    planned = Run.from_arrays(axis, np.ones(steps), name="planned", tokens=tokens)
    if shortfall := curves_of([planned], parsed).shortfall:
        raise InputError(f"The window {parsed.text} does not fit: {shortfall.cause}. Change it or the steps.")


def _notes(runs: Sequence[Run], varied: Varied, floor: Floor | None) -> list[str]:
    notes = []
    if varied == "rounding":
        notes.append("The verdict holds for one seed: every run has the same init and data order.")
    if emulated(runs):
        notes.append("Ranks were emulated in one process.")
    if floor and floor.public:
        notes.append(
            f"The noise is not this recipe's. It is a cautious figure (an sd of {floor.sd_pct:.2g} %) from "
            f"{floor.sets} public sets of reruns, of modded-nanogpt and MLPerf. "
            "A small or short run can be noisier."
        )
    elif floor and floor.sets > 1:
        notes.append("A floor from related recipes is right on average, not for each recipe.")
    return notes
