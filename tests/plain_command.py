"""Attempts at runs whose script is a few lines of Python, started by the command that a GPU would get."""

import dataclasses
import os
import subprocess
import time

from twinrun.configs.cluster_schema import ClusterConfig
from twinrun.configs.compose import compose
from twinrun.frameworks.megatron.attempts import preparation
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.plan.planner import plan
from twinrun.launch.runs import folders
from twinrun.launch.runs.attempt import begin_attempt

LINE = " iteration {0}/ 3 | consumed samples: {0} | lm loss: 5.0 | loss scale: 1.0 |"
STEP = f"print('{LINE}', flush=True)\n"
ALL_STEPS = "".join(STEP.format(step) for step in (1, 2, 3))
ARMS = ("trainer=megatron", "device=cuda", "arm=tp1", "+arm.flags.adam-beta2=0.9", "replicates=1", "steps=3")


class Bench:
    def __init__(self, folder):
        self.path, self.overrides, self.cluster = folder, [], ClusterConfig()
        for part in ("core", "training"):
            self.write(f"code/megatron/{part}/__init__.py", "")
        self.write("scripts/train.py", ALL_STEPS)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def plan(self):
        places = f"trainer.script={self.path}/scripts/train.py", f"code.path={self.path}/code"
        planned = plan(compose([*ARMS, *places, *self.overrides]), [])
        experiment = dataclasses.replace(planned, inheritance=Inheritance.here(self.cluster))
        return experiment, experiment.folder(self.path / "out")

    def begin(self, arm=1, **options):
        experiment, folder = self.plan()
        run = experiment.runs()[arm]
        for job in (*experiment.preparations()[-1], run):
            folders.create(job, folder.run(job.id), {}, "")
        return begin_attempt(run, folder, inheritance=experiment.inheritance, **options)

    def attempt(self, arm=1, **options):
        """One attempt at an arm's run, followed to its end."""
        _follow(attempt := self.begin(arm, **options), {})
        return attempt


def preflight_error(out, *overrides):
    """Run the candidate's preflight job with the real Megatron. None if it passes."""
    experiment = plan(compose(["device=cuda", "ranks=real", *overrides]), [])
    job, folder = preparation.preflight(experiment.runs()[1]), experiment.folder(out)
    folders.create(job, folder.run(job.id), {}, "")
    attempt = begin_attempt(job, folder, inheritance=experiment.inheritance)
    _follow(attempt, {"RANK": "0", "LOCAL_RANK": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    manifest = attempt.stored.manifest()
    assert (manifest.state == "finished") == (manifest.error is None)
    return manifest.error


def _follow(attempt, variables):
    command, deadline = attempt.command(), time.monotonic() + 120
    env = {**os.environ, **variables, **command.env, "PYTHONDONTWRITEBYTECODE": "1"}
    with attempt.output.new_pipe().open("wb") as pipe:
        rank = subprocess.Popen(command.words, env=env, stdout=pipe, stderr=pipe)
    while rank.poll() is None and not attempt.follow() and time.monotonic() < deadline:
        time.sleep(0.02)
    rank.kill()
    attempt.conclude(f"status {status}" if (status := rank.wait()) else None)
