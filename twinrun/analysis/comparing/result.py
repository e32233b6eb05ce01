"""Turn comparisons into a `Result`, which holds every number that is shown and none of the runs."""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

from twinrun.analysis.checks.caveats import REQUIREMENTS
from twinrun.analysis.comparing.comparison import Comparison, Measurement, Replicate
from twinrun.analysis.comparing.requirements import largest_regression, objections
from twinrun.analysis.comparing.settling import margin_settled, runs_to_settle
from twinrun.analysis.comparing.thinning import thinned_curves
from twinrun.analysis.curves.align import shown_axis
from twinrun.analysis.curves.scale import percent
from twinrun.analysis.stats.estimate import ALPHA, Estimate
from twinrun.analysis.stats.onset import first_detectable
from twinrun.formats import results
from twinrun.formats.results import ComparisonResult, Interval, Result
from twinrun.formats.stored_files import with_json_numbers


def result_of(
    comparisons: Sequence[Comparison], contrasts: Sequence[Comparison] = (), *, curves: bool = False
) -> Result:
    """Turn comparisons into the result that is stored.

    The primary comparison comes first. `curves` adds what the plots need, some thousands of numbers.
    """
    return Result(
        comparisons=[_comparison(comparison, curves=curves) for comparison in comparisons],
        contrasts=[_comparison(contrast, curves=False) for contrast in contrasts],
    )


def with_command(result: Result, command: Sequence[str]) -> Result:
    """Add what it takes to get the result again: the words after `twinrun`, and the packages' versions."""
    packages = {name: importlib.metadata.version(name) for name in ("twinrun", "numpy", "scipy")}
    versions = {**packages, "python": platform.python_version()}
    return dataclasses.replace(result, command=["twinrun", *command], versions=versions)


def _comparison(comparison: Comparison, *, curves: bool) -> ComparisonResult:
    floor, settings, measured = comparison.floor, comparison.settings, comparison.measurement
    window = measured.evidence.window if measured else Estimate(math.nan)
    shown, half_width = comparison.margin.shown, window.half_width()
    regression = largest_regression(comparison) if comparison.lower_is_better else None
    unmet = {
        requirement: objections(comparison, requirement)
        for requirement in REQUIREMENTS
        if requirement == "equivalent" or comparison.lower_is_better
    }
    result = ComparisonResult(
        name=comparison.name,
        metric=comparison.metric,
        verdict=comparison.verdict,
        reason=comparison.reason,
        rule=comparison.decision.rule.name,
        meets={requirement: not found for requirement, found in unmet.items()},
        objections=unmet,
        delta_pct=comparison.delta_pct,
        ci_pct=comparison.ci_pct,
        first_difference=_first_difference(comparison),
        also_moved=None
        if comparison.also_moved is None
        else [
            results.MovedMetric(**dataclasses.asdict(movement), delta_pct=movement.delta_pct)
            for movement in comparison.also_moved
        ],
        largest_regression=None if regression is None else shown(regression),
        rank=comparison.rank,
        names=results.ArmNames(*comparison.arm_names),
        final=results.FinalValues(_final(comparison.baseline), _final(comparison.candidate))
        if comparison.runs
        else results.FinalValues(),
        warnings=comparison.warnings,
        notes=[*comparison.notes, *_notes(comparison)],
        unit=comparison.margin.unit,
        **_delta(window, shown),
        margin=float(comparison.margin.size),
        noise_band=(shown(-half_width), shown(half_width)) if window.tested else None,
        noise_multiple=abs(window.delta) / half_width,
        sd=window.sd * (1 if comparison.margin.absolute else 100),
        df=window.df,
        method=window.method,
        tests=results.PValues(**dataclasses.asdict(comparison.tests)) if comparison.is_tested else None,
        family_size=comparison.family.size if comparison.family else 1,
        max_runs=comparison.looks.max_runs,
        runs_needed=runs_to_settle(comparison),
        paired=comparison.paired,
        varied=comparison.varied,
        baseline=[_run(run, comparison) for run in comparison.baseline],
        candidate=[_run(run, comparison) for run in comparison.candidate],
        diverged=[
            results.DivergedRun(divergence.run, divergence.step, divergence.cause)
            for divergence in comparison.divergences
        ],
        floor=results.FloorResult(
            sd_pct=floor.sd_pct,
            df=floor.df,
            runs=len(floor.runs),
            public=floor.public,
            used=window.floor_df > 0,
        )
        if floor
        else None,
        settings=settings.differences if settings else [],
        axis=None,
        window=results.WindowResult(text=comparison.window.text, start=None, end=None, points=0),
        last_tenth=None,
        bins=[],
        first_detectable=None,
        guards=[],
        lag=None,
        step_time=None,
        curves=thinned_curves(comparison) if curves else None,
    )
    result = _with_measurement(result, measured, comparison) if measured else result
    if stop := comparison.early_look:
        ci = _delta_interval(window, stop.level, shown) if stop.level and measured else None
        result = _stopped(result, dataclasses.replace(stop, level=stop.level if ci else None, ci=ci))
    return with_json_numbers(result)


def _stopped(result: ComparisonResult, stop: results.EarlyStop) -> ComparisonResult:
    """Leave out what would be taken for the end of training."""
    return dataclasses.replace(
        result,
        stopped_early=stop,
        last_tenth=None,
        largest_regression=None,
        final=results.FinalValues(),
        baseline=[dataclasses.replace(run, final=None) for run in result.baseline],
        candidate=[dataclasses.replace(run, final=None) for run in result.candidate],
    )


def _with_measurement(
    result: ComparisonResult, measured: Measurement, comparison: Comparison
) -> ComparisonResult:
    shown, lag, time = comparison.margin.shown, measured.lag, measured.step_time
    scale = measured.public_scale
    return dataclasses.replace(
        result,
        noise_from=measured.evidence.noise_from,
        out_of_reach=reach.condition if (reach := measured.evidence.out_of_reach) else None,
        caveats=[
            results.CaveatResult(kind=caveat.kind, condition=caveat.effect.condition, text=caveat.text)
            for caveat in measured.evidence.caveats
        ],
        margin_settled=margin_settled(comparison),
        axis=shown_axis(measured.axis, comparison.runs) if comparison.runs else measured.axis,
        window=results.WindowResult(text=comparison.window.text, **dataclasses.asdict(measured.window)),
        last_tenth=results.LastTenth(
            **dataclasses.asdict(measured.last_tenth), **_delta(measured.evidence.last_tenth, shown)
        ),
        bins=[
            results.BinResult(start=interval.start, end=interval.end, **_delta(interval.estimate, shown))
            for interval in measured.bins
        ],
        first_detectable=first_detectable(measured.bins, comparison.tests.level),
        guards=[
            results.GuardResult(
                name=guard.name, status=guard.status, fails=guard.fails, **_delta(guard.estimate, percent)
            )
            for guard in measured.guards
        ],
        guards_in_some_runs=list(measured.guards_in_some_runs),
        guards_not_found=list(measured.guards_not_found),
        public_noise=results.PublicNoise(
            sets=scale.sets,
            exceeded=scale.exceeded,
            quietest_pct=percent(scale.quietest),
            median_pct=percent(scale.median),
            noisiest_pct=percent(scale.noisiest),
        )
        if scale
        else None,
        lag=results.LagResult(value=lag.value, ci=lag.interval, reason=lag.reason) if lag else None,
        step_time=results.StepTimeResult(
            baseline_seconds=time.baseline_seconds,
            candidate_seconds=time.candidate_seconds,
            verdict=time.verdict,
            reason=time.reason,
            **_delta(time.estimate, percent),
        )
        if time
        else None,
    )


class _Delta(TypedDict):
    delta: float
    ci: Interval | None
    ci90: Interval | None
    p_value: float | None


def _delta(estimate: Estimate, shown: Callable[[float], float]) -> _Delta:
    return _Delta(
        delta=shown(estimate.delta),
        ci=_delta_interval(estimate, ALPHA, shown),
        ci90=_delta_interval(estimate, 2 * ALPHA, shown),
        # The interval of twins is a bound, and has no distribution behind it.
        p_value=estimate.p_value if estimate.tested and estimate.method != "scatter" else None,
    )


def _delta_interval(estimate: Estimate, alpha: float, shown: Callable[[float], float]) -> Interval | None:
    low, high = estimate.interval(alpha)
    return (shown(low), shown(high)) if estimate.tested else None


def _first_difference(comparison: Comparison) -> results.FirstDifference | None:
    if (parting := comparison.first_difference) is None:
        return None
    delta = comparison.margin.shown(parting.delta)
    return results.FirstDifference(
        step=int(parting.step) if parting.step.is_integer() else parting.step,
        delta_pct=None if comparison.margin.absolute else delta,
        delta=delta,
        pattern=parting.pattern,
        suggests=parting.suggests,
    )


def _final(arm: Sequence[Replicate]) -> float:
    finals = [run.final for run in arm if run.counted]
    return sum(finals) / len(finals)


def _run(run: Replicate, comparison: Comparison) -> results.RunResult:
    mean = run.window_mean if comparison.margin.absolute else math.exp(run.window_mean)
    return results.RunResult(name=run.name, counted=run.counted, window_mean=mean, final=run.final)


def _notes(comparison: Comparison) -> Iterator[str]:
    if not comparison.is_tested:
        return
    evidence, looks = comparison.evidence, comparison.looks
    if evidence.noise_from == "public" and not comparison.floor:
        yield "The noise is not this recipe's. It is that of the noisiest public set of reruns."
        if evidence.out_of_reach:
            yield f"The pair's own scatter was not used: {evidence.out_of_reach.text}."
    if (share := looks.share_for_a_difference(evidence.runs)) < 1:
        yield (
            f"Earlier looks took {100 * ALPHA * (1 - share):.3g} of the {100 * ALPHA:g} % allowed for false "
            f"alarms, so a difference is tested at {100 * share * comparison.tests.level:.3g} % here."
        )
