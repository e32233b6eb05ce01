"""From a log's records to a Run: one value a step, its axes and guards, and what the user should know."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.rounding import resolution_of
from twinrun.analysis.curves.run import Floats, LoggedAxis, Run, Sampling, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.frameworks import mlperf, torchtitan
from twinrun.analysis.readers.log import RUN_LIMIT, Log, Series, choose_metric, name_steps
from twinrun.analysis.readers.runs import non_finite
from twinrun.errors import InputError
from twinrun.secrets import without_secrets
from twinrun.wording import printable

_SEQUENCE_LENGTHS = ("seq_length", "max_sequence_length")
_PLANNED_STEPS = ("train_iters", "max_steps", "training.steps", "trainer.max_steps", "max_iters")
_MOST_RESTARTS_NAMED = 5


def build_run(log: Log, metric: str | None) -> Run:
    chosen = choose_metric(
        log.candidates(metric), log.choices(), metric or log.default_metric, printable(log.name)
    )
    run, training = _curve(log, chosen), _training_beside(log, chosen)
    run = dataclasses.replace(run, validation=_validation_beside(log, run))
    if training is None:
        return run
    run = dataclasses.replace(run, training=training)
    if not _stops_before_training(log, run, training):
        return run
    last = float(training.steps[-1])
    warning = f"{run.metric} ends at step {run.steps[-1]:.15g}, and training goes on to step {last:.15g}."
    return dataclasses.replace(
        run,
        planned_steps=last if run.ended_on_purpose else max(run.planned_steps or 0, last),
        ended_on_purpose=False,
        warnings=(*run.warnings, warning),
    )


def _training_beside(log: Log, chosen: str) -> Run | None:
    found = [name for name in log.training_loss_names() if name in log.series and log.series[name].steps.size]
    if len(found) != 1 or found == [chosen]:
        return None
    [name] = found
    records = log.series[name]
    if log.any_order:
        records = non_finite.without_fillers(records, log.series[chosen])
    try:
        return _curve(dataclasses.replace(log, series=log.series | {name: records}), name)
    except InputError:  # It holds no loss, as on a first pipeline rank, whose other metrics are real.
        return None


def _validation_beside(log: Log, run: Run) -> tuple[Run, ...]:
    curves = []
    for name, records in log.series.items():
        if (
            kind_of(name) == "validation_loss"
            and printable(name) != run.metric
            and not names.is_side_loss(name)
        ):
            records = non_finite.without_blanks(records, run.steps) if log.any_order else records
            with contextlib.suppress(InputError):  # It has no value.
                curves.append(_curve(dataclasses.replace(log, series={name: records}, companions={}), name))
    return tuple(curves)


def _stops_before_training(log: Log, run: Run, training: Run) -> bool:
    """Tell whether the metric lacks a point that was due while the run still trained."""
    if run.kind == "other" and (run.planned_steps or run.ended_on_purpose):
        return False  # Some are logged only at the start, as Megatron's peak memory is.
    interval = np.diff(run.steps[-10:]).max() if run.steps.size > 1 else run.steps[0]
    # Where each metric has a step of its own, validation is often counted in epochs.
    if interval <= 1 and log.format.startswith(("TensorBoard", "MLflow", "MLPerf")):
        return False
    return bool(run.steps[-1] + interval < training.steps[-1])


def _curve(log: Log, chosen: str) -> Run:
    name = printable(log.name)
    records = log.series.get(chosen)
    if records is None or records.steps.size == 0:
        raise InputError(" ".join([f"{name} has no value of {chosen!r}.", *map(printable, log.warnings)]))
    if not np.isfinite(records.steps).all():
        raise InputError(f"{name} is damaged: one of its steps is not a finite number.")
    kind = log.kinds.get(chosen) or kind_of(chosen)
    if names.is_torchtitan_loss(chosen) or (log.format == torchtitan.NAME and kind != "other"):
        records = _without_placeholder_losses(records, name)

    found = _companions(log, chosen)
    warnings = list(log.warnings)
    if kind == "training_loss":
        records = non_finite.with_zeros_as_nan(log, records, found.get("grad_norm"), warnings)
    warnings += replay_warnings(records, log.axis)
    if log.runs_in_file > 1:
        warnings.append(f"It is one of {log.runs_in_file} runs in its file.")
    latest = last_records(records.steps)
    if not log.any_order:
        latest = _without_passed_over(records, latest)
    steps, values = records.steps[latest], records.values[latest]
    furthest = None
    if log.last_step is not None and steps[-1] > log.last_step:
        furthest, reached = float(steps[-1]), steps <= log.last_step
        warnings.append(abandoned_warning(steps[~reached], log.last_step))
        if not reached.any():
            raise InputError(f"{name} has no value of {chosen!r}. {warnings[-1]}")
        steps, values = steps[reached], values[reached]
    elif not log.any_order and records.steps[-1] < steps[-1]:
        warnings.append(
            f"The last attempt ends at step {records.steps[-1]:.15g}, "
            f"so an earlier attempt supplies {name_steps(steps[steps > records.steps[-1]])}."
        )
    beside = {role: _at(steps, series) for role, series in (found | log.companions).items()}
    broken_from, replayed = None, list(replayed_non_finite(records, steps[-1]))
    if log.finite_losses and (hidden := np.isnan(values) & np.isin(steps, list(log.finite_losses))).any():
        values = values.copy()
        values[hidden] = [log.finite_losses[step] for step in steps[hidden].tolist()]
        broken_from = float(steps[hidden][0])
        warnings.append(f"The grad norm is not finite at {name_steps(steps[hidden])}, without loss scaling.")
    elif kind == "training_loss" and "grad_norm" in found and np.isfinite(values).all():
        broken_from, earlier = non_finite.broken_gradients(steps, found["grad_norm"], warnings)
        replayed = replayed or earlier

    axes = {log.axis: steps} | {
        role: beside[role] for role in ("tokens", "samples") if _is_axis(role, beside.get(role), warnings)
    }
    if "tokens" not in beside and "samples" in axes and (length := _count(log.settings, *_SEQUENCE_LENGTHS)):
        axes["tokens"] = axes["samples"] * length
    if not (finite := np.isfinite(values)).all():
        warnings.append(f"{chosen} is not finite at {name_steps(steps[~finite], log.axis)}.")
    return Run(
        name=name,
        metric=printable(chosen),
        kind=kind,
        steps=steps,
        values=values,
        axis=log.axis,
        tokens=axes.get("tokens"),
        samples=axes.get("samples"),
        guards=_guards(beside),
        step_seconds=beside.get("step_seconds"),
        sampling=_sampling(log, chosen, steps) if kind == "training_loss" else None,
        location=log.location,
        settings={printable(key): printable(text) for key, text in without_secrets(log.settings).items()},
        warnings=tuple(map(printable, warnings)),
        planned_steps=log.planned_steps or _planned_steps(log) or furthest,
        ended_on_purpose=log.ended_on_purpose or _ends_at_exit_interval(log.settings, steps),
        crashed=log.crashed,
        runs_in_file=log.runs_in_file,
        resumed_at=resumed_at(records.steps),
        resolution=resolution_of(values, None if kind == "other" else log.digits),
        replayed_non_finite=tuple(replayed) or log.replayed_non_finite,
        non_finite_gradient=log.non_finite_gradient if broken_from is None else broken_from,
    )


def _companions(log: Log, chosen: str) -> dict[str, Series]:
    """Find the axes, guards and step time among the log's series."""
    # A `total_tokens` that never changes is the planned total, not a count.
    moving = [name for name, series in log.series.items() if (series.values != series.values[:1]).any()]
    found = {
        role: names.find(moving if role == "tokens" else (), spellings) or names.find(log.series, spellings)
        for role, spellings in names.COMPANIONS.items()
    }
    if "tokens" in log.series and found["tokens"] != "tokens" and found["samples"] == "samples":
        del found["samples"]  # In litgpt, both `tokens` and `samples` count one device only.
    found |= names.find_guards(log.series)
    return {role: log.series[name] for role, name in found.items() if name and name != chosen}


def abandoned_warning(steps: Floats, last_step: float) -> str:
    return (
        f"The last attempt ends at step {last_step:.15g}, so what an earlier attempt logged at "
        f"{name_steps(steps)} is left out."
    )


def replayed_non_finite(records: Series, last_step: float) -> tuple[float, ...]:
    """Find the first step of each non-finite stretch that a later attempt replaced or has yet to reach."""
    broken = ~np.isfinite(records.values)
    if not broken.any() or isinstance(latest := last_records(records.steps), slice):
        return ()
    broken &= ~np.isin(records.steps, records.steps[latest][broken[latest]]) | (records.steps > last_step)
    return tuple(np.unique(records.steps[broken & ~np.append(False, broken[:-1])]).tolist())


def resumed_at(steps: Floats) -> tuple[float, ...]:
    """Find the first step of each attempt that went back to a checkpoint."""
    went_back = steps[1:] < steps[:-1]
    return () if went_back.all() else tuple(steps[1:][went_back].tolist())


def last_records(steps: Floats) -> slice | NDArray[np.intp]:
    """Return an index that sorts the records by step and keeps the last of each."""
    if (steps[1:] > steps[:-1]).all():
        return slice(None)
    if (steps[1:] >= steps[:-1]).all():
        return np.flatnonzero(np.append(steps[1:] != steps[:-1], True))
    order = np.argsort(steps, kind="stable")
    ordered = steps[order]
    return order[np.append(ordered[1:] != ordered[:-1], True)]


def _without_passed_over(records: Series, latest: slice | NDArray[np.intp]) -> slice | NDArray[np.intp]:
    """Drop an earlier attempt's losses at steps that a later one, which logs less often, trained again."""
    starts = np.flatnonzero(records.steps[1:] < records.steps[:-1]) + 1
    if isinstance(latest, slice) or not 0 < starts.size <= RUN_LIMIT:
        return latest
    steps, is_void = records.steps[latest], np.zeros(latest.size, bool)
    for start, end in itertools.pairwise([*starts.tolist(), records.steps.size]):
        stretch = records.steps[start:end]
        # Only an attempt that goes on evenly counts. A stray line would void all that it jumps over.
        if stretch.size > 2 and np.diff(stretch).max() <= 2 * usual_gap(stretch):
            span = slice(*steps.searchsorted([stretch[0], stretch[-1]]))
            is_void[span] |= latest[span] < start
    return latest[~(is_void & np.isfinite(records.values[latest]))]


def replay_warnings(records: Series, axis: LoggedAxis = "step") -> list[str]:
    """Describe the restarts. A line that several ranks print alike is none."""
    steps, values = records.steps, records.values
    if (steps[1:] > steps[:-1]).all():
        return []
    if (steps[1:] < steps[:-1]).all():
        return []  # A table that is sorted newest first.
    warnings, word = [], "epoch" if axis == "epoch" else "step"
    went_back = np.flatnonzero(steps[1:] < steps[:-1])
    if went_back.size:
        named = [f"from {steps[at]:.15g} to {steps[at + 1]:.15g}" for at in went_back[:_MOST_RESTARTS_NAMED]]
        more = f" and {went_back.size - len(named)} more times" if went_back.size > len(named) else ""
        warnings.append(
            f"Restart: the {word} goes back {', '.join(named)}{more}. A replayed {word} takes its last value."
        )
        order = np.argsort(steps, kind="stable")
        steps, values = steps[order], values[order]
    again = np.flatnonzero(steps[1:] == steps[:-1])
    earlier, later = values[again], values[again + 1]
    recovered = ~np.isfinite(earlier) & np.isfinite(later)
    if recovered.any():
        warnings.append(
            f"An earlier attempt was not finite at {name_steps(steps[again[recovered]])}; its replay is used."
        )
    differs = (earlier != later) & np.isfinite(earlier)
    if differs.any():
        at = np.flatnonzero(differs)[0]
        warnings.append(
            f"Replays disagree at {name_steps(steps[again[differs]], axis)} (first {earlier[at]:.7g}, then "
            f"{later[at]:.7g}); the last value is used. If these are separate runs, give each its own file."
        )
    return warnings


def usual_gap(steps: Floats) -> float:
    """Return the logging interval, or 0 for a single point."""
    gaps = np.diff(steps[:10_000])
    gaps = np.sort(gaps[gaps > 0])
    return float(gaps[gaps.size // 2]) if gaps.size else 0.0


def _without_placeholder_losses(records: Series, name: str) -> Series:
    placeholder = records.values < 0
    if placeholder.all():
        raise InputError(
            f"{name} comes from the wrong pipeline stage: torchtitan prints a negative placeholder for the "
            "loss on every stage but the last. Give the log of a rank in the last stage (see LOG_RANK)."
        )
    return Series(records.steps[~placeholder], records.values[~placeholder]) if placeholder.any() else records


def _at(steps: Floats, series: Series) -> Floats:
    """Look up the series at these steps, with NaN where it has no record."""
    latest = last_records(series.steps)
    known_steps, known = series.steps[latest], series.values[latest]
    if np.array_equal(known_steps, steps):
        return known
    if known.size == 0:
        return np.full(steps.size, np.nan)
    place = np.searchsorted(known_steps, steps).clip(max=known.size - 1)
    return np.where(known_steps[place] == steps, known[place], np.nan)


def _guards(beside: Mapping[str, Floats]) -> dict[str, Floats]:
    guards = {}
    for role, norms in beside.items():
        if role in names.COMPANIONS:
            continue
        # Megatron prints 0 for a norm that it did not compute, and an overflow is no measurement either.
        measured = np.isfinite(norms) & (norms > 0)
        if measured.any():
            guards[printable(role)] = norms if measured.all() else np.where(measured, norms, np.nan)
    return guards


def _is_axis(role: str, counts: Floats | None, warnings: list[str]) -> bool:
    if counts is None:
        return False
    if not np.isfinite(counts).all():
        warnings.append(f"Not every point has a count of {role}, so {role} are not used as the axis.")
    elif not (counts[1:] > counts[:-1]).all():
        warnings.append(f"The count of {role} does not rise with every point, so it is not used as the axis.")
    else:
        return True
    return False


def _count(settings: Mapping[str, str], *spellings: str) -> int | None:
    """Return the first of these settings that is a whole number above 0."""
    texts = (settings.get(name, "") for name in spellings)
    return next((int(text) for text in texts if text.isdecimal() and len(text) < 16 and int(text)), None)


def _planned_steps(log: Log) -> float | None:
    # MLPerf's runs end at a target loss, so their `max_steps` is only a limit.
    return _count(log.settings, *_PLANNED_STEPS) if log.axis == "step" and log.format != mlperf.NAME else None


def _ends_at_exit_interval(settings: Mapping[str, str], steps: Floats) -> bool:
    interval = _count(settings, "exit_interval")
    return bool(interval and steps[-1] and steps[-1] % interval == 0)


def _sampling(log: Log, metric: str, steps: Floats) -> Sampling | None:
    sampling = log.sampling
    if log.format in ("TensorBoard", "W&B"):
        sampling = names.sampling_in_tracker(metric, log.choices())
    if sampling == "interval_mean" and usual_gap(steps) <= 1:
        # The mean of one step is that step, and a single point does not show its interval.
        return "single_step" if steps.size > 1 else None
    return sampling
