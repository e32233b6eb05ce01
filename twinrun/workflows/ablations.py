"""Add to a comparison's result what its arms are and cost, and how they were tuned."""

import dataclasses
import statistics
from collections.abc import Sequence

from twinrun.analysis.checks.settings import compare_settings
from twinrun.analysis.readers.parameter_count import parameter_count
from twinrun.formats.ablations import Ablation, ArmCost, Tuned, TuningResult
from twinrun.formats.results import ComparisonResult, RunResult
from twinrun.formats.spec import ModelSize, RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.resolve import code_settings
from twinrun.workflows.tuning import Choice

_FLOPS_PER_PARAMETER = 6
"""For each token: two in the forward pass, and four in the backward pass."""
_UNCOUNTED = (
    "The logs count no tokens, so nothing checked that the arms trained on equally many. If their batch "
    "sizes differ, set arm.steps to match."
)


def with_ablation(
    result: ComparisonResult,
    planned: PlannedComparison,
    choice: Choice | None,
    experiment: Experiment,
    folder: ExperimentFolder,
) -> ComparisonResult:
    """Return the result as it is if its launch had none of `ablation`, `tune` and `sizes`."""
    judged = planned.baseline[: len(result.baseline)], planned.candidate[: len(result.candidate)]
    if choice:
        tuned = Tuned(baseline=choice.baseline.best.values, candidate=choice.candidate.best.values)
        result = dataclasses.replace(
            result, tuned=tuned, tuning=_tuning(choice, planned, len(judged[0]), folder)
        )
    if held_out := planned.baseline[0].held_out:
        ours, theirs = (
            [folder.run(run.id).manifest().settings | code_settings(run) for run in arm] for arm in judged
        )
        result = dataclasses.replace(
            result, settings=compare_settings(ours, theirs).differences, first_difference=None
        )
    if held_out or planned.size is not None:
        baseline, candidate = (
            _cost(runs, measured, experiment.model_sizes.get(runs[0].id), folder)
            for runs, measured in zip(judged, (result.baseline, result.candidate), strict=True)
        )
        ablation = Ablation(
            held_out=held_out.name if held_out else None, baseline=baseline, candidate=candidate
        )
        result = dataclasses.replace(result, ablation=ablation, size=planned.size)
        if held_out and not (baseline.tokens and candidate.tokens):
            result = dataclasses.replace(result, warnings=[*result.warnings, _UNCOUNTED])
    return result


def _cost(
    runs: Sequence[RunSpec], measured: Sequence[RunResult], size: ModelSize | None, folder: ExperimentFolder
) -> ArmCost:
    # Megatron prints only the counts of its shards.
    size, steps = size or (_printed_size(runs[0], folder) if runs[0].words else None), runs[0].last_step
    rows = [row for run in runs for row in folder.run(run.id).metrics()]
    counted = max(
        (row for row in rows if row["step"] and "tokens" in row), key=lambda row: row["step"], default=None
    )
    # A command need not log its last step.
    tokens = counted["tokens"] * steps / counted["step"] if counted else None
    means = [run.window_mean for run in measured if run.window_mean and run.window_mean > 0]
    return ArmCost(
        loss=statistics.geometric_mean(means) if len(means) == len(measured) else None,
        parameters=size.parameters if size else None,
        steps=steps,
        tokens=tokens,
        flops=size.flops_per_token * tokens if size and tokens else None,
        step_seconds=_step_seconds(runs, folder),
    )


def _printed_size(run: RunSpec, folder: ExperimentFolder) -> ModelSize | None:
    stored = folder.run(run.id)
    count = next(filter(None, (parameter_count(stored.log(attempt)) for attempt in stored.attempts())), None)
    return ModelSize(parameters=count, flops_per_token=_FLOPS_PER_PARAMETER * count) if count else None


def _step_seconds(runs: Sequence[RunSpec], folder: ExperimentFolder) -> float | None:
    # The first step also compiles and warms up.
    times = [
        row["step_seconds"]
        for run in runs
        for row in folder.run(run.id).metrics()[1:]
        if "step_seconds" in row
    ]
    return statistics.median(times) if times else None


def _tuning(
    choice: Choice, planned: PlannedComparison, replicates: int, folder: ExperimentFolder
) -> TuningResult:
    def steps_of(run: RunSpec) -> int:
        stored = folder.run(run.id)
        return run.last_step if stored.manifest().state == "finished" else stored.last_step()

    tried = list({run.id: run for run in (*choice.baseline.tried, *choice.candidate.tried)}.values())
    seconds = [steps_of(run) * (_step_seconds([run], folder) or 0) for run in tried]
    on_gpus = sum(
        run.processes * run_seconds
        for run, run_seconds in zip(tried, seconds, strict=True)
        if run.device == "cuda"
    )
    baseline, candidate = choice.records(planned, replicates, folder)
    return TuningResult(
        baseline=baseline,
        candidate=candidate,
        steps=sum(map(steps_of, tried)),
        judged_steps=sum(map(steps_of, planned.runs(replicates))),
        seconds=sum(seconds) or None,
        gpu_hours=on_gpus / 3600 or None,
    )
