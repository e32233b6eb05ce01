"""Runs whose deltas and noise are known exactly."""

import dataclasses
import math

import numpy as np

from twinrun import Run
from twinrun.analysis.comparing.result import result_of
from twinrun.formats import stored_files

STEPS = np.arange(1.0, 1001)
SD = 2e-4


def curve(steps):
    return 2 + 8 * np.maximum(steps, 1) ** -0.35


def run(name, offset=0.0, *, steps=STEPS, metric="loss", **fields):
    """A power law, with `offset` added to its logarithm."""
    steps = np.asarray(steps, dtype=float)
    plain = Run.from_arrays(steps, curve(steps) * np.exp(offset), name=name, metric=metric)
    return dataclasses.replace(plain, **fields)


def arm(prefix, offset=0.0, *, runs=3, sd=SD, **fields):
    """Runs whose offsets have exactly this mean and sd. Another prefix gives other runs."""
    noise = np.random.default_rng(list(prefix.encode())).normal(size=runs)
    noise = (noise - noise.mean()) / noise.std(ddof=1) if runs > 1 else np.zeros(1)
    return [run(f"{prefix}{i}", offset + sd * draw, **fields) for i, draw in enumerate(noise)]


def pct(change):
    return math.log1p(change / 100)


def changed(runs, **fields):
    return [dataclasses.replace(replicate, **fields) for replicate in runs]


def edited(original, where, value):
    values = original.values.copy()
    values[where] = value
    return dataclasses.replace(original, values=values)


def shortened(original, points):
    return dataclasses.replace(original, steps=original.steps[:points], values=original.values[:points])


def with_guard(runs, levels, name="grad_norm"):
    return [
        dataclasses.replace(replicate, guards={name: np.full(replicate.steps.size, float(level))})
        for replicate, level in zip(runs, levels, strict=True)
    ]


def warned(result, words):
    return any(words in warning for warning in result.warnings)


def as_json(comparison):
    return stored_files.as_json(result_of([comparison]).comparisons[0])


def write_csv(folder, runs):
    paths = []
    for replicate in runs:
        columns = {"step": replicate.steps, replicate.metric: replicate.values, **replicate.guards}
        if replicate.tokens is not None:
            columns["tokens"] = replicate.tokens
        path = folder / f"{replicate.name}.csv"
        table = np.transpose(list(columns.values()))
        np.savetxt(path, table, fmt="%.17g", delimiter=",", header=",".join(columns), comments="")
        paths.append(str(path))
    return paths


def rerun(prefix, offset=0.0, *, runs=3, **fields):
    """Runs of a deterministic trainer: one curve, and step times of their own."""
    random = np.random.default_rng(list(prefix.encode()))
    return [
        run(f"{prefix}{i}", offset, step_seconds=1 + random.random(STEPS.size), **fields) for i in range(runs)
    ]


def twin(name, shift=0.0, *, scatter=1e-4, steps=STEPS, **fields):
    """One of the runs that share a first loss and their batches. `shift` grows in over the first tenth."""
    batches = np.random.default_rng(0).normal(0, 0.02, steps.size)
    noise = np.random.default_rng(list(name.encode())).normal(0, scatter, steps.size)
    grown = (10 * np.arange(steps.size) / steps.size).clip(max=1)
    return run(name, batches + grown * (noise + shift), steps=steps, **fields)
