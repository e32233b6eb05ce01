"""Narrow down the first commit that differs, in a history that may have merges and broken commits."""

import math
from collections.abc import Mapping, Sequence

from twinrun.formats.bisection import Side

_SPARE_TRIALS = 3


class CommitSearch:
    """A set of commits is an integer with one bit for each."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        """Take the commits after the good one, oldest first. The last is known to differ."""
        self._places = {commit: place for place, commit in enumerate(parents)}
        self._lineage: dict[str, int] = {}
        for commit, commit_parents in parents.items():
            self._lineage[commit] = 1 << self._places[commit]
            for parent in commit_parents:
                self._lineage[commit] |= self._lineage.get(parent, 0)
        self.differing = next(reversed(self._lineage))
        """The earliest commit that is known to differ."""
        self._left = self._lineage[self.differing]
        self._skipped: set[str] = set()
        self.most_noisy_trials = math.ceil(math.log2(len(parents))) + _SPARE_TRIALS
        """So many share the chance of a wrong answer. The spare ones are for trials that are unclear."""

    @property
    def candidates(self) -> list[str]:
        return [commit for commit, place in self._places.items() if self._left >> place & 1]

    def next_commit(self) -> str | None:
        """Pick the commit that best halves the candidates. None if none is left to try."""
        candidates = self.candidates
        skipped = [self._places[commit] for commit in self._skipped.intersection(candidates)]
        # A broken commit is usually one of a stretch, so each further one widens the berth.
        berth = 2 ** len(skipped)

        def worth(commit: str) -> int:
            before = (self._lineage[commit] & self._left).bit_count()
            distances = (abs(self._places[commit] - place) for place in skipped)
            return min(before, len(candidates) - before) * min([berth, *distances])

        untried = [
            commit for commit in candidates if commit != self.differing and commit not in self._skipped
        ]
        return max(untried, key=worth, default=None)

    def mark(self, commit: str, side: Side) -> None:
        if side == "differs":
            self.differing, self._left = commit, self._left & self._lineage[commit]
        elif side == "same":
            self._left &= ~self._lineage[commit]
        else:
            self._skipped.add(commit)
