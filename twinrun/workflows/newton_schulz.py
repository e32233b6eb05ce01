"""Measure Megatron's Muon on test matrices."""

import math
from collections.abc import Sequence
from typing import Any

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.newton_schulz import Amplification, NewtonSchulz, Precision
from twinrun.frameworks.trainers import trainer_named
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers, started

_MOST_VALUES = 50_000_000
_MOST_STEPS = 100
_CONDITIONS = (1e1, 1e3, 1e6)
_CHANGE = 1e-7
_MEASURE_SECONDS = 6 * 3600


def newton_schulz(
    *,
    rows: Sequence[int],
    columns: int,
    precision: Precision,
    steps: int,
    coefficients: str,
    condition: float,
    workers: Workers | None = None,
) -> NewtonSchulz:
    if min(*rows, columns) < 1 or sum(rows) * columns > _MOST_VALUES:
        raise InputError(f"--rows and --columns must be 1 or more, and make at most {_MOST_VALUES:,} values.")
    if not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"--steps must be between 1 and {_MOST_STEPS}.")
    if not 1 <= condition < math.inf:
        raise InputError("--condition must be a finite number of 1 or more.")
    asked: dict[str, Any] = {
        "rows": list(rows),
        "columns": columns,
        "precision": precision,
        "options": {
            "num_ns_steps": steps,
            "coefficient_type": coefficients,
            "scale_mode": "spectral",
            "extra_scale_factor": 0.2,
        },
        "condition": condition,
        "change": _CHANGE,
    }
    config = compose([]).shared
    default = trainer_named(config.trainer.name).arms(config)[0].baseline
    with started(workers) as running:
        task = running.start(
            default, call(harness.megatron.newton_schulz.measure, **asked, conditions=list(_CONDITIONS))
        )
        measured = task.result(_MEASURE_SECONDS)
    return NewtonSchulz(
        code=default.code.name,
        test_matrix="random singular vectors and log-spaced singular values",
        **asked,
        split_against_whole=measured["split_against_whole"],
        amplification=[Amplification(**fields) for fields in measured["amplification"]],
    )
