"""Compare the recordings that a launch made of its arms."""

import dataclasses

from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.formats.recording import index_files
from twinrun.formats.results import EarlyStop
from twinrun.formats.store import FINGERPRINTS, ExperimentFolder
from twinrun.launch.plan.experiment import PlannedComparison
from twinrun.launch.runs.folders import has_arrived
from twinrun.workflows.diff_records import diff_records

_UNMATCHED = {"init": FINGERPRINTS["init"], "batch": FINGERPRINTS["data"]}


def recorded_diff(
    planned: PlannedComparison, folder: ExperimentFolder, stop: EarlyStop | None
) -> Diff | None:
    """None if no recording was asked for. Arms that it shows to be unmatched get no verdict."""
    baseline, candidate = planned.runs(1)
    if not baseline.recorded_steps:
        return None
    reruns = [
        run
        for run in planned.baseline[1:]
        if run.recorded_steps
        and has_arrived(dataclasses.replace(run, pause_at=stop.step if stop else None), folder.run(run.id))
    ]
    for run in (baseline, candidate, *reruns):
        if not index_files((stored := folder.run(run.id)).recording):
            raise InputError(
                f"{planned.name}: nothing was recorded of {run.name}, which never stepped an optimizer of "
                f"torch.optim. Leave record out for the verdict alone.\n"
                f"Its log is {stored.log(stored.attempts()[-1])}"
            )
    ours, theirs, *others = (folder.run(run.id).recording for run in (baseline, candidate, *reruns))
    diff = diff_records(ours, theirs, others)
    if diff.stage in _UNMATCHED:
        raise InputError(
            f"{planned.name}: no verdict, because {baseline.name} and {candidate.name} did not "
            f"{_UNMATCHED[diff.stage]}. A difference in their loss would not be the change's alone. "
            f"For the details: twinrun diff --records {ours} {theirs}"
        )
    return dataclasses.replace(diff, baseline=baseline.arm, candidate=candidate.arm)
