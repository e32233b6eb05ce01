"""Both arms of a comparison on one grid, with the runs that count."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from twinrun.analysis.comparing.comparison import Comparison
from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.curves.scaled import Curves
from twinrun.analysis.stats.estimate import Noise


@dataclass(frozen=True)
class Arms:
    """Both arms on one grid. The baseline's rows come first."""

    declared: Comparison
    curves: Curves
    labels: list[int]
    """For each run, the first row whose curve equals it."""
    rows: list[list[int]]
    """For each arm, the rows that count: those that repeat no other."""

    @property
    def split(self) -> int:
        return len(self.declared.baseline)

    @property
    def given(self) -> tuple[Sequence[Run], Sequence[Run]]:
        return self.declared.runs[: self.split], self.declared.runs[self.split :]

    @property
    def counted(self) -> list[list[Run]]:
        return [[self.declared.runs[row] for row in rows] for rows in self.rows]

    @cached_property
    def values(self) -> list[Floats]:
        """For each arm, (counted runs, points). A view where possible: a copy would double the memory."""
        values = self.curves.values
        return [
            values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else values[rows]
            for rows in self.rows
        ]

    @cached_property
    def delta(self) -> Floats:
        return self.values[1].mean(axis=0) - self.values[0].mean(axis=0)

    @property
    def are_equal(self) -> bool:
        ours, theirs = self.labels[: self.split], self.labels[self.split :]
        return ours == theirs if self.declared.paired else set(ours) == set(theirs)

    @property
    def floors(self) -> dict[str, Noise]:
        return dict(self.declared.floor.noise) if self.declared.floor else {}
