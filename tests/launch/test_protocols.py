"""A trainer or a kind of cluster takes one class and one entry in a list. These know nothing of Megatron."""

import contextlib
import random
import sys

import pytest

import twinrun
from twinrun.cli import main
from twinrun.formats.preview import DryRun
from twinrun.formats.spec import RunSpec, Source
from twinrun.frameworks import trainers
from twinrun.frameworks.protocol import ArmPair, Trainer, Watch
from twinrun.launch import clusters
from twinrun.launch.protocol import Cluster, Runner
from twinrun.launch.runs import folders
from twinrun.processes.programs import Command

STEPS = 40
SCRIPT = f"""
import random, sys
level = float(sys.argv[2]) + random.Random(sys.argv[1]).gauss(0, 1e-4)
for step in range(1, {STEPS} + 1):
    print(step, level + 1 / step + random.Random(sys.argv[1] + str(step)).gauss(0, 1e-3))
"""


class PrintedLosses(Watch):
    def __init__(self, stored, attempt):
        self.stored, self.attempt = stored, attempt

    def follow(self):
        return len(self.stored.log(self.attempt).read_text().splitlines())

    def on_exit(self, *, succeeded):
        if succeeded:
            with self.stored.recorder(self.attempt) as record:
                for step, loss in map(str.split, self.stored.log(self.attempt).read_text().splitlines()):
                    record({"step": int(step), "loss": float(loss)})
            self.stored.update(state="finished")


class ToyTrainer(Trainer):
    name = "toy"

    def arms(self, config):
        def first_run(name, arm):
            return RunSpec(
                **{"arm": name, "replicate": 0, "flags": {"seed": 1, "level": arm.flags.get("level", 2)}},
                **{"env": {}, "trainer": self.name, "ranks": "real", "device": "cpu", "world_size": 1},
                **{"varied": "rounding", "pad_for_alignment": None, "versions": {}, "last_step": STEPS},
                code=Source(name="toy 1.0", path="", digest="0"),
            )

        return [ArmPair(first_run("old", config.baseline), first_run("new", config.arm))]

    def program(self, run, folder, attempt, minutes):
        return Command([sys.executable, "-c", SCRIPT, run.id, str(run.flags["level"])])

    def shown(self, run, program):
        return f"toy at level {run.flags['level']}"

    def watch(self, run, folder, attempt, workers):
        return PrintedLosses(folder.run(run.id), attempt)


class Oracle(Runner):
    """Writes each run's losses itself."""

    def train(self, needed):
        for run in needed:
            folders.create(run, stored := self.folder.run(run.id), {}, self.experiment.launched_at)
            noise = random.Random(run.id)
            with stored.recorder(stored.begin_attempt()) as record:
                for step in range(1, STEPS + 1):
                    record({"step": step, "loss": run.flags["level"] + 1 / step + noise.gauss(0, 1e-3)})
            stored.update(state="finished")
        return True


class OracleCluster(Cluster):
    name = "oracle"

    def dry_run(self):
        return DryRun()

    def start(self, start):
        return contextlib.nullcontext(Oracle(start.declare(), self.request.folder))


@pytest.fixture
def toy(monkeypatch, tmp_path):
    monkeypatch.setattr(trainers, "TRAINERS", [*trainers.TRAINERS, ToyTrainer()])
    monkeypatch.setattr(clusters, "CLUSTERS", [*clusters.CLUSTERS, OracleCluster])
    return "trainer.name=toy", "+arm.flags.level=2.1", f"out={tmp_path}"


def test_a_new_trainer_gets_a_dry_run_a_verdict_reports_and_reuse(toy, tmp_path, capsys):
    assert main(["launch", *toy, "dry_run=true"]) == 0
    assert "toy at level 2.1" in capsys.readouterr().out

    (comparison,) = twinrun.run_experiment(*toy).comparisons
    assert (comparison.verdict, comparison.delta_pct) == ("worse", pytest.approx(4.9, abs=0.1))
    assert capsys.readouterr() == ("", "")
    assert list(tmp_path.glob("experiments/*/report.html"))

    assert main(["launch", *toy]) == main(["status", str(tmp_path)]) == 0
    assert "Reusing 6 finished runs" in capsys.readouterr().err


def test_a_new_trainer_is_not_asked_for_a_metric_that_it_lacks(toy):
    with pytest.raises(twinrun.InputError, match="does not record metric=memory"):
        twinrun.run_experiment(*toy, "metric=memory")


def test_a_new_kind_of_cluster_trains_through_the_same_loop(toy, tmp_path):
    (comparison,) = twinrun.run_experiment(*toy, "cluster.name=oracle").comparisons
    assert comparison.verdict == "worse"
    assert {log.read_text() for log in tmp_path.glob("runs/*/attempt-*.log")} == {""}


@pytest.mark.parametrize("key", ["trainer.name", "cluster.name"])
def test_one_that_is_not_listed_is_refused(key):
    with pytest.raises(twinrun.InputError, match=f"{key} must be .* not 'toy'"):
        twinrun.run_experiment(f"{key}=toy")
