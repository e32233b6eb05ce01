"""Megatron's `step-batch-size-schedule`: from how many tokens on each global batch size holds."""

import math
import re
from dataclasses import dataclass
from typing import Self

from twinrun.errors import InputError

FLAG = "step-batch-size-schedule"

_NUMBER = r"(\d+\.?\d*(?:E\d{1,2})?)([KMBT]?)"
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


@dataclass(frozen=True)
class BatchSchedule:
    periods: list[tuple[int, int]]
    """The samples after which each size begins, and that size."""

    @classmethod
    def parse(cls, text: object, sequence_length: int) -> Self:
        periods = []
        for entry in str(text).upper().replace(",", " ").split():
            parts = re.fullmatch(f"{_NUMBER}:{_NUMBER}", entry)
            tokens, size = (int(float(parts[at]) * _SUFFIXES[parts[at + 1]]) if parts else 0 for at in (1, 3))
            periods.append((tokens // sequence_length, size))
        if not periods or min(periods)[0] or not all(size for _, size in periods):
            raise InputError(f"{FLAG} must read like '0:256 10B:512', not {text!r}.")
        return cls(sorted(periods))

    def samples_in(self, steps: int) -> int:
        return self._walk(steps, math.inf)[1]

    def steps_for(self, samples: int) -> int:
        """Count the steps for so many samples, as Megatron does for `train-samples`."""
        return self._walk(math.inf, samples)[0]

    def _walk(self, most_steps: float, most_samples: float) -> tuple[int, int]:
        steps = samples = 0
        ends = [start for start, _ in self.periods[1:]]
        for (_, size), end in zip(self.periods, [*ends, math.inf], strict=True):
            taken = max(0, math.ceil(min((min(end, most_samples) - samples) / size, most_steps - steps)))
            steps, samples = steps + taken, samples + taken * size
        return steps, samples
