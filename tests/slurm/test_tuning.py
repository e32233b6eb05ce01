"""Tuning and judging follow each other on SLURM, with nobody there."""

import shutil
import sys
from pathlib import Path

import pytest
from private_slurm import until

pytestmark = pytest.mark.slurm


def test_a_tuned_comparison_ends_from_one_submission_and_resumes_without_training_twice(
    slurm, launch, twinrun
):
    shutil.copy(Path(__file__).parents[1] / "formula_trainer.py", "train.py")
    asked = (
        f"trainer.command={sys.executable} train.py --seed {{seed}} --steps {{steps}} --lr {{lr}}",
        *("trainer=command", "steps=8", "ablation=true", "+arm.args=[--worth,2]", "replicates=2"),
        *("+tune.lr=[0.0025,0.01]", "tune_beyond=1", "cluster=slurm", "budget.max_nodes=2"),
    )
    first = launch(*asked)
    assert first.status == 0 and "Tuning: 4 jobs submitted" in first.stderr
    until(lambda: any(run.manifest().state == "finished" for run in first.runs()), "a tuning run to end")
    (folder,) = first.out.glob("experiments/*")
    twinrun("cancel", folder)
    slurm.drain()
    kept = {run.path.name for run in first.runs() if run.manifest().state == "finished"}
    assert not (folder / "result.json").exists() and "before tuning has ended" in twinrun("status", folder)

    # The grids widen, and the verdict's runs follow, without another command.
    second = launch(*asked)
    slurm.drain()
    assert second.comparison["tuned"] == {"baseline": {"lr": 0.01}, "candidate": {"lr": 0.01}}
    assert second.comparison["verdict"] == "better"
    attempts = {run.path.name: run.attempts() for run in second.runs()}
    assert len(attempts) == 6 + 4 and all(attempts[run_id] == [1] for run_id in kept)
