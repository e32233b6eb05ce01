"""Compare the recordings that a launch made of its arms."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from twinrun.analysis.recordings.facts import OPTIMIZER, compare_facts
from twinrun.errors import InputError
from twinrun.formats.diff import Diff, Finding
from twinrun.formats.facts import compare_batches
from twinrun.formats.recording import index_files, read_index
from twinrun.formats.results import EarlyStop
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import FINGERPRINTS, ExperimentFolder, RunFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import PlannedComparison
from twinrun.launch.plan.matching import facts_of
from twinrun.launch.runs.folders import has_arrived
from twinrun.wording import versions_in_words
from twinrun.workflows.diff_records import diff_records

_UNMATCHED = {"init": FINGERPRINTS["init"], "batch": FINGERPRINTS["data"]}
_SAME_RATE = 1e-5


def recorded_diff(
    planned: PlannedComparison, folder: ExperimentFolder, stop: EarlyStop | None
) -> Diff | None:
    """Compare the steps that `record=N` asked for, if any. Arms shown to be unmatched are refused."""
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
    if diff.stage in _UNMATCHED and not diff.findings[0].cause:
        raise InputError(
            f"{planned.name}: no verdict, because {baseline.name} and {candidate.name} did not "
            f"{_UNMATCHED[diff.stage]}. A difference in their loss would not be the change's alone. "
            f"For the details: twinrun diff --records {ours} {theirs}"
        )
    packages = differing_packages(folder.run(baseline.id), folder.run(candidate.id))
    return dataclasses.replace(diff, baseline=baseline.arm, candidate=candidate.arm, packages=packages)


def differing_packages(baseline: RunFolder, candidate: RunFolder) -> dict[str, tuple[str, str]]:
    """Return the packages that two runs imported in other versions."""
    ours, theirs = (
        read_index(files[0])[0].packages if (files := index_files(stored.recording)) else {}
        for stored in (baseline, candidate)
    )
    return {
        name: (ours[name], theirs[name])
        for name in sorted(ours.keys() & theirs)
        if ours[name] != theirs[name]
    }


def matching_warnings(planned: PlannedComparison, folder: ExperimentFolder) -> Iterator[str]:
    """Say what is not known, or is known to be amiss, of the first pair's matching."""
    baseline, candidate = planned.runs(1)
    ours, theirs = folder.run(baseline.id), folder.run(candidate.id)
    if packages := differing_packages(ours, theirs):
        yield f"The arms' packages differ: {versions_in_words(packages)}."
    if baseline.held_out:
        return
    checked = set(FINGERPRINTS if baseline.recorded_steps else trainer_of(baseline).fingerprints)
    if compare_batches(facts_of(ours), facts_of(theirs)).compared:
        checked.add("data")
    if "init" not in checked and index_files(ours.recording) and index_files(theirs.recording):
        # Other models, or ones that the recorder cannot place, stay unchecked.
        with contextlib.suppress(InputError):
            first_step = diff_records(ours.recording, theirs.recording)
            if any(stage.stage == "init" for stage in first_step.stages):
                checked.add("init")
            if first_step.stage == "init":
                yield f"The arms did not {FINGERPRINTS['init']}. The delta includes that."
    if unchecked := [meaning for kind, meaning in FINGERPRINTS.items() if kind not in checked]:
        yield f"Nothing checked that the arms {' and '.join(unchecked)}. If not, the delta includes that."


def compare_whole_runs(
    baseline: RunSpec, candidate: RunSpec, folder: ExperimentFolder
) -> list[Finding] | None:
    """Compare the facts of every step of two runs. None if they agree only as far as they are known."""
    ours, theirs = folder.run(baseline.id), folder.run(candidate.id)
    if not trainer_of(baseline).is_recorded:
        return _other_logged_rate(ours, theirs)
    old, new = facts_of(ours), facts_of(theirs)
    facts = compare_facts(old, new)
    if facts.findings:
        return facts.findings
    # A step that overflowed is no step, and sound runs may skip different ones.
    iterations = [len(job.batches) for job in (old, new)]
    is_whole = min(iterations) >= baseline.last_step - baseline.first_step and iterations[0] == iterations[1]
    return [] if is_whole and facts.steps and not (old.failure or new.failure) else None


def _other_logged_rate(baseline: RunFolder, candidate: RunFolder) -> list[Finding]:
    """Find another learning rate in the metrics of a trainer whose batches have fingerprints of their own."""
    for old, new in zip(baseline.metrics(), candidate.metrics(), strict=False):
        rate, other = old["learning_rate"], new["learning_rate"]
        if not math.isclose(rate, other, rel_tol=_SAME_RATE):
            return [
                Finding(
                    stage="update",
                    parameter=OPTIMIZER,
                    relative_difference=abs(other / rate - 1) if rate else None,
                    tolerance=_SAME_RATE,
                    step=int(old["step"]),
                    signature=f"its learning rate is {other:.3g}, and {rate:.3g} in the baseline",
                    cause="learning rate",
                )
            ]
    return []
