"""The short jobs that come before the runs.

On GPUs, a `preflight` job for each arm first judges its flags and packages there, with one process.

Under GTP or pipelines, one seed gives each layout of a script other weights. So an `init` job saves the
baseline's, and builds the index cache of the data. A `check` job for each arm then loads them and saves them
again, and the fingerprints of what the arms saved must agree. On a cluster, a `smoke` job can then try
each arm.
"""

import dataclasses
from collections.abc import Iterable

from twinrun.formats.spec import RunSpec
from twinrun.frameworks.megatron.arms.inputs import DATASET_FLAGS, FILE_FLAGS


def preflight_job(run: RunSpec) -> RunSpec:
    """One for all of an arm's runs."""
    flags = {name: value for name, value in run.flags.items() if name != "seed"}
    return dataclasses.replace(run, purpose="preflight", flags=flags, replicate=0, init=None, nudged=False)


def init_job(baseline: RunSpec) -> RunSpec:
    return dataclasses.replace(baseline, purpose="init", replicate=0, init=None, branch=None, first_step=0)


def check_job(run: RunSpec) -> RunSpec:
    return dataclasses.replace(run, purpose="check", replicate=0)


def smoke_jobs(arms: Iterable[RunSpec], steps: int) -> list[RunSpec]:
    """Each arm's first run, cut short with its schedule kept. None for 0 steps."""

    def cut_short(run: RunSpec) -> RunSpec:
        last_step = min(run.first_step + steps, run.last_step)
        flags = {**run.flags, "exit-interval": last_step}
        return dataclasses.replace(run, purpose="smoke", flags=flags, last_step=last_step)

    return [cut_short(run) for run in arms if steps]


def stages(baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
    """The jobs that must end before this pair of runs starts, stage by stage."""
    preflights = [preflight_job(run) for run in (baseline, candidate) if run.device == "cuda"]
    if baseline.trainer == "builtin":
        return [preflights, [], []]
    builds_cache = any(flag in baseline.flags for flag in (*DATASET_FLAGS, *FILE_FLAGS))
    first = [init_job(baseline)] if baseline.init or builds_cache else []
    return [preflights, first, [check_job(baseline), check_job(candidate)]]
