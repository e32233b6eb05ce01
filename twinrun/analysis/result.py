"""Comparisons as JSON. It holds every number that is shown, so a stored result can be shown again.

`delta`, `ci`, `ci90`, `margin`, `noise_band` and `sd` are in the comparison's `unit`: `%` or `absolute`.
"""

import dataclasses
import importlib.metadata
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

from twinrun.analysis.comparison import Comparison, Measurement, Replicate
from twinrun.analysis.curves.scale import percent
from twinrun.analysis.curves.thinning import thinned_curves
from twinrun.analysis.gates import REQUIREMENTS, largest_regression
from twinrun.analysis.stats.estimate import ALPHA, Estimate
from twinrun.analysis.stats.onset import first_detectable
from twinrun.analysis.stats.verdict import runs_to_settle
from twinrun.formats.stored_files import FORMAT_VERSION

Json = dict[str, Any]
_ARMS = ("baseline", "candidate")


def result_json(
    comparisons: Sequence[Comparison], contrasts: Sequence[Comparison] = (), *, curves: bool = False
) -> Json:
    """The primary comparison comes first. `curves` adds what the plots need, some thousands of numbers."""
    return {
        "format_version": FORMAT_VERSION,
        "comparisons": [
            plain(_comparison(each) | ({"curves": thinned_curves(each)} if curves else {}))
            for each in comparisons
        ],
        "contrasts": [plain(_comparison(contrast)) for contrast in contrasts],
    }


def provenance(command: Sequence[str]) -> Json:
    """The keys that say how to get a stored result again."""
    packages = {name: importlib.metadata.version(name) for name in ("twinrun", "numpy", "scipy")}
    return {"command": ["twinrun", *command], "versions": {**packages, "python": platform.python_version()}}


def plain(value: Any) -> Any:
    """The same data in JSON's own types, with null for a number that is not finite."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def _comparison(comparison: Comparison) -> Json:
    floor, settings, measured = comparison.floor, comparison.settings, comparison.measurement
    window = measured.evidence.window if measured else Estimate(math.nan)
    shown, half_width = comparison.margin.shown, window.half_width()
    regression = largest_regression(comparison) if comparison.lower_is_better else None
    return {
        "name": comparison.name,
        "metric": comparison.metric,
        "verdict": comparison.verdict,
        "reason": comparison.reason,
        "meets": {
            requirement: comparison.meets(requirement)
            for requirement in REQUIREMENTS
            if requirement == "equivalent" or comparison.lower_is_better
        },
        "delta_pct": comparison.delta_pct,
        "ci_pct": comparison.ci_pct,
        "first_difference": _first_difference(comparison),
        "also_moved": None
        if comparison.also_moved is None
        else [dataclasses.asdict(each) | {"delta_pct": each.delta_pct} for each in comparison.also_moved],
        "largest_regression": None if regression is None else shown(regression),
        "rank": comparison.rank,
        "names": dict(zip(_ARMS, comparison.arm_names, strict=True)),
        "final": {arm: _final(getattr(comparison, arm)) if comparison.runs else None for arm in _ARMS},
        "warnings": comparison.warnings,
        "notes": comparison.notes,
        "unit": comparison.margin.unit,
        **_estimate(window, shown),
        "margin": float(comparison.margin.size),
        "noise_band": [shown(-half_width), shown(half_width)] if window.tested else None,
        "noise_multiple": abs(window.delta) / half_width,
        "sd": window.sd * (1 if comparison.margin.absolute else 100),
        "df": window.df,
        "method": window.method,
        "tests": comparison.tests and dataclasses.asdict(comparison.tests),
        "family_size": comparison.family_size,
        "max_runs": comparison.max_runs,
        "runs_needed": _runs_needed(comparison),
        "paired": comparison.paired,
        "varied": comparison.varied,
        "baseline": [_replicate(run, comparison) for run in comparison.baseline],
        "candidate": [_replicate(run, comparison) for run in comparison.candidate],
        "diverged": [dataclasses.asdict(divergence) for divergence in comparison.divergences],
        "floor": floor
        and {
            "sd_pct": floor.sd_pct,
            "df": floor.df,
            "runs": len(floor.runs),
            "public": floor.public,
            "used": window.floor_df > 0,
        },
        "settings": [dataclasses.asdict(item) for item in settings.differences] if settings else [],
        **(_measurement(measured, comparison) if measured else _nothing_measured(comparison)),
    }


def _measurement(measured: Measurement, comparison: Comparison) -> Json:
    shown, lag, time = comparison.margin.shown, measured.lag, measured.step_time
    scale = measured.public_scale
    return {
        "axis": measured.axis,
        "window": {"text": comparison.window.text, **dataclasses.asdict(measured.window)},
        "last_tenth": dataclasses.asdict(measured.last_tenth)
        | _estimate(measured.evidence.last_tenth, shown),
        "bins": [{"start": b.start, "end": b.end, **_estimate(b.estimate, shown)} for b in measured.bins],
        "first_detectable": first_detectable(
            measured.bins, comparison.tests.level if comparison.tests else ALPHA
        ),
        "guards": [
            {
                "name": guard.name,
                "status": guard.status,
                "fails": guard.fails,
                **_estimate(guard.estimate, percent),
            }
            for guard in measured.guards
        ],
        "guards_in_some_runs": measured.guards_in_some_runs,
        "guards_not_found": measured.guards_not_found,
        "public_noise": scale
        and {"sets": scale.sets, "exceeded": scale.exceeded}
        | {f"{part}_pct": percent(getattr(scale, part)) for part in ("quietest", "median", "noisiest")},
        "lag": lag and {"value": lag.value, "ci": lag.interval, "reason": lag.reason},
        "step_time": time
        and {
            "baseline_seconds": time.baseline_seconds,
            "candidate_seconds": time.candidate_seconds,
            "verdict": time.verdict,
            "reason": time.reason,
            **_estimate(time.estimate, percent),
        },
    }


def _nothing_measured(comparison: Comparison) -> Json:
    return {
        **dict.fromkeys(["axis", "last_tenth", "first_detectable", "public_noise", "lag", "step_time"]),
        "window": {"text": comparison.window.text, "start": None, "end": None, "points": 0},
        "bins": [],
        "guards": [],
        "guards_in_some_runs": [],
        "guards_not_found": [],
    }


def _estimate(estimate: Estimate, shown: Callable[[float], float]) -> Json:
    def interval(alpha: float) -> list[float] | None:
        return [shown(end) for end in estimate.interval(alpha)] if estimate.tested else None

    return {
        "delta": shown(estimate.delta),
        "ci": interval(ALPHA),
        "ci90": interval(2 * ALPHA),
        "p_value": estimate.p_value if estimate.tested else None,
    }


def _first_difference(comparison: Comparison) -> Json | None:
    if (parting := comparison.first_difference) is None:
        return None
    delta = comparison.margin.shown(parting.delta)
    return {
        "step": int(parting.step) if parting.step.is_integer() else parting.step,
        "delta_pct": None if comparison.margin.absolute else delta,
        "delta": delta,
        "pattern": parting.pattern,
        "suggests": parting.suggests,
    }


def _final(arm: Sequence[Replicate]) -> float:
    finals = [run.final for run in arm if run.counted]
    return sum(finals) / len(finals)


def _replicate(run: Replicate, comparison: Comparison) -> Json:
    mean = run.window_mean if comparison.margin.absolute else math.exp(run.window_mean)
    return {"name": run.name, "counted": run.counted, "window_mean": mean, "final": run.final}


def _runs_needed(comparison: Comparison) -> int | None:
    if not (comparison.measurement and comparison.tests and comparison.decision.more_runs_help):
        return None
    return runs_to_settle(comparison.measurement.evidence, comparison.tests.level / comparison.family_size)
