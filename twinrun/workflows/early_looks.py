"""Take the early looks that an experiment declared, as far as its run folders allow."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.comparing.early import early_stop, early_windows, needs_another_pair
from twinrun.analysis.comparing.procedure import measured
from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.analysis.readers.trackers.run_folder import read_run_folder
from twinrun.errors import InputError
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.results import EarlyStop
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan import matching
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.experiment import Analysis, Experiment, PlannedComparison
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
        due = [
            planned
            for planned in experiment.comparisons
            if look in planned.analysis.early_looks and planned.name not in stopped
        ]
        open_ = {planned.name: planned.analysis.replicates for planned in due}
        while open_:
            replicates = dict.fromkeys(experiment.first_look(), 0) | open_
            if needed := next_phase(experiment, folder, replicates, look):
                return EarlyLooks(needed, stopped)
            for planned in (planned for planned in due if planned.name in open_):
                runs, counts = open_.pop(planned.name), _runs_at_a_look(planned.analysis)
                # Bonferroni, so that a comparison's level and interval do not hang on the others' outcome.
                level = look.level / len(due) / len(counts)
                windows = _compare_so_far(planned, runs, look, level, experiment, folder)
                if stop := early_stop(windows):
                    stopped[planned.name] = stop
                elif runs + 1 in counts and needs_another_pair(windows):
                    open_[planned.name] = runs + 1
    return EarlyLooks([], stopped)


def _runs_at_a_look(analysis: Analysis) -> range:
    """List the runs an arm that an early look may test. One pair has few points there, so it may add more."""
    return range(
        analysis.replicates,
        1 + (analysis.max_replicates if analysis.replicates == 1 else analysis.replicates),
    )


def _compare_so_far(
    planned: PlannedComparison,
    replicates: int,
    look: EarlyLook,
    level: float,
    experiment: Experiment,
    folder: ExperimentFolder,
) -> list[Comparison]:
    """Compare the runs over each window of a look. The windows share `level`."""
    analysis, first = planned.analysis, planned.baseline[0]
    runs, step = list(planned.runs(replicates)), look.step(first)
    reuse.check_alike(planned.name, runs, experiment, folder)
    matching.check_fingerprints(planned.name, runs, folder, until=step)

    def curve(run: RunSpec) -> Run:
        return named_as_planned(build_run(read_run_folder(folder.run(run.id), until=step), LOSS), run)

    baseline, candidate = (
        list(map(curve, arm[:replicates])) for arm in (planned.baseline, planned.candidate)
    )
    windows = early_windows(first.first_step, step, is_first=look == min(analysis.early_looks))
    others = analysis.metrics[1:]
    notes = [f"An early look judges the loss alone, so {' and '.join(others)} got no verdict."] * bool(others)
    # With no floor: one is for the declared window, and says nothing of the noise here.
    compared = (
        measured(
            baseline,
            candidate,
            name=planned.name,
            window=window,
            margin_pct=analysis.margin_pct,
            paired=first.varied == "seed",
            varied=first.varied,
            interleaved=len({folder.run(run.id).manifest().launched_at for run in runs}) == 1,
            early_look=EarlyStop(step=step, last_step=first.last_step, level=level / len(windows)),
        )
        for window in windows
    )
    return [dataclasses.replace(window, notes=[*window.notes, *notes]) for window in compared]
