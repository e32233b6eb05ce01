"""The default `diff`: record both arms' first steps on any cluster, and compare the recordings."""

from collections.abc import Sequence
from dataclasses import replace

from twinrun.analysis.recordings.comparison import could_be_rounding
from twinrun.analysis.tensors.stages import combined
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.formats.facts import JobFacts
from twinrun.formats.recording import dropout_rates, index_files
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.formats.stored_files import write_json
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.recordings import round_of
from twinrun.launch.protocol import Runner
from twinrun.launch.runs import reuse
from twinrun.launch.runs.folders import has_ended
from twinrun.workflows.diff_records import diff_records
from twinrun.workflows.recorded_arms import differing_packages

_NO_DROPOUT = "Dropout, which was turned off in both arms, since they may draw other masks."


class _NotRecordedYetError(Exception):
    def __init__(self, needed: list[RunSpec]) -> None:
        self.needed = needed


def advance_recordings(runner: Runner) -> Diff | None:
    """Record until there is an answer, and store it. None if a scheduler will call this again later."""
    while True:
        try:
            result = diff_of(runner.experiment, runner.folder)
        except _NotRecordedYetError as missing:
            if refusal := runner.refusal(missing.needed):
                raise InputError(f"{refusal} Raise the budget: what has been recorded is kept.") from None
            if not runner.train(missing.needed):
                return None
        else:
            write_json(runner.folder.diff, result.to_json())
            return result


def diff_of(experiment: Experiment, folder: ExperimentFolder) -> Diff:
    """Compare each pair of arms, up to the first that differs. A shrunken recipe may have several."""
    passes = []
    for planned in experiment.comparisons:
        passes.append(_compare(planned, experiment, folder))
        if passes[-1].stage or passes[-1].incomplete:
            return passes[-1]
    return replace(
        passes[-1],
        stages=combined([one.stages for one in passes]) if len(passes) > 1 else passes[0].stages,
        not_checked=list(dict.fromkeys(gap for one in passes for gap in one.not_checked)),
    )


def _compare(planned: PlannedComparison, experiment: Experiment, folder: ExperimentFolder) -> Diff:
    baseline, candidate, _ = round_of(planned, without_dropout=False)
    _require(planned, folder, [baseline, candidate])
    result = diff_records(folder.run(baseline.id).recording, folder.run(candidate.id).recording)
    # Arms that cut a batch differently never draw the same masks. A resumed run must.
    if _may_be_dropout(result, folder.run(baseline.id)) and not _differ_only_by_a_resume(baseline, candidate):
        result = _without_dropout(planned, folder, result)
    else:
        result = _with_reruns_if_needed(planned, folder, result, without_dropout=False)
    reuse.check_alike(planned.name, [baseline, candidate], experiment, folder)
    packages = differing_packages(*(folder.run(run.id) for run in (baseline, candidate)))
    result = replace(result, baseline=baseline.arm, candidate=candidate.arm, packages=packages)
    if baseline.device == "cpu":
        result = result.also_not_checked("GPU kernels and NCCL: the arms ran on the CPU.")
    return replace(result, method="\n".join([result.method, *candidate.caveats]))


def _without_dropout(planned: PlannedComparison, folder: ExperimentFolder, with_dropout: Diff) -> Diff:
    """Compare the arms again without dropout, unless they differ in its rates."""
    baseline, candidate, _ = round_of(planned, without_dropout=True)
    _require(planned, folder, [baseline, candidate])
    recordings = [folder.run(run.id).recording for run in (baseline, candidate)]
    ours, theirs = map(dropout_rates, recordings)
    if ours != theirs:
        rates = f"its dropout rates are {theirs or 'all 0'}, and {ours or 'all 0'} in the baseline"
        return replace(with_dropout, findings=[replace(with_dropout.findings[0], signature=rates)])
    result = diff_records(recordings[0], recordings[1])
    if result.findings and result.findings[0].cause == "random state":
        raise InputError(
            "The arms draw other random numbers, which would hide any other difference, and twinrun could "
            "not turn that off. For a diff, set dropout and any other noise to 0 in both arms."
        )
    result = _with_reruns_if_needed(planned, folder, result, without_dropout=True)
    return result.also_not_checked(*[_NO_DROPOUT] * bool(ours))


def _with_reruns_if_needed(
    planned: PlannedComparison, folder: ExperimentFolder, result: Diff, *, without_dropout: bool
) -> Diff:
    """Judge the arms again with the baseline's reruns, if those could clear the first finding."""
    baseline, candidate, reruns = round_of(planned, without_dropout=without_dropout)
    ours, theirs = (folder.run(run.id).recording for run in (baseline, candidate))
    if not could_be_rounding(result):
        # Other weights or data are the candidate's doing only if the baseline repeats its own.
        reruns = reruns[:1] if result.stage in ("init", "batch") else []
    if not reruns:
        return result
    _require(planned, folder, reruns)
    try:
        return diff_records(ours, theirs, [folder.run(run.id).recording for run in reruns])
    except InputError as error:
        kernels = ", and use deterministic kernels" * (baseline.first_recorded_step > 1)
        raise InputError(
            f"Arm {baseline.arm} does not repeat itself, so it has no diff. Seed its initial weights and the "
            f"order of its data{kernels}. ({error})"
        ) from None


def _require(planned: PlannedComparison, folder: ExperimentFolder, runs: Sequence[RunSpec]) -> None:
    """Return only once these runs have recorded their steps."""
    for run in runs:
        stored = folder.run(run.id)
        if has_ended(stored) and not index_files(stored.recording):
            reached = (
                f"reached step {run.first_recorded_step} of" if run.first_recorded_step > 1 else "stepped"
            )
            raise InputError(
                f"Arm {run.arm} has no diff, since it never {reached} an optimizer of torch.optim. Only its "
                f"loss can be compared.\nIts log is {stored.log(stored.attempts()[-1])}"
            )
    if missing := [run for run in runs if not has_ended(folder.run(run.id))]:
        for phase in planned.preparations(missing):
            if unprepared := [run for run in phase if not has_ended(folder.run(run.id))]:
                raise _NotRecordedYetError(unprepared)
        raise _NotRecordedYetError(missing)


def _may_be_dropout(result: Diff, baseline: RunFolder) -> bool:
    """Tell whether other masks could have made the first finding. Some come from generators of their own."""
    if not result.findings or result.stage not in ("forward", "gradient"):
        return False
    draws = any(batch.random for batch in JobFacts(baseline.recording).batches.values())
    return result.findings[0].cause == "random state" or (draws and result.findings[0].cause is None)


def _differ_only_by_a_resume(baseline: RunSpec, candidate: RunSpec) -> bool:
    unbroken = {replace(run, resume_at=None).id for run in (baseline, candidate)}
    return baseline.resume_at != candidate.resume_at and len(unbroken) == 1
