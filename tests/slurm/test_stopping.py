"""Ranks that stop, or hang, while SLURM still counts their job as running."""

import shutil
from importlib.resources import files

import pytest
from private_slurm import SMALL, until

from twinrun.launch.slurm.records import Usage

pytestmark = pytest.mark.slurm

# The candidate's batch doubles after step 2. It awaits SIGTERM before step 4, and hangs before step 6.
TROUBLED = """import pathlib, sys, time
from megatron.training import global_vars, training
del sys.argv[(at := sys.argv.index("--global-batch-size")) : at + 2]
sys.argv += ["--step-batch-size-schedule", "0:8 128:16"]
folder, step = pathlib.Path({folder!r}), training.train_step
def troubled(*given, iteration, **more):
    if global_vars.get_args().adam_beta2 == 0.99 and iteration in (3, 5):
        if not (mark := folder / f"before-{{iteration + 1}}").exists():
            mark.touch()
            while not global_vars.get_signal_handler()._signal_received:
                time.sleep(0.2)
    return step(*given, iteration=iteration, **more)
training.train_step = troubled
"""


def test_a_run_outlasts_a_change_of_batch_size_a_grace_time_and_a_hang(slurm, launch, in_ranks, tmp_path):
    in_ranks("rank_probes:write_indexed_dataset", prefix=str(tmp_path / "corpus"))
    ours = files("twinrun") / "harness/megatron/scripts/pretrain_gpt.py"
    (tmp_path / "train.py").write_text(TROUBLED.format(folder=str(tmp_path)) + ours.read_text())
    job = (
        *(*SMALL, "arm=tp1", "steps=6", "trainer=megatron", f"trainer.script={tmp_path}/train.py"),
        *("+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256", "+flags.exit-signal-handler=true"),
        *(f"+flags.data-path={tmp_path}/corpus", "+flags.split='100,0,0'", "+arm.flags.adam-beta2=0.99"),
    )
    # Locally first, which leaves only the candidate's run for SLURM.
    marks = [tmp_path / "before-4", tmp_path / "before-6"]
    for mark in marks:
        mark.touch()
    (candidate,) = launch(*job).runs("tp1-changed")
    unbroken = [row["loss"] for row in candidate.metrics()]
    shutil.rmtree(candidate.path)
    for mark in marks:
        mark.unlink()

    cluster = (
        "cluster=slurm",
        "cluster.partition=graceful",
        "cluster.max_restarts=2",
        "cluster.stall_minutes=1",
    )
    launched = launch(*job, *cluster, "device=cpu", "cluster.gpus_per_node=2", "+cluster.sbatch.gres=gpu:1")
    assert launched.status == 0, launched.stderr
    until(marks[0].exists, "the rank to wait")
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--ntasks=2", "--cpus-per-task=4", "--wrap=true")
    slurm.drain()

    assert [candidate.last_step(attempt) for attempt in candidate.attempts()] == [2, 4, 5, 6]
    assert [(usage.was_planned, usage.has_crashed) for usage in Usage.of(candidate)[:3]] == [
        (True, False),
        (False, False),
        (False, True),
    ]
    assert slurm.job(Usage.of(candidate)[0].job_id)["Restarts"] == "2"
    assert [row["loss"] for row in candidate.metrics()] == unbroken
    assert launched.comparison["delta_pct"] is not None
