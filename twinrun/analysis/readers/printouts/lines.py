"""The numbers of one kind of printed line, by column."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twinrun.analysis.curves.run import Floats, Kind, kind_of
from twinrun.analysis.readers import names
from twinrun.analysis.readers.printouts.line_layout import STEP, LineLayout

PLACE = "#place"
"""The column that orders all lines of a log."""
_SHOWN = 200


@dataclass(eq=False)
class Lines:
    """The lines that name the same things in the same words, in the order of writing."""

    layout: LineLayout
    example: str
    columns: dict[str, Floats]
    abbreviated: set[str] = field(default_factory=set)
    """The names whose numbers are written like `85.8G`."""
    step_word: str | None = None

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def __len__(self) -> int:
        return self.columns[PLACE].size

    @property
    def has_step(self) -> bool:
        return STEP in self.columns

    @property
    def is_dict(self) -> bool:
        """Whether the loss is a member of a printed dict, as Hugging Face's is."""
        return "{'" in self.example and self.layout.wording.rstrip("'").endswith("':")

    @property
    def shown(self) -> str:
        return self.example[:_SHOWN]

    def losses(self, kind: Kind | None = None) -> list[str]:
        return [
            name
            for name in self.columns
            if is_loss(name) and kind in (None, kind_of(name)) and not names.is_side_loss(name)
        ]

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return dataclasses.replace(
            self, columns={name: column[rows] for name, column in self.columns.items()}
        )

    def at(self, places: Floats) -> Self:
        """Return those of the lines that stand at these places."""
        return self.take(np.isin(self[PLACE], places))

    def without(self, *dropped: str) -> Self:
        kept = {name: column for name, column in self.columns.items() if name not in dropped}
        return dataclasses.replace(self, columns=kept)

    def is_in_turn_with(self, other: "Lines") -> bool:
        return bool(self[PLACE][0] < other[PLACE][-1] and other[PLACE][0] < self[PLACE][-1])


def merged(kinds: Iterable[Lines], *wanted: str) -> list[Floats]:
    """Return the places of several kinds' lines and these columns, in order. A missing column is all 0."""
    parts = [
        [lines[name] if name in lines.columns else np.zeros(len(lines)) for name in (PLACE, *wanted)]
        for lines in kinds
    ] or [[np.empty(0)] * (len(wanted) + 1)]
    if len(parts) == 1:
        return parts[0]
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return [column[order] for column in columns]


def latest(places: Floats, at: Floats) -> NDArray[np.intp]:
    """Index the last of `places` at or before each of `at`, or the first where there is none."""
    return (places.searchsorted(at, "right") - 1).clip(min=0)


def is_loss(name: str) -> bool:
    return kind_of(name) != "other"
