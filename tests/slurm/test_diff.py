"""`diff` by recordings, with its runs as jobs."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from private_slurm import ON_SLURM

from twinrun.cli import main


@pytest.mark.slurm
def test_the_jobs_stop_after_their_recorded_steps_and_the_command_waits_for_the_finding(
    slurm, tmp_path, capsys
):
    shutil.copy(Path(__file__).parents[1] / "little_torch_trainer.py", "train.py")
    Path("text.txt").write_text("It was the best of times, it was the worst of times. " * 50)
    arms = (
        "trainer=command",
        f"trainer.command={sys.executable} train.py --iters 1000000",
        "+arm.args=[--decay,0]",
    )
    assert main(["diff", *arms, *ON_SLURM, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["cause"] == "weight decay"
    assert len(list(tmp_path.glob("outputs/preparations/record-*/attempt-001.usage.json"))) == 2
