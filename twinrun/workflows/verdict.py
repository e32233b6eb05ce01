"""Judge an experiment from its run folders, as it declared. This is where launch meets the analysis."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.guards import GUARDS
from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.contrast import contrast
from twinrun.analysis.comparing.family import holm
from twinrun.analysis.comparing.procedure import check_declaration
from twinrun.analysis.comparing.result import result_of, with_command
from twinrun.analysis.comparing.several import compare_metrics
from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.locations import reading
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.looks import UNDECLARED_LOOK, Looks
from twinrun.formats.audit import Audit
from twinrun.formats.diff import Diff
from twinrun.formats.results import (
    ComparisonResult,
    ExperimentName,
    LaunchedArm,
    LaunchedArms,
    Result,
    RunResult,
)
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.phases import next_phase
from twinrun.launch.runs import reuse
from twinrun.secrets import redacted
from twinrun.workflows.ablations import with_ablation
from twinrun.workflows.audit import stored_audits
from twinrun.workflows.early_looks import check_in_step, take_early_looks
from twinrun.workflows.judged_curves import as_held_out, as_logged, curve_of
from twinrun.workflows.planned_names import named_as_planned, versions_as_planned
from twinrun.workflows.recorded_arms import matching_warnings, recorded_diff
from twinrun.workflows.sizes import with_trends
from twinrun.workflows.tuning import Choice, tune


@dataclass(frozen=True)
class Judgement:
    """Where an experiment stands: the runs that its next look needs, or else its result."""

    needed: list[RunSpec]
    result: Result | None = None


class _StoredRuns:
    """What the run folders hold. Each is read once, however many comparisons and looks share it."""

    def __init__(self, folder: ExperimentFolder) -> None:
        self.folder = folder
        self.launched_at: dict[str, str] = {}
        self._curves: dict[tuple[str, str], Run] = {}

    def read(self, comparisons: Sequence[PlannedComparison], replicates: Mapping[str, int]) -> None:
        wanted = dict.fromkeys(
            (run.id, metric)
            for planned in comparisons
            for run in planned.runs(replicates[planned.name])
            for metric in planned.analysis.metrics
        )
        unread = [key for key in wanted if key not in self._curves]
        for run_id in dict.fromkeys(run_id for run_id, _ in unread):
            self.launched_at[run_id] = self.folder.run(run_id).manifest().launched_at
        groups = [([str(self.folder.run(run_id).path)], as_logged(metric)) for run_id, metric in unread]
        with reading(groups) as read:
            for (run_id, metric), logs in zip(unread, read, strict=True):
                self._curves[run_id, metric] = curve_of(logs[0], metric)

    def curve(self, run: RunSpec, metric: str) -> Run:
        return as_held_out(named_as_planned(self._curves[run.id, metric], run), run)


def check_declared(planned: PlannedComparison, settings: Mapping[str, Settings]) -> None:
    """Refuse a window, margin or floor that could not answer, before any training."""
    run = planned.baseline[0]
    check_in_step(planned, settings)
    check_declaration(
        steps=run.last_step,
        tokens_per_step=trainer_of(run).tokens_per_step(run, settings[run.id]),
        metric=as_logged(planned.analysis.metrics[0]),
        **_declared(planned, planned.analysis.floor),
    )


def judge(experiment: Experiment, folder: ExperimentFolder, *, no_more_runs: str | None = None) -> Judgement:
    """Take every declared look that the run folders allow, from the first. It writes nothing.

    Nothing but the folders is consulted, so a launch that was interrupted stops at the same look.
    `no_more_runs` is a reason to end at the last look that can be taken, even if it is not clear.
    """
    tuned = tune(experiment, folder)
    if tuned.needed:
        return Judgement(tuned.needed)
    experiment, choices = tuned.experiment, tuned.choices
    early = take_early_looks(experiment, folder)
    if early.needed:
        return Judgement(early.needed)
    stopped = {
        comparison.name: _with_caveats(early.stopped[comparison.name], comparison, experiment, folder)
        for comparison in experiment.comparisons
        if comparison.name in early.stopped
    }
    going_on = [comparison for comparison in experiment.comparisons if comparison.name not in stopped]
    differing = sum(comparison.verdict != "diverged" for comparison in stopped.values())
    replicates = {name: count * (name not in stopped) for name, count in experiment.first_look().items()}
    comparisons: list[Comparison] = []
    stored = _StoredRuns(folder)
    while not (needed := next_phase(experiment, folder, replicates)):
        for planned in going_on:
            reuse.check_alike(planned.name, list(planned.runs(replicates[planned.name])), experiment, folder)
        stored.read(going_on, replicates)
        by_metric = [
            _compare(
                comparison, choices.get(comparison.name), experiment, stored, replicates[comparison.name]
            )
            for comparison in going_on
        ]
        single = {primary.name: primary for primary, *_ in by_metric}
        further = [comparison for _, *others in by_metric for comparison in others]
        contrasts = [
            contrast(single[a], single[b], name=name) for name, (a, b) in experiment.contrasts.items()
        ]
        family = holm([*single.values(), *further, *contrasts], stopped=differing)
        comparisons, contrasts = family[: len(single) + len(further)], family[len(single) + len(further) :]
        # Only the primary metric asks for more runs.
        if not (
            unclear := [comparison.name for comparison in family[: len(single)] if comparison.wants_more_runs]
        ):
            return Judgement([], _result(stopped, comparisons, contrasts, choices, experiment, folder))
        replicates = experiment.next_look(replicates, unclear)
    if not (no_more_runs and comparisons):
        return Judgement(needed)
    warned = [
        comparison.with_warnings(no_more_runs) if comparison.wants_more_runs else comparison
        for comparison in comparisons
    ]
    return Judgement([], _result(stopped, warned, contrasts, choices, experiment, folder))


def _result(
    stopped: Mapping[str, Comparison],
    trained_out: list[Comparison],
    contrasts: list[Comparison],
    choices: Mapping[str, Choice],
    experiment: Experiment,
    folder: ExperimentFolder,
) -> Result:
    rest = iter(trained_out)
    comparisons = [
        *(stopped.get(comparison.name) or next(rest) for comparison in experiment.comparisons),
        *rest,
    ]
    diffs = {}
    for index, planned in enumerate(experiment.comparisons):
        diffs[planned.name] = diff = recorded_diff(planned, folder, comparisons[index].early_look)
        if diff and diff.stage:
            finding = Caveat("tensors_differ", f"the recorded steps differ, first in the {diff.stage}")
            comparisons[index] = comparisons[index].with_caveats(finding)
    result = with_command(result_of(comparisons, contrasts, curves=True), ["launch", *experiment.command])
    audits = stored_audits(folder)
    further = [
        comparison
        for comparison in experiment.comparisons
        if comparison.name not in stopped
        for _ in comparison.analysis.metrics[1:]
    ]
    described = [
        with_ablation(
            _with_arms(comparison, planned, audits.get(planned.name), diffs[planned.name], folder),
            planned,
            choices.get(planned.name),
            experiment,
            folder,
        )
        for planned, comparison in zip([*experiment.comparisons, *further], result.comparisons, strict=True)
    ]
    result = dataclasses.replace(result, comparisons=described, experiment=ExperimentName(experiment.name))
    return redacted(with_trends(result, experiment))


def _with_arms(
    comparison: ComparisonResult,
    planned: PlannedComparison,
    audit: Audit | None,
    diff: Diff | None,
    folder: ExperimentFolder,
) -> ComparisonResult:
    """Add what only an experiment knows: how its arms were launched, their audit, and the runs' ids."""

    def with_ids(runs: list[RunResult], specs: list[RunSpec]) -> list[RunResult]:
        return [dataclasses.replace(run, id=spec.id) for run, spec in zip(runs, specs, strict=False)]

    return dataclasses.replace(
        comparison,
        baseline=with_ids(comparison.baseline, planned.baseline),
        candidate=with_ids(comparison.candidate, planned.candidate),
        audit=audit,
        diff=diff,
        arms=LaunchedArms(_arm(planned.baseline[0], folder), _arm(planned.candidate[0], folder)),
    )


def _arm(run: RunSpec, folder: ExperimentFolder) -> LaunchedArm:
    return LaunchedArm(
        name=run.arm,
        trainer=run.trainer,
        ranks=run.ranks,
        device=run.device,
        world_size=run.world_size,
        flags=run.flags,
        env=run.env,
        versions=versions_as_planned(folder.run(run.id), run),
    )


def _compare(
    planned: PlannedComparison,
    choice: Choice | None,
    experiment: Experiment,
    stored: _StoredRuns,
    replicates: int,
) -> list[Comparison]:
    """One for each declared metric."""
    runs, analysis = list(planned.runs(replicates)), planned.analysis
    folder = stored.folder
    launches = {stored.launched_at[run.id] for run in runs}
    baseline, candidate = (
        [[stored.curve(run, metric) for run in arm[:replicates]] for metric in analysis.metrics]
        for arm in (planned.baseline, planned.candidate)
    )
    primary, *further = compare_metrics(
        baseline,
        candidate,
        name=planned.name,
        interleaved=len(launches) == 1,
        # The norms are meant to move with a shape or a rate.
        skip_guards=GUARDS if choice or runs[0].held_out else (),
        allowance=choice.allowance(planned, replicates, folder) if choice else None,
        looks=Looks(
            analysis.max_replicates if analysis.max_replicates > analysis.replicates else None,
            from_one_pair=1 in (analysis.replicates, planned.first_declared.replicates),
            spent_early=experiment.level_spent_early(),
        ),
        **_declared(
            planned, str(folder.floor(analysis.floor_digest)) if analysis.floor_digest else analysis.floor
        ),
    )
    primary = primary.with_warnings(*choice.warnings()) if choice else primary
    return [_with_caveats(primary, planned, experiment, folder), *further]


def _with_caveats(
    primary: Comparison, planned: PlannedComparison, experiment: Experiment, folder: ExperimentFolder
) -> Comparison:
    runs = list(planned.runs(len(primary.baseline)))
    incidents = [
        f"Run {run.name}: {incident}." for run in runs for incident in folder.run(run.id).manifest().incidents
    ]
    return primary.with_warnings(
        *incidents,
        *_later_changes(planned),
        *matching_warnings(planned, folder),
        *trainer_of(planned.baseline[0]).blind_spots(*planned.runs(1)),
        *planned.candidate[0].caveats,
        *reuse.caveats(runs, experiment, folder),
    )


def _declared(planned: PlannedComparison, floor: str | None) -> dict[str, Any]:
    analysis, varied = planned.analysis, planned.baseline[0].varied
    return {
        "floor": floor and Floor.load(floor),
        "window": analysis.window,
        "margin_pct": analysis.margin_pct,
        "paired": varied == "seed",
        "varied": varied,
        "max_runs": analysis.max_replicates if analysis.max_replicates > analysis.replicates else None,
    }


def _later_changes(planned: PlannedComparison) -> Iterator[str]:
    first, now = (dataclasses.asdict(analysis) for analysis in (planned.first_declared, planned.analysis))
    # Looks that are dropped are still paid for, and a note says so. That is how a stopped launch goes on.
    if not first.pop("early_looks") and now["early_looks"]:
        yield "The early looks were declared after the first launch."
    del now["early_looks"]
    # A floor counts by its contents, where the first launch recorded them.
    digests = [declared.pop("floor_digest") for declared in (first, now)]
    if all(digests):
        for declaration, digest in zip((first, now), digests, strict=True):
            declaration["floor"] = (
                None if len(set(digests)) == 1 else f"{declaration['floor']} ({digest[:8]})"
            )
    if changes := [f"{key} from {first[key]} to {now[key]}" for key in now if first[key] != now[key]]:
        yield f"The analysis was changed after the first launch: {', '.join(changes)}."
    if now["max_replicates"] > first["max_replicates"]:
        yield UNDECLARED_LOOK
