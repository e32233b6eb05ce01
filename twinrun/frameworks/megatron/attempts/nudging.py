"""Where reruns would be bitwise equal, start each run from its own nudged copy of the shared init."""

import dataclasses
import shutil

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.arms import parallelism
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.frameworks.megatron.attempts.commands import init_of
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers, started

_CAVEAT = (
    "Reruns would be bitwise equal under these settings, so each run's init was nudged as rounding would: "
    "one weight in 16 moved by its last bit."
)
_DROPOUT = ("attention-dropout", "hidden-dropout")
_COPY_SECONDS = 3600


def nudged(baseline: RunSpec, candidate: RunSpec) -> tuple[RunSpec, RunSpec]:
    differing = {
        name
        for name in baseline.flags | candidate.flags
        if baseline.flags.get(name) != candidate.flags.get(name)
    }
    draws_other_masks = "micro-batch-size" in differing or any(map(parallelism.goes_with_any, differing))
    has_dropout = any(
        float(str(run.flags.get(name, 1))) for run in (baseline, candidate) for name in _DROPOUT
    )
    if has_dropout and (draws_other_masks or baseline.world_size != candidate.world_size):
        raise InputError(
            "Each layout draws its own dropout masks, and with vary=rounding all its runs share them, so the "
            "masks would pass for a difference between the arms. Use vary=seed, or add "
            "+flags.attention-dropout=0 +flags.hidden-dropout=0."
        )
    baseline, candidate = (
        dataclasses.replace(run, nudged=True, caveats=[*run.caveats, _CAVEAT])
        for run in (baseline, candidate)
    )
    return baseline, candidate


def prepare(run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
    """Make the run's copy of the init, unless it has a checkpoint of its own to go on from."""
    if not (run.nudged and run.takes_steps and run.init):
        return
    discard(run, folder)
    if checkpoints.saved_step(folder.run(run.id).checkpoints) is None:
        copying = call(
            harness.nudge.nudged_copy,
            init=str(folder.run(run.init).checkpoints),
            copy=str(init_of(run, folder)),
            seed=int(run.id.rpartition("-")[2], 16),
        )
        with started(workers) as ready:
            ready.start_without_a_gpu(run, copying).result(_COPY_SECONDS)


def discard(run: RunSpec, folder: ExperimentFolder) -> None:
    if run.nudged and run.takes_steps:
        shutil.rmtree(init_of(run, folder), ignore_errors=True)
