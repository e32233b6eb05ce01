"""Drive the cluster of scripts/private-slurm from a test."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/private-slurm"
PATIENCE_SECONDS = 480

ON_SLURM = ("cluster=slurm", "cluster.cpus_per_task=2")
"""The cluster then has room for four ranks at once."""
NEVER_STARTS = "+cluster.sbatch.begin=now+1day"
SMALL = ("optimizer=adam", "+flags.num-layers=1", "+flags.global-batch-size=8", "replicates=1")


@dataclass
class PrivateSlurm:
    folder: Path

    def __call__(self, *words):
        """Run a command on the cluster's login node, and return what it prints."""
        command = [SCRIPT, "enter", self.folder, "PATH=/usr/bin:/bin", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    def queue(self):
        """The state of each job in the queue, by its id."""
        return dict(line.split() for line in self("squeue", "--noheader", "--format=%i %T").splitlines())

    def job(self, job_id):
        words = self("scontrol", "--oneliner", "show", "job", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def drain(self):
        until(lambda: not self.queue(), "the queue to empty")


def until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.5)
    return value


def curves(launched):
    """Each run's steps and losses, by its id."""
    return {run.path.name: [(row["step"], row["loss"]) for row in run.metrics()] for run in launched.runs()}
