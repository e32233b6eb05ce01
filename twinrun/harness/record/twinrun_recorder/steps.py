"""Sketch one step of one optimizer of plain PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .holdings import Holding
from .writer import Sketched, Writer


class Step:
    """Made as the optimizer's `step` begins."""

    def __init__(self, writer: Writer, optimizer: Any, holdings: Sequence[Holding]) -> None:
        self._writer, self._optimizer, self._holdings = writer, optimizer, holdings
        self._before = writer.sketched(each.weights() for each in holdings)
        self._gradients: list[Sketched] = []

    def see_gradients(self) -> None:
        if self._gradients:
            return
        self._gradients = self._writer.sketched(each.gradient() for each in self._holdings)
        # A fused optimizer is handed gradients that still have the loss scale in them.
        if (scale := getattr(self._optimizer, "grad_scale", None)) is not None:
            self._gradients = [each._replace(numbers=each.numbers / float(scale)) for each in self._gradients]

    def sections(self, unclipped: Mapping[str, Sketched]) -> dict[str, list[Sketched]]:
        after = self._writer.sketched(each.weights() for each in self._holdings)
        is_clipped = any(each.name in unclipped for each in self._gradients)
        return {
            "weights": self._before,
            "gradient": [unclipped.get(each.name, each) for each in self._gradients],
            "clip": self._gradients if is_clipped else [],
            "update": moved(self._before, after),
        }

    def facts(self) -> dict[str, Any]:
        inner = getattr(self._optimizer, "optimizers", None) or [self._optimizer]
        return {"optimizers": sorted({type(each).__name__ for each in inner})}


def moved(before: Sequence[Sketched], after: Sequence[Sketched]) -> list[Sketched]:
    """Sketches are linear, so an update needs no copy of the weights."""
    return [new._replace(numbers=new.numbers - before[index].numbers) for index, new in enumerate(after)]
