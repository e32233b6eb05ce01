"""A stored run's curve, as its experiment judges it."""

import dataclasses
import math

import numpy as np

from twinrun.analysis.curves.run import Run
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.configs import metrics
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.spec import RunSpec

BITS_PER_BYTE = "validation bits per byte"

# An ablation's arms are meant to differ in their model or their data, so only these are held to each other.
_STILL_MATCHED = ("seed", "twinrun.varied", "twinrun.ranks")


def as_logged(metric: str) -> str:
    return LOSS if metric == metrics.LOSS else metric


def curve_of(log: Log, metric: str) -> Run:
    """Build a declared metric's curve. A run that diverged before its first evaluation has a NaN there."""
    if metric == metrics.VALIDATION_LOSS and metric not in log.series:
        training = build_run(log, LOSS)
        if not np.isfinite(training.values).all():
            return dataclasses.replace(training, metric=metric, kind="validation_loss", sampling=None)
    return build_run(log, as_logged(metric))


def as_held_out(curve: Run, run: RunSpec) -> Run:
    """Free an ablation's curve from the checks of matched arms, and give it in bits per byte if need be."""
    if not run.held_out:
        return curve
    settings = {name: value for name, value in curve.settings.items() if name in _STILL_MATCHED}
    curve = dataclasses.replace(curve, settings=settings)
    if not run.held_out.bytes_per_token or curve.kind != "validation_loss":
        return curve
    factor = 1 / (run.held_out.bytes_per_token * math.log(2))
    return dataclasses.replace(
        curve,
        metric=BITS_PER_BYTE,
        values=curve.values * factor,
        resolution=curve.resolution and curve.resolution * factor,
    )
