"""Judge an experiment from its run folders, as it declared. This is where launch meets the analysis."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from twinrun.analysis.comparison import Comparison
from twinrun.analysis.curves.run import Run
from twinrun.analysis.procedure import check_declaration
from twinrun.analysis.readers import read
from twinrun.analysis.result import provenance, result_json
from twinrun.analysis.several import compare_metrics
from twinrun.analysis.stats.contrast import contrast
from twinrun.analysis.stats.family import holm
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.looks import UNDECLARED_LOOK
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import write_json
from twinrun.frameworks.megatron.arms import batch_schedule, flags
from twinrun.launch.plan import metrics
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.phases import next_stage
from twinrun.launch.plan.resolve import Settings
from twinrun.launch.runs import reuse
from twinrun.secrets import redacted
from twinrun.workflows.audit import stored_audits

_ARMS = ("baseline", "candidate")


@dataclass(frozen=True)
class Look:
    """Where an experiment stands: the runs that its next look needs, or else its stored result."""

    needed: list[RunSpec]
    result: dict[str, Any] | None = None


def check_declared(planned: PlannedComparison, settings: Mapping[str, Settings]) -> None:
    """Refuse a window, margin or floor that could not answer, before any training."""
    run = planned.baseline[0]
    resolved = settings[run.id]
    batch = float(resolved["global_batch_size"])
    if batch_schedule.FLAG in run.flags:
        batch = flags.schedule(run.flags).samples_in(run.last_step) / run.last_step
    for each in planned.runs(1):
        metrics.check(planned.analysis.metrics, each, settings[each.id])
    check_declaration(
        steps=run.last_step,
        tokens_per_step=batch * int(resolved["seq_length"]),
        metric=_as_logged(planned.analysis.metrics[0]),
        **_declared(planned, planned.analysis.floor),
    )


def look(experiment: Experiment, folder: ExperimentFolder, *, no_more_runs: str | None = None) -> Look:
    """Take every declared look that the run folders allow, from the first, and store the last one's result.

    Nothing but the folders is consulted, so a launch that was interrupted stops at the same look.
    `no_more_runs` is a reason to end at the last look that can be taken, even if it is not clear.
    """
    replicates = experiment.first_look()
    comparisons: list[Comparison] = []
    while not (needed := next_stage(experiment, folder, replicates)):
        by_metric = [
            _compare(each, experiment, folder, replicates[each.name]) for each in experiment.comparisons
        ]
        single = {primary.name: primary for primary, *_ in by_metric}
        further = [each for _, *others in by_metric for each in others]
        contrasts = [
            contrast(single[a], single[b], name=name) for name, (a, b) in experiment.contrasts.items()
        ]
        family = holm([*single.values(), *further, *contrasts])
        comparisons, contrasts = family[: len(single) + len(further)], family[len(single) + len(further) :]
        # Only the primary metric asks for more runs.
        if not (unclear := [each.name for each in family[: len(single)] if each.wants_more_runs]):
            return Look([], _stored(comparisons, contrasts, experiment, folder))
        replicates = experiment.next_look(replicates, unclear)
    if not (no_more_runs and comparisons):
        return Look(needed)
    warned = [each.with_warnings(no_more_runs) if each.wants_more_runs else each for each in comparisons]
    return Look([], _stored(warned, contrasts, experiment, folder))


def _stored(
    comparisons: list[Comparison],
    contrasts: list[Comparison],
    experiment: Experiment,
    folder: ExperimentFolder,
) -> dict[str, Any]:
    result = result_json(comparisons, contrasts, curves=True) | provenance(["launch", *experiment.command])
    result["experiment"] = {"name": experiment.name}
    audits = stored_audits(folder)
    further = [each for each in experiment.comparisons for _ in each.analysis.metrics[1:]]
    for planned, entry in zip([*experiment.comparisons, *further], result["comparisons"], strict=True):
        entry["audit"] = audits[planned.name].to_json() if planned.name in audits else None
        entry["arms"] = {arm: _arm(getattr(planned, arm)[0], folder) for arm in _ARMS}
        for arm in _ARMS:
            for run, described in zip(getattr(planned, arm), entry[arm], strict=False):
                described["id"] = run.id
    result = redacted(result)
    write_json(folder.result, result)
    return result


def _arm(run: RunSpec, folder: ExperimentFolder) -> dict[str, Any]:
    """What a reader needs to know of an arm, beyond Megatron's settings."""
    return {
        "name": run.arm,
        "trainer": run.trainer,
        "ranks": run.ranks,
        "device": run.device,
        "world_size": run.world_size,
        "flags": run.flags,
        "env": run.env,
        "versions": folder.run(run.id).manifest().versions,
    }


def _compare(
    planned: PlannedComparison, experiment: Experiment, folder: ExperimentFolder, replicates: int
) -> list[Comparison]:
    """One for each declared metric."""
    runs, analysis = list(planned.runs(replicates)), planned.analysis
    reuse.check_alike(planned.name, runs, experiment, folder)
    launches = {folder.run(run.id).manifest().launched_at for run in runs}
    baseline, candidate = (
        [[_read(run, folder, metric) for run in arm[:replicates]] for metric in analysis.metrics]
        for arm in (planned.baseline, planned.candidate)
    )
    primary, *further = compare_metrics(
        baseline,
        candidate,
        name=planned.name,
        interleaved=len(launches) == 1,
        **_declared(
            planned, str(folder.floor(analysis.floor_digest)) if analysis.floor_digest else analysis.floor
        ),
    )
    incidents = [
        f"Run {run.name}: {each}." for run in runs for each in folder.run(run.id).manifest().incidents
    ]
    warned = primary.with_warnings(
        *incidents,
        *_later_changes(planned),
        *_emptiness(planned),
        *planned.candidate[0].caveats,
        *reuse.caveats(runs, experiment, folder),
    )
    return [warned, *further]


def _as_logged(metric: str) -> str:
    return LOSS if metric == metrics.LOSS else metric


def _read(run: RunSpec, folder: ExperimentFolder, metric: str) -> Run:
    # Another experiment may have trained it under another arm's name.
    return dataclasses.replace(read(folder.run(run.id).path, _as_logged(metric))[0], name=run.name)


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
    first, now = (dataclasses.asdict(each) for each in (planned.first_declared, planned.analysis))
    # A floor counts by its contents, where the first launch recorded them.
    digests = [each.pop("floor_digest") for each in (first, now)]
    if all(digests):
        for each, digest in zip((first, now), digests, strict=True):
            each["floor"] = None if len(set(digests)) == 1 else f"{each['floor']} ({digest[:8]})"
    if changes := [f"{key} from {first[key]} to {now[key]}" for key in now if first[key] != now[key]]:
        yield f"The analysis was changed after the first launch: {', '.join(changes)}."
    if now["max_replicates"] > first["max_replicates"]:
        yield UNDECLARED_LOOK


def _emptiness(planned: PlannedComparison) -> Iterator[str]:
    baseline, candidate = planned.runs(1)
    sharded = candidate.ranks == "emulated" and baseline.world_size != candidate.world_size
    if sharded and "muon" not in (baseline.flags.get("optimizer"), candidate.flags.get("optimizer")):
        yield (
            "Without Muon, emulated ranks run almost none of a layout's own code, so this comparison could "
            "not have found a fault in the layout. Use ranks=real with a small layout, such as arm=gtp2."
        )
