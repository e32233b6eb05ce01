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

import submitit
from _run_folders import record_runs, seconds_to_parse
from rich.console import Console

from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.report.preview import print_dry_run
from twinrun.workflows.experiment import planned_launch

OVERRIDES = ["arm=gtp64", "optimizer=muon", "cluster=slurm", "replicates=500", "dry_run=true"]


class BareExecutor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        """Needs no SLURM."""
        return 1


def plan_runs(out: Path) -> tuple[Experiment, ExperimentFolder]:
    """From the overrides to each run's job script and the stored plan."""
    cluster = planned_launch([*OVERRIDES, f"out={out}"])
    print_dry_run(Console(file=io.StringIO()), cluster.dry_run())
    experiment, folder = cluster.request.experiment, cluster.request.folder
    return experiment.declare(folder, anew=True), folder


def write_bare_scripts(out: str, count: int) -> None:
    """The peer: submitit alone, which makes a job script and checks nothing."""
    for number in range(count):
        executor = BareExecutor(out)
        executor.update_parameters(job_name=f"run-{number}", time=60)
        executor._make_submission_file_text("python train.py", "")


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
        started = clocks()
        write_bare_scripts(out, len(experiment.runs()))
        report("  peer: submitit's job scripts alone", started)
        record_runs(experiment, folder, finished=False)

        started = clocks()
        command = [sys.executable, "-m", "twinrun", "status", str(folder.path)]
        listed = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stdout
        report(f"list {listed.count('100/100'):,} runs", started)
        print(f"  peer: parsing their JSON alone: {seconds_to_parse(Path(out)):.1f} s")


if __name__ == "__main__":
    main()
