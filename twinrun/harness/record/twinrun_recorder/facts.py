"""Read an optimizer's settings at each step, and keep what has changed since the last."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .shards import local

# Those that decide an update. A group also holds a schedule's own notes, and switches between kernels.
_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize")


@dataclass
class OptimizerFacts:
    """Follows one optimizer, or all that a script makes in turn for the same parameters."""

    number: int
    steps: int = 0
    iterations: int = 0
    """The steps, and those that a scaler skipped."""
    names: set[str] = field(default_factory=set)
    _layout: object = None
    _settings: list[dict[str, float]] = field(default_factory=list)

    def changes(self, optimizer: Any, settings: list[dict[str, float]]) -> dict[str, Any]:
        """Return what `Fact` of `twinrun/formats/facts.py` says of the optimizer, where that is new."""
        groups, found = optimizer.groups(), {}
        layout = [(id(group["params"][0]), len(group["params"])) for group in groups], kinds(optimizer)
        if layout != self._layout:
            optimizer.models()
            members = [optimizer.names(group) for group in groups]
            found = {"kinds": kinds(optimizer), "members": members}
            self.names = {name for names in members for name in names}
            self._layout, self._settings = layout, [{} for _ in groups]
        changed = [
            {key: value for key, value in new.items() if old.get(key) != value}
            for old, new in zip(self._settings, settings)  # noqa: B905
        ]
        self._settings = settings
        return {**found, "groups": changed} if any(changed) else found


def kinds(optimizer: Any) -> list[str]:
    return sorted({type(inner).__name__ for inner in optimizer.inner()})


def settings_of(group: Mapping[str, Any]) -> dict[str, float]:
    found = {}
    for key in _SETTINGS:
        value = group.get(key)
        parts = enumerate(value, 1) if isinstance(value, (tuple, list)) else [("", value)]
        for index, part in parts:
            if isinstance(part, (int, float, torch.Tensor)) and math.isfinite(number := float(part)):
                found[f"{key.removesuffix('s')}{index}" if index else key] = number
    return found


def step_count(optimizer: Any) -> int | None:
    """Return the number of steps that the optimizer itself has counted, which a checkpoint restores."""
    for inner in optimizer.inner():
        for group in inner.param_groups:
            first = inner.state.get(group["params"][0], {}) if group["params"] else {}
            count = first.get("step", group.get("step")) if first else None
            if isinstance(count, (int, float, torch.Tensor)):
                return int(local(count) if isinstance(count, torch.Tensor) else count)
    return None
