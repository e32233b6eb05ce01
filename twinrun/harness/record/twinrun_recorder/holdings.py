"""What an optimizer of plain PyTorch trains on this rank: whole tensors and DTensors."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .models import models, named_parameters
from .shards import Shard, UnplacedError, shard_of

_FUSED_QKV = re.compile(r"(^|\.)((c_attn|w?qkv|qkv_proj)\.|in_proj_)(weight|bias)$")


class Located(NamedTuple):
    """Local values of the parameter `name`, or of its gradient. None stands for zeros."""

    name: str
    values: torch.Tensor | None
    place: Shard
    factor: float = 1.0


@dataclass(frozen=True)
class Holding:
    name: str
    parameter: torch.Tensor

    def weights(self) -> Located:
        return self._located(self.parameter)

    def gradient(self) -> Located:
        gradient = self.parameter.grad
        return self.weights()._replace(values=None) if gradient is None else self._located(gradient)

    def _located(self, tensor: torch.Tensor) -> Located:
        try:
            place, factor = shard_of(tensor)
        except UnplacedError as error:
            raise UnplacedError(f"{self.name}: {error}") from None
        rows, *columns = place.shape
        if _FUSED_QKV.search(self.name) and rows % 3 == 0 and columns in ([], [rows // 3]):
            place = dataclasses.replace(place, blocks=tuple((block, rows // 3) for block in "qkv"))
        return Located(self.name, tensor, place, factor)


class Holdings:
    """Gives each trained tensor one name, which no other on this rank has."""

    def __init__(self, called: Callable[[], list[torch.nn.Module]]) -> None:
        self._called = called
        self._known: dict[int, Holding] = {}

    def of(self, parameters: Iterable[torch.Tensor]) -> list[Holding]:
        wanted = {id(each): each for each in parameters if each.requires_grad}
        if wanted.keys() - self._known.keys():
            self._find(wanted)
        return [holding for key, holding in self._known.items() if key in wanted]

    def _find(self, wanted: dict[int, torch.Tensor]) -> None:
        for model in models(self._called()):
            named = list(named_parameters(model))
            if any(id(each) in wanted and id(each) not in self._known for _, each in named):
                self._add(named, type(model).__name__)
        loose = [each for key, each in wanted.items() if key not in self._known]
        for each in loose:
            shard_of(each)
            if self._called() and not isinstance(each, torch.nn.Parameter):
                raise UnplacedError(
                    f"a tensor of shape {list(each.shape)}: the optimizer steps on it, and no module has it, "
                    "as with DeepSpeed's or a script's own master weights"
                )
        first = len(self._known)
        self._add([(f"parameter.{first + index}", each) for index, each in enumerate(loose)], "loose")

    def _add(self, named: list[tuple[str, Any]], kind: str) -> None:
        taken = {holding.name for holding in self._known.values()}
        new = [(name, each) for name, each in named if id(each) not in self._known]
        prefix, count = "", 1
        while any(f"{prefix}{name}" in taken for name, _ in new):
            count += 1
            prefix = f"{kind}({count})."
        for name, each in new:
            self._known.setdefault(id(each), Holding(f"{prefix}{name}", each))
