"""Printed logs of sound runs, and the ways in which a log can be spoilt."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

STEPS = 200
OUT_OF_MEMORY = "Traceback (most recent call last):\ntorch.OutOfMemoryError: CUDA out of memory.\n"


@dataclass(frozen=True)
class Printed:
    rows: tuple[dict, ...]
    ending: str = ""
    planned: bool = False

    def text(self):
        total = f"/{STEPS}" * self.planned
        lines = (
            f"step {row['step']}{total} | "
            + " | ".join(f"{name} {row[name]:.6f}" for name in row if name != "step")
            for row in self.rows
        )
        return "\n".join([*lines, self.ending])

    def each_row(self, change):
        return dataclasses.replace(self, rows=tuple(map(change, self.rows)))


def sound(seed, *, sd=5e-5, timed=False, **fields):
    """A twin of every other seed. `sd` is the offset of the run and its scatter."""
    random, batches = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.02, STEPS + 1)
    offset, rows = random.normal(0, sd), []
    for step in range(1, STEPS + 1):
        level = (2 + 8 * step**-0.35) * math.exp((offset + random.normal(0, 2 * sd)) * (step > 1))
        row = {"step": step, "loss": level * math.exp(batches[step]), "grad_norm": 1 + random.random() / 100}
        rows.append(row | {"step_time": 1 + random.random()} if timed else row)
        if step % 20 == 0:
            rows.append({"step": step, "val_loss": 1.02 * level})
    return Printed(tuple(rows), **fields)


def scaled(factor, *, since=2, metric="loss"):
    def change(row):
        return row | {metric: factor * row[metric]} if metric in row and row["step"] >= since else row

    return lambda log: log.each_row(change)


def cut(last, ending=""):
    return lambda log: dataclasses.replace(
        log, rows=tuple(row for row in log.rows if row["step"] <= last), ending=ending
    )


def stalled(log):
    return log.each_row(lambda row: row | {"loss": 3.2} if "loss" in row and row["step"] > 180 else row)


def rolled_back(log):
    before, after = (
        [row for row in log.rows if keep(row["step"])] for keep in (lambda s: s < 120, lambda s: s > 100)
    )
    return dataclasses.replace(log, rows=(*before, {"step": 120, "loss": math.nan, "grad_norm": 1.0}, *after))


SPOILINGS = {
    "crash": cut(197, OUT_OF_MEMORY),
    "cut": cut(140),
    "stall": stalled,
    "rollback": rolled_back,
    "nan": scaled(math.nan, since=190),
    "nan in validation": scaled(math.nan, since=100, metric="val_loss"),
    "hole": lambda log: dataclasses.replace(
        log, rows=tuple(row for row in log.rows if not 180 < row["step"] < STEPS)
    ),
    "skipped steps": lambda log: log.each_row(
        lambda row: row | {"grad_norm": math.inf} if "loss" in row and row["step"] % 5 in (1, 2) else row
    ),
    "lost guard": scaled(0, since=181, metric="grad_norm"),
}
# These count only against the candidate.
WORSENINGS = {
    "late climb": scaled(1.15, since=181),
    "higher": scaled(1.05),
    "higher validation": scaled(1.05, metric="val_loss"),
    "validation of 0": scaled(0, metric="val_loss"),
    "leaked validation": scaled(0.5, metric="val_loss"),
    "lost validation": lambda log: dataclasses.replace(
        log, rows=tuple(row for row in log.rows if "loss" in row or row["step"] < 70)
    ),
    "exploding guard": scaled(8, metric="grad_norm"),
}
