"""How far rounding alone moves each tensor, measured on reruns of the baseline."""

import math
from collections.abc import Iterable, Mapping

from twinrun.analysis.tensors.distance import Pair, are_equal
from twinrun.formats.trace import Section, Trace, whole

MARGIN = 5
"""A tolerance is this many times the farthest that any rerun lay from the baseline."""


class Tolerances:
    def __init__(self, baseline: Trace, qkv_rows: Mapping[str, int]) -> None:
        self._baseline, self._qkv_rows = baseline, qkv_rows
        self._farthest: dict[tuple[object, ...], float] = {}
        self.reruns = 0

    def add(self, rerun: Trace, sections: Iterable[Section]) -> None:
        self.reruns += 1
        for section in sections:
            baseline = self._baseline.read(section)
            for name, pieces in rerun.read(section).items():
                if name not in baseline or are_equal(expected := whole(baseline[name]), pieces):
                    continue
                # Of whole tensors, so that replicas which disagree in the baseline do not pass for noise.
                pair = Pair.of_wholes(expected, whole(pieces), pieces[0].shape)
                for block, distance in [
                    (None, pair.distance()),
                    *pair.by_block(name, self._qkv_rows).items(),
                ]:
                    key = _key(section, name, block)
                    self._farthest[key] = max(self._farthest.get(key, 0), distance)

    def of(self, section: Section, name: str, block: str | None = None) -> float:
        """Return the tolerance that the reruns give a tensor. 0 for a stage that rounding does not touch."""
        return MARGIN * self._farthest.get(_key(section, name, block), 0)


def _key(section: Section, name: str, block: str | None) -> tuple[object, ...]:
    # The steps' forward and backward passes are alike, and share their samples. The optimizer's are not.
    step = math.inf if section.stage in ("forward", "gradient") else section.step
    return step, section.stage, section.resumed, name, block
