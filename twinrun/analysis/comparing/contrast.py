"""Whether two comparisons differ: (GTP - TP1 under Muon) - (GTP - TP1 under Adam)."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Literal

import numpy as np

from twinrun.analysis.checks.replicates import same_metric
from twinrun.analysis.comparing.comparison import Comparison, Measurement, Replicate
from twinrun.analysis.comparing.evidence import Evidence
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.stats.estimate import ALPHA, Estimate, Noise, satterthwaite, spread, standard_error
from twinrun.errors import InputError
from twinrun.wording import plural

Part = Literal["window", "last_tenth"]


def contrast(first: Comparison, second: Comparison, *, name: str | None = None) -> Comparison:
    """Return the delta of `first` less that of `second`, which is `higher`, `lower` or `equivalent`."""
    _refuse_unlike(first, second)
    declared = Comparison(
        name=name or f"{first.name} less {second.name}",
        metric=first.metric,
        warnings=[],
        notes=[f"A contrast: the delta of {first.name!r} less the delta of {second.name!r}."],
        baseline=second.baseline + second.candidate,
        candidate=first.baseline + first.candidate,
        window=first.window,
        margin=first.margin,
        paired=first.paired,
        varied=first.varied,
        lower_is_better=False,
        divergences=first.divergences + second.divergences,
    )
    if first.measurement is None or second.measurement is None:
        return declared
    ours, theirs = first.measurement, second.measurement
    if (ours.axis, ours.window.points) != (theirs.axis, theirs.window.points) or not math.isclose(
        ours.window.end, theirs.window.end, rel_tol=1e-3
    ):
        raise InputError(
            f"{first.name!r} and {second.name!r} cover different points, so they have no contrast."
        )
    window, tail = (_difference(first, second, part) for part in ("window", "last_tenth"))
    evidence = Evidence(
        window=window,
        last_tenth=tail,
        margin=first.margin,
        runs=min(ours.evidence.runs, theirs.evidence.runs),
        # A difference that is only a spike does not count in a comparison, and so not in a contrast.
        lasting=all(m.evidence.lasting or m.evidence.p_different >= ALPHA for m in (ours, theirs)),
        agree_closely=all(_agree(c) for c in (first, second)),
        allowance=(
            ours.evidence.allowance[0] + theirs.evidence.allowance[1],
            ours.evidence.allowance[1] + theirs.evidence.allowance[0],
        ),
        noise_from="replicates" if window.tested else None,
        caveats=(*ours.evidence.bars, *theirs.evidence.bars),
    )
    return replace(
        declared,
        notes=[*declared.notes, *_warnings_on_unshared_seeds(first, second)],
        measurement=Measurement(
            axis=ours.axis, window=ours.window, last_tenth=ours.last_tenth, evidence=evidence
        ),
        looks=max(first.looks, second.looks, key=lambda looks: looks.max_runs or 0),
    )


def _refuse_unlike(first: Comparison, second: Comparison) -> None:
    alike = {
        "metric": same_metric(first.metric, second.metric),
        "window": first.window == second.window,
        "margin": first.margin == second.margin,
        "pairing": first.paired == second.paired,
    }
    for what, same in alike.items():
        if not same:
            raise InputError(
                f"{first.name!r} and {second.name!r} differ in {what}, so they have no contrast."
            )


def _difference(first: Comparison, second: Comparison, part: Part) -> Estimate:
    ours, theirs = (getattr(c.measurement.evidence, part) for c in (first, second) if c.measurement)
    delta = ours.delta - theirs.delta
    # Arms that are bitwise identical add a delta of exactly 0, and no noise.
    noisy = [(c, e) for c, e in ((first, ours), (second, theirs)) if c.verdict != "identical"]
    if any(e.method in ("scatter", "public") for _, e in noisy):
        # Those are bounds for one pair, not standard errors that could be added.
        return Estimate(delta)
    if len(noisy) == 2 and first.paired:
        # The comparisons may share seeds, so their pairs are paired in turn.
        rows = _shared_pairs(first, second)
        differences = _deltas(first, rows, part) - _deltas(second, rows, part)
        delta, errors = float(differences.mean()), [standard_error(differences)]
    elif len(noisy) == 2 and _identities(first) & _identities(second):
        errors = _errors_with_shared_runs(first, second, part)
    else:
        errors = [Noise(e.se, e.df) if e.tested else Noise(0.0, 0) for _, e in noisy]
    if not all(error.df for error in errors) or not any(error.sd for error in errors):
        return Estimate(delta)
    total = satterthwaite(errors)
    runs = min(len(_counted(arm)) for c in (first, second) for arm in (c.baseline, c.candidate))
    sd = total.sd * math.sqrt(runs if first.paired else runs / 2)
    return Estimate(delta, "paired" if first.paired else "welch", total.sd, total.df, sd)


def _agree(comparison: Comparison) -> bool:
    measured = comparison.measurement
    return comparison.verdict == "identical" or bool(measured and measured.evidence.agree_closely)


def _shared_pairs(first: Comparison, second: Comparison) -> list[int]:
    """List the rows of the pairs that count in both comparisons.

    Where runs are added until the answer is clear, one comparison can stop before the other.
    """
    pairs = zip(first.baseline, second.baseline, strict=False)
    return [row for row, (ours, theirs) in enumerate(pairs) if ours.counted and theirs.counted]


def _warnings_on_unshared_seeds(first: Comparison, second: Comparison) -> list[str]:
    if not first.paired or len(first.baseline) == len(second.baseline):
        return []
    return [f"It uses the {plural(len(_shared_pairs(first, second)), 'seed')} that both comparisons have."]


def _deltas(comparison: Comparison, rows: list[int], part: Part) -> Floats:
    ours, theirs = (
        np.array([getattr(arm[row], f"{part}_mean") for row in rows])
        for arm in (comparison.baseline, comparison.candidate)
    )
    return theirs - ours


def _errors_with_shared_runs(first: Comparison, second: Comparison, part: Part) -> list[Noise]:
    """Return the independent standard errors that make up a contrast.

    Each run gets its net weight in the contrast, so a shared baseline cancels.
    """
    weights: dict[str | Run, float] = defaultdict(float)
    arms: list[dict[str | Run, float]] = []
    signed = (first.candidate, 1), (first.baseline, -1), (second.candidate, -1), (second.baseline, 1)
    for runs, sign in signed:
        means = {run.identity: getattr(run, f"{part}_mean") for run in _counted(runs)}
        for identity in means:
            weights[identity] += sign / len(means)
        same_arm = next((arm for arm in arms if arm.keys() & means.keys()), None)
        if same_arm is None:
            arms.append(means)
        else:
            same_arm.update(means)
    errors = []
    for arm in arms:
        if size := math.hypot(*(weights[identity] for identity in arm)):
            noise = spread(np.array(list(arm.values())))
            errors.append(Noise(size * noise.sd, noise.df))
    if not errors:
        raise InputError(
            f"{first.name!r} and {second.name!r} compare the same runs, so they have no contrast."
        )
    return errors


def _counted(arm: tuple[Replicate, ...]) -> list[Replicate]:
    return [run for run in arm if run.counted]


def _identities(comparison: Comparison) -> set[str | Run]:
    return {run.identity for run in comparison.baseline + comparison.candidate}
