"""Take the early looks that an experiment declared, as far as its run folders allow."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.early import early_stop, early_windows
from twinrun.analysis.comparing.procedure import compare
from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.analysis.readers.trackers.run_folder import read_run_folder
from twinrun.errors import InputError
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan import matching
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.phases import next_phase
from twinrun.launch.runs import reuse
from twinrun.workflows.planned_names import named_as_planned


@dataclass(frozen=True)
class EarlyLooks:
    needed: list[RunSpec]
    """The runs that the next look waits for. Empty once all are taken."""
    stopped: dict[str, Comparison]


def check_in_step(planned: PlannedComparison, settings: Mapping[str, Settings]) -> None:
    """Refuse arms that would not have come equally far at a look."""
    ours, theirs = (
        (run.last_step, trainer_of(run).tokens_per_step(run, settings[run.id])) for run in planned.runs(1)
    )
    if planned.analysis.early_looks and ours != theirs:
        raise InputError(
            f"{planned.name}: stop_early=true needs the same steps and batch size in both arms. "
            "Set stop_early=false."
        )


def take_early_looks(experiment: Experiment, folder: ExperimentFolder) -> EarlyLooks:
    """A look reads each run only up to its own step, so later steps cannot change its outcome."""
    stopped: dict[str, Comparison] = {}
    for look in experiment.early_looks():
        due = {
            each.name: each
            for each in experiment.comparisons
            if look in each.analysis.early_looks and each.name not in stopped
        }
        replicates = {name: count * (name in due) for name, count in experiment.first_look().items()}
        if needed := next_phase(experiment, folder, replicates, look):
            return EarlyLooks(needed, stopped)
        for name, planned in due.items():
            # Bonferroni, so that a comparison's level and its interval do not hang on the others' outcome.
            if verdict := _look_at(planned, look, look.level / len(due), experiment, folder):
                stopped[name] = verdict
    return EarlyLooks([], stopped)


def _look_at(
    planned: PlannedComparison,
    look: EarlyLook,
    level: float,
    experiment: Experiment,
    folder: ExperimentFolder,
) -> Comparison | None:
    analysis, first = planned.analysis, planned.baseline[0]
    runs, step = list(planned.runs(analysis.replicates)), look.step(first)
    reuse.check_alike(planned.name, runs, experiment, folder)
    matching.check_fingerprints(planned.name, runs, folder, until=step)

    def curve(run: RunSpec) -> Run:
        return named_as_planned(build_run(read_run_folder(folder.run(run.id), until=step), LOSS), run)

    # With no floor: one is for the declared window, and says nothing of the noise here.
    comparing = functools.partial(
        compare,
        list(map(curve, planned.baseline[: analysis.replicates])),
        list(map(curve, planned.candidate[: analysis.replicates])),
        name=planned.name,
        margin_pct=analysis.margin_pct,
        paired=first.varied == "seed",
        varied=first.varied,
        interleaved=len({folder.run(run.id).manifest().launched_at for run in runs}) == 1,
    )
    windows = early_windows(first.first_step, step, is_first=look == min(analysis.early_looks))
    verdict = early_stop(
        lambda window: comparing(window=window), windows, step=step, last_step=first.last_step, level=level
    )
    if verdict and (others := analysis.metrics[1:]):
        note = f"An early look judges the loss alone, so {' and '.join(others)} got no verdict."
        return dataclasses.replace(verdict, notes=[*verdict.notes, note])
    return verdict
