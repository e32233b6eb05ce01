"""One training's curve: what every reader produces and every statistic consumes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinrun.analysis.curves.rounding import resolution_of
from twinrun.errors import InputError

Floats = NDArray[np.float64]
Kind = Literal["training_loss", "validation_loss", "other"]
Sampling = Literal["single_step", "interval_mean"]
LoggedAxis = Literal["step", "samples", "tokens", "epoch"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """One metric of one run. Every array has one entry for each of `steps`."""

    name: str
    metric: str
    """The metric as the log names it, such as `lm loss`."""
    steps: Floats
    """The log's own x axis, strictly increasing."""
    values: Floats
    """Non-finite where the run went non-finite."""
    kind: Kind = "training_loss"
    """Lower is better for the two losses; `other` has no known good direction."""
    axis: LoggedAxis = "step"
    """What `steps` counts. A point at epoch 0 already follows a whole epoch of updates."""
    tokens: Floats | None = None
    samples: Floats | None = None
    guards: Mapping[str, Floats] = field(default_factory=dict)
    """`grad_norm` and `param_norm`, where logged; NaN at the steps that lack one."""
    step_seconds: Floats | None = None
    """Wall time of one step; NaN where it is not logged."""
    sampling: Sampling | None = None
    """Whether a value is one step's or the mean since the point before; None where the log does not say."""
    location: str | None = None
    """Equal for two runs only when they were read from the same place."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The run's arguments, where its log holds them."""
    warnings: tuple[str, ...] = ()
    planned_steps: float | None = None
    """Where on `steps` the run was to end, as in `iteration 30/1000`; None where the log does not say."""
    ended_on_purpose: bool = False
    """Whether the log says that the run ended where it was told to, as at Megatron's `--exit-interval`.

    A signal or a time limit is no such end. A log that merely reaches `planned_steps` need not say so.
    """
    crashed: bool = False
    """Whether an error or a kill follows the last loss in its log."""
    resumed_at: tuple[float, ...] = ()
    """The first step of each attempt that began at a checkpoint."""
    runs_in_file: int = 1
    """How many runs follow each other in its file. It is 1 if the user chose this one by name."""
    resolution: float | None = None
    """One unit of the last digit that the log wrote, late in the run: 0.01 for `3.28`. None if unrounded."""
    replayed_non_finite: tuple[float, ...] = ()
    """The first step of each stretch that was non-finite and that a restart has replaced in `values`."""
    non_finite_gradient: float | None = None
    """The step from which a non-finite grad norm broke the run, whatever its loss was there."""
    training: "Run | None" = field(default=None, repr=False)
    """The training loss beside another metric. It shows what befell the run between that metric's points."""
    validation: "tuple[Run, ...]" = field(default=(), repr=False)
    """The validation losses that its log holds beside the metric."""

    @property
    def step_unit(self) -> Literal["steps", "epochs"]:
        """What messages call the numbers in `steps`."""
        return "epochs" if self.axis == "epoch" else "steps"

    def part(self, points: slice) -> Self:
        """Keep only these points."""
        columns = ("steps", "values", "tokens", "samples", "step_seconds")
        cut = {name: series[points] for name in columns if (series := getattr(self, name)) is not None}
        return replace(self, guards={name: values[points] for name, values in self.guards.items()}, **cut)

    @classmethod
    def from_arrays(
        cls,
        steps: ArrayLike,
        values: ArrayLike,
        *,
        name: str = "run",
        metric: str = "loss",
        tokens: ArrayLike | None = None,
        grad_norm: ArrayLike | None = None,
    ) -> Self:
        """Build a run from a curve in memory."""
        axis = _column(name, "steps", steps)
        if axis.size == 0:
            raise InputError(f"Run {name!r} has no points.")
        if not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
            raise InputError(f"Run {name!r}: steps must be finite and strictly increasing.")
        curve = _column(name, "values", values, axis.size)
        return cls(
            name=name,
            metric=metric,
            kind=kind_of(metric),
            steps=axis,
            values=curve,
            resolution=resolution_of(curve),
            tokens=None if tokens is None else _column(name, "tokens", tokens, axis.size),
            guards={}
            if grad_norm is None
            else {"grad_norm": _column(name, "grad_norm", grad_norm, axis.size)},
        )


def kind_of(metric: str) -> Kind:
    """Tell a metric's kind from its name."""
    lowered = metric.lower()
    if not re.search(r"loss(?![a-z])|losses|(?<![a-z])(nll|cross.?entropy)(?![a-z])", lowered):
        return "other"
    if re.search(r"scal(e|ing)|(?<![a-z])(ppl|weight|coeff?|time)(?![a-z])", lowered):
        return "other"
    held_out = re.search(r"(?<![a-z])(e?val(?!ue)|test|dev(?![a-z])|held.?out)", lowered)
    return "validation_loss" if held_out else "training_loss"


def _column(run: str, label: str, data: ArrayLike, size: int | None = None) -> Floats:
    try:
        column = np.asarray(data, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Run {run!r}: {label} must be numbers ({error}).") from None
    if column.ndim != 1 or size not in (None, column.size):
        raise InputError(f"Run {run!r}: {label} must be a flat list with one number a step.")
    return column
