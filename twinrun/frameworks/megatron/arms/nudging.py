"""Where reruns would be bitwise equal, have the recorder nudge the shared init in each run."""

import dataclasses

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.megatron.arms import parallelism

_CAVEAT = (
    "Reruns would be bitwise equal under these settings, so each run's init was nudged as rounding would: "
    "one weight in 16 moved by its last bit."
)
_DROPOUT = ("attention-dropout", "hidden-dropout")


def nudged(baseline: RunSpec, candidate: RunSpec) -> tuple[RunSpec, RunSpec]:
    """Mark both runs to start from a nudged init, with the caveat that says so."""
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
