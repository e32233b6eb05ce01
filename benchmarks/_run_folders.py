"""Run folders with made-up curves, for sizes that would take days to train here."""

import json
import random
import time
from pathlib import Path

from twinrun.formats.store import FINGERPRINTS, ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.runs import folders

# As many as Megatron resolves.
SETTINGS = {f"setting_{number}": "False" for number in range(1000)}


def record_runs(experiment: Experiment, folder: ExperimentFolder, *, finished: bool) -> None:
    noise = random.Random(0)
    for run in experiment.runs():
        folders.create(run, stored := folder.run(run.id), SETTINGS, experiment.launched_at)
        with stored.recorder(stored.begin_attempt()) as record:
            for step in range(1, run.last_step + 1):
                loss = (2 + 1 / step) * noise.gauss(1, 1e-3)
                record(
                    {"step": step, "loss": loss, "tokens": 512 * step, "grad_norm": 1, "step_seconds": 0.1}
                )
        if finished:
            stored.update(state="finished", fingerprints=dict.fromkeys(FINGERPRINTS, "0"))


def seconds_to_parse(out: Path) -> float:
    """The peer: Python's json on every manifest and every row, and nothing else."""
    started = time.perf_counter()
    for path in out.glob("runs/*/*.json*"):
        for text in path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]:
            json.loads(text)
    return time.perf_counter() - started
