"""What the runs of a check have cost, and what they would have cost if all had trained to their end."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.check import Training
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.launch.plan.planner import plan
from twinrun.launch.protocol import Request
from twinrun.launch.slurm.records import Usage


class Meter:
    """Reads the run folders before a launch and after it."""

    def __init__(self) -> None:
        self._request: Request | None = None

    def start(self, request: Request) -> None:
        self._request = request
        self._steps_before = {
            run.id: 0 if request.is_redone(run) else _steps_taken(run, request.folder.run(run.id))
            for run in request.experiment.runs()
        }
        self._billed_before = _billed_hours(request, without_the_redone=True)

    def reading(self) -> Training | None:
        """None if no launch was started."""
        if not (request := self._request):
            return None
        experiment, folder = request.experiment, request.folder
        runs = experiment.runs()
        taken = {run.id: _steps_taken(run, folder.run(run.id)) for run in runs}
        trained = {run.id: max(0, taken[run.id] - self._steps_before[run.id]) for run in runs}
        spent = saved = None
        if rates := [_gpu_hours_a_step(run, folder.run(run.id)) for run in runs if run.device == "cuda"]:
            # A run that was never needed would have been as fast as the others.
            usual = statistics.mean([rate for rate in rates if rate] or [0.0])
            pairs = [(run, rate or usual) for run, rate in zip(runs, rates, strict=False)]
            billed = _billed_hours(request) - self._billed_before
            spent = billed or sum(rate * trained[run.id] for run, rate in pairs)
            saved = sum(rate * (_length(run) - trained[run.id]) for run, rate in pairs)
        return Training(
            runs=len(runs),
            steps_planned=sum(map(_length, runs)),
            steps_trained=sum(trained.values()),
            steps_reused=sum(taken[run.id] - trained[run.id] for run in runs),
            gpu_hours=spent,
            gpu_hours_saved=saved,
        )


def untrained(overrides: Sequence[str], config_dir: Path | None) -> Training | None:
    """For a check that ended before its loss. None if the runs cannot be planned, as without their data."""
    composed = compose(overrides, config_dir=config_dir)
    try:
        experiment = plan(composed, overrides)
    except InputError:
        return None
    runs, seconds = experiment.runs(), composed.shared.budget.step_seconds
    gpu_steps = sum(run.processes * _length(run) for run in runs if run.device == "cuda")
    return Training(
        runs=len(runs),
        steps_planned=sum(map(_length, runs)),
        gpu_hours_saved=gpu_steps * seconds / 3600 if gpu_steps and seconds else None,
    )


def _length(run: RunSpec) -> int:
    return run.last_step - run.first_step


def _steps_taken(run: RunSpec, stored: RunFolder) -> int:
    # A command need not log its last step.
    if stored.exists() and stored.manifest().state == "finished":
        return _length(run)
    return min(max(0, stored.last_step() - run.first_step), _length(run))


def _gpu_hours_a_step(run: RunSpec, stored: RunFolder) -> float:
    times = [row["step_seconds"] for row in stored.metrics() if "step_seconds" in row]
    return run.processes * statistics.median(times or [0.0]) / 3600


def _billed_hours(request: Request, *, without_the_redone: bool = False) -> float:
    """What SLURM's jobs held, their start-up included. 0 for a local launch."""
    runs = request.experiment.runs_and_preparations(request.config.cluster.smoke_steps)
    kept = (run for run in runs if not (without_the_redone and request.is_redone(run)))
    return (
        sum(usage.gpus * usage.seconds for run in kept for usage in Usage.of(request.folder.run(run.id)))
        / 3600
    )
