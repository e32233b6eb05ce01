"""Times planning 1,000 runs for SLURM, and `twinrun status` on them with 100 steps recorded in each.

Megatron's check of the two arms is left out: it takes one import, however many runs there are.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console

from twinrun.cli._slurm import SlurmLaunch
from twinrun.launch import runs
from twinrun.launch.compose import compose
from twinrun.launch.experiment import Experiment
from twinrun.launch.plan import plan
from twinrun.store import ExperimentFolder

OVERRIDES = ["arm=gtp64", "optimizer=muon", "cluster=slurm", "replicates=500", "dry_run=true"]


def plan_runs(out: Path) -> tuple[Experiment, ExperimentFolder]:
    """From the overrides to each run's job script and the stored plan."""
    composed = compose(OVERRIDES)
    experiment = plan(composed, OVERRIDES)
    folder = experiment.folder(out)
    SlurmLaunch(composed.shared, experiment, folder).print_scripts(Console(file=io.StringIO()))
    return experiment.declare(folder, anew=True), folder


def record_runs(experiment: Experiment, folder: ExperimentFolder) -> None:
    settings = {f"setting_{number}": "False" for number in range(1000)}
    for run in experiment.runs():
        runs.create(run, stored := folder.run(run.id), settings, experiment.launched_at)
        with stored.recorder(stored.begin_attempt()) as record:
            for step in range(1, run.last_step + 1):
                record({"step": step, "loss": 2 + 1 / step, "grad_norm": 1.0, "step_seconds": 0.1})


def clocks() -> tuple[float, float]:
    """Wall seconds, and CPU seconds with those of child processes."""
    return time.perf_counter(), sum(os.times()[:4])


def report(label: str, started: tuple[float, float]) -> None:
    wall, cpu = (now - before for now, before in zip(clocks(), started, strict=True))
    print(f"{label}: {wall:.1f} s, {cpu:.1f} s of CPU")


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        started = clocks()
        experiment, folder = plan_runs(Path(out))
        report(f"plan {len(experiment.runs()):,} runs", started)
        record_runs(experiment, folder)

        started = clocks()
        command = [sys.executable, "-m", "twinrun", "status", str(folder.path)]
        listed = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stdout
        report(f"list {listed.count('100/100'):,} runs", started)


if __name__ == "__main__":
    main()
