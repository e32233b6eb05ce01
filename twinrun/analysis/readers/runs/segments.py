"""Tells the parts of one run from replicates, and joins the segments of a requeued run."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

import numpy as np

from twinrun.analysis.checks.settings import changed_settings
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.readers.log import Series
from twinrun.analysis.readers.runs.curve import (
    abandoned_warning,
    last_records,
    replay_warnings,
    replayed_non_finite,
    usual_gap,
)
from twinrun.errors import InputError

# Skipped steps and sampled exports make a replicate start a little late: this share of its length.
_SAME_START_WITHIN = 0.1

# Megatron, its golden values and torchtitan, older torchtitan, NeMo.
_PRINTED_AS = (".6e", ".5f", ".4f", ".4g")
_POINTS_SAMPLED = 100

_GROUPING_KEYS: tuple[Callable[[Run], object], ...] = (
    lambda run: None,
    lambda run: run.settings.get("save"),
    lambda run: PurePath(run.location or "").parent,
    lambda run: re.sub(r"\d+(?=\D*$)", "", run.name),
)


def refuse_segments(runs: Sequence[Run]) -> None:
    """Refuse segments of one run. They share their history, and as replicates would invent evidence."""
    first = min(runs, key=_order)
    for run in sorted(runs, key=_order):
        if _continues(run, first):
            raise InputError(
                f"{_span(first)} and {_span(run)} look like segments of one restarted run, not like "
                "replicates. Add --stitch to join them, or give only runs that start at the same step."
            )


def refuse_copies(runs: Sequence[Run]) -> None:
    """Refuse one run given as a text log and as events. Their rounding would pass for very low noise."""
    samples = [(run, _sample(run)) for run in runs]
    by_sample = {sample: run for run, sample in samples}
    for (run, (steps, values)), style in itertools.product(samples, _PRINTED_AS):
        rounded = tuple(float(format(value, style)) for value in values)
        if rounded != values and (copy := by_sample.get((steps, rounded))):
            raise InputError(
                f"{run.name} and {copy.name} are one curve written with more and fewer digits, "
                "so they are the same run, not replicates. Give only one of them."
            )


def stitch(runs: Sequence[Run]) -> list[Run]:
    """Join each run's segments. Runs that all start together are replicates, and stay apart."""
    first = min(runs, key=_order)
    beginnings = {run for run in runs if not _continues(run, first)}
    if len(beginnings) == len(runs):
        return list(runs)
    for shared in _GROUPING_KEYS:
        groups: dict[object, list[Run]] = {}
        for run in runs:
            groups.setdefault(shared(run), []).append(run)
        if all(sum(run in beginnings for run in group) == 1 for group in groups.values()):
            return [_join(sorted(group, key=_order)) for group in groups.values()]
    raise InputError(
        f"Cannot tell which segment continues which run: {', '.join(map(_span, runs))}. "
        "Put each run's files in a folder of their own."
    )


def _sample(run: Run) -> tuple[tuple[float, ...], tuple[float, ...]]:
    stride = max(run.steps.size // _POINTS_SAMPLED, 1)
    return tuple(run.steps[::stride].tolist()), tuple(run.values[::stride].tolist())


def _continues(run: Run, first: Run) -> bool:
    if run.steps[0] > first.steps[-1] and first.steps.size > 1:
        return bool(run.steps[0] > usual_gap(run.steps))
    shorter = float(min(np.ptp(first.steps), np.ptp(run.steps)))
    slack = max(usual_gap(run.steps), usual_gap(first.steps), _SAME_START_WITHIN * shorter)
    return bool(run.steps[0] - first.steps[0] > slack)


def _join(segments: list[Run]) -> Run:
    first, last = segments[0], segments[-1]
    if len(segments) == 1:
        return first
    if len({run.metric for run in segments}) > 1 or len({run.sampling for run in segments} - {None}) > 1:
        raise InputError(
            f"Cannot stitch {', '.join(map(_span, segments))}: they differ in their metric, or some hold "
            "interval means and others single steps."
        )
    records = Series(
        *(np.concatenate([getattr(run, part) for run in segments]) for part in ("steps", "values"))
    )
    latest = np.arange(records.steps.size)[last_records(records.steps)]
    abandoned = records.steps[records.steps > last.steps[-1]]
    latest = latest[records.steps[latest] <= last.steps[-1]]

    def joined(parts: list[Floats | None]) -> Floats | None:
        if all(part is None for part in parts):
            return None
        filled = [
            np.full(run.steps.size, np.nan) if part is None else part
            for run, part in zip(segments, parts, strict=True)
        ]
        return np.concatenate(filled)[latest]

    warnings = [f"Restart: stitched from {', '.join(map(_span, segments))}.", *replay_warnings(records)]
    if abandoned.size:
        warnings.append(abandoned_warning(abandoned, last.steps[-1]))
    reached = first
    for run in segments[1:]:
        if run.steps[0] - reached.steps[-1] > max(usual_gap(run.steps), usual_gap(reached.steps)):
            warnings.append(f"A segment seems to be missing between {_span(reached)} and {_span(run)}.")
        if changed := changed_settings(reached.settings, run.settings):
            warnings.append(
                f"The settings change between {reached.name} and {run.name}: {', '.join(changed)}."
            )
        reached = max(reached, run, key=lambda segment: segment.steps[-1])
    axes = {}
    for axis in ("tokens", "samples"):
        counts = joined([getattr(run, axis) for run in segments])
        axes[axis] = counts if counts is not None and (np.diff(counts) > 0).all() else None
        if counts is not None and axes[axis] is None:
            warnings.append(f"The count of {axis} does not run through all segments, so it is not the axis.")
    guards = {
        name: joined([run.guards.get(name) for run in segments]) for run in segments for name in run.guards
    }
    trained = [
        dataclasses.replace(run.training, metric="loss", sampling=None) for run in segments if run.training
    ]
    return dataclasses.replace(
        first,
        name=f"{first.name}+{len(segments) - 1}",
        steps=records.steps[latest],
        values=records.values[latest],
        tokens=axes["tokens"],
        samples=axes["samples"],
        guards={name: values for name, values in guards.items() if values is not None},
        step_seconds=joined([run.step_seconds for run in segments]),
        planned_steps=last.planned_steps or first.planned_steps or float(abandoned.max(initial=0)) or None,
        non_finite_gradient=last.non_finite_gradient,
        training=_join(trained) if trained else None,
        validation=tuple(
            _join(parts)
            for name in dict.fromkeys(curve.metric for run in segments for curve in run.validation)
            if (parts := [curve for run in segments for curve in run.validation if curve.metric == name])
        ),
        ended_on_purpose=last.ended_on_purpose,
        crashed=last.crashed,
        resumed_at=(
            *(float(run.steps[0]) for run in segments[1:]),
            *(step for run in segments for step in run.resumed_at),
        ),
        resolution=max((run.resolution for run in segments if run.resolution), default=None),
        replayed_non_finite=tuple(
            sorted(
                {
                    *replayed_non_finite(records, last.steps[-1]),
                    *(at for run in segments for at in run.replayed_non_finite),
                    *(
                        run.non_finite_gradient
                        for run in segments[:-1]
                        if run.non_finite_gradient is not None
                    ),
                }
            )
        ),
        sampling=first.sampling or last.sampling,
        settings={name: value for run in segments for name, value in run.settings.items()},
        warnings=(*warnings, *(f"{run.name}: {text}" for run in segments for text in run.warnings)),
    )


def _order(run: Run) -> tuple[float, float]:
    # Of two attempts from one checkpoint, the one that got further came later.
    return run.steps[0], run.steps[-1]


def _span(run: Run) -> str:
    return f"{run.name} (steps {run.steps[0]:.15g} to {run.steps[-1]:.15g})"
