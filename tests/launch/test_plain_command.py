"""The command and the environment that a rank on a GPU gets from a local launch."""

import sys

import pytest
from plain_command import Bench

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.launch.local.cluster import LocalCluster
from twinrun.launch.plan.planner import plan
from twinrun.launch.protocol import Request
from twinrun.processes.programs import Command
from twinrun.processes.workers import Workers


def test_a_variable_that_an_arm_unsets_is_neither_inherited_nor_given_a_default(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    bench = Bench(tmp_path)
    before = bench.plan()[0].runs()
    bench.overrides = ["+arm.env.NCCL_ALGO=null", "+arm.env.CUDA_DEVICE_MAX_CONNECTIONS=null"]
    experiment = bench.plan()[0]
    runs = experiment.runs()
    assert [old.id == new.id for old, new in zip(before, runs, strict=True)] == [True, False]
    assert ["NCCL_ALGO" in experiment.inheritance.variables_of(run) for run in runs] == [True, False]

    code = "import os; print(os.getenv('NCCL_ALGO'), os.getenv('CUDA_DEVICE_MAX_CONNECTIONS'))"
    with Workers() as workers:
        for run in runs:
            workers.start(run, Command([sys.executable, "-c", code]), log=tmp_path / "log").result(60)
    assert (tmp_path / "log").read_text() == "Tree 1\nNone None\n"


def test_unsetting_a_gpus_variable_cannot_be_tested_on_a_cpu():
    with pytest.raises(InputError, match="The arms differ in NCCL_ALGO"):
        plan(compose(["arm=tp1", "+arm.env.NCCL_ALGO=null"]), [])


def test_a_dry_run_shows_a_stale_run_as_one_to_train_with_all_its_variables(tmp_path):
    bench = Bench(tmp_path)
    run = bench.attempt().run

    def shown(**options):
        experiment, folder = bench.plan()
        config = compose(["dry_run=true"]).shared
        cluster = LocalCluster(Request(config=config, experiment=experiment, folder=folder, **options))
        (found,) = (command for command in cluster.dry_run().commands if f"({run.id})" in command.title)
        return f"{found.title.partition('): ')[2]} {found.command}"

    assert shown().startswith("finished")
    assert shown(stale={run.id}).startswith("1 GPU")
    assert f"{run.id}/.notes-001-" in shown(stale={run.id})


SAVER = """
import multiprocessing, subprocess, time

def save(is_ready):
    is_ready.set()
    time.sleep(60)

if __name__ == "__main__":
    spawning = multiprocessing.get_context("spawn")
    saver = spawning.Process(target=save, args=[is_ready := spawning.Event()])
    saver.start(), is_ready.wait()
    subprocess.run(f"kill {saver.pid}", shell=True), saver.join(1)
    print("after the notice:", saver.is_alive())
    saver.terminate(), saver.join(30)
    print("after its rank's word:", saver.is_alive())
"""


@pytest.mark.parametrize("saves", [True, False])
def test_the_background_saver_outlives_a_notice_only_if_its_rank_then_saves(tmp_path, saves):
    bench = Bench(tmp_path)
    bench.write("scripts/train.py", SAVER)
    bench.overrides = [f"+flags.exit-signal-handler={saves}"]
    assert bench.attempt().log.read_text() == f"after the notice: {saves}\nafter its rank's word: False\n"
