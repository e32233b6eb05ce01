"""Turn an experiment into the short runs that `diff` records."""

from dataclasses import replace

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.launch.plan.experiment import Experiment, PlannedComparison

RERUNS = 2
"""Of the baseline, each with another nudge. They run only if something exceeds its tolerance without."""
_STEPS = 3


def as_recordings(experiment: Experiment) -> Experiment:
    """Replace each comparison's runs. Use `round_of` to tell the new ones apart."""
    if any(planned.tuning or planned.baseline[0].held_out for planned in experiment.comparisons):
        raise InputError("diff compares arms that should train alike. Leave out `tune` and ablation=true.")
    comparisons = list(map(_as_recordings, experiment.comparisons))
    mirror = replace(experiment.mirror, mode="off")
    return replace(experiment, name=f"diff-{experiment.name}", comparisons=comparisons, mirror=mirror)


def only_records(experiment: Experiment) -> bool:
    return experiment.comparisons[0].baseline[0].purpose == "record"


def round_of(planned: PlannedComparison, *, without_dropout: bool) -> tuple[RunSpec, RunSpec, list[RunSpec]]:
    """Return the baseline, the candidate and the baseline's reruns."""
    start = (1 + RERUNS) * without_dropout
    baseline, *reruns = planned.baseline[start : start + 1 + RERUNS]
    return baseline, planned.candidate[start], reruns


def _as_recordings(planned: PlannedComparison) -> PlannedComparison:
    arms = list(planned.runs(1))
    first = 1 + max(run.resume_at or run.first_step for run in arms)
    baseline, candidate = (
        replace(
            run,
            purpose="record",
            nudged=False,
            # Stand-ins and shrinking bear on a diff. How replicates vary does not.
            caveats=run.caveats if run.stand_in else [],
            first_recorded_step=first,
            recorded_steps=min(run.recorded_steps or _STEPS, run.last_step - first + 1),
        )
        for run in arms
    )
    turns = [(is_off, rerun) for is_off in (False, True) for rerun in range(1 + RERUNS)]
    analysis = replace(planned.analysis, replicates=1, max_replicates=len(turns), early_looks=[], floor=None)
    return replace(
        planned,
        baseline=[replace(baseline, without_dropout=is_off, rerun=rerun) for is_off, rerun in turns],
        candidate=[replace(candidate, without_dropout=is_off) for is_off, _ in turns],
        analysis=analysis,
        first_declared=analysis,
    )
