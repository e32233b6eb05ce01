"""Follow what Megatron's check for NaN prints, while it tells a faulty GPU from a real divergence.

It repeats the step on the same GPUs. If the NaN comes again, it saves and exits, to repeat it on others.
"""

import re
from typing import Literal

from twinrun.formats.megatron_output import NAN_ABORT

Finding = Literal["real", "faulty_gpu", "same_gpu", "repeats", "transient"]

# Ranks can disagree. The earlier one here then decides what Megatron does.
_WORDS: dict[Finding, str] = {
    "faulty_gpu": "Possible persistent error",
    "same_gpu": "Got rescheduled on the same GPU",
    "real": "Correct result (but possible Application error)",
    "repeats": "Need to rerun on a different GPU",
    "transient": "Possible transient error",
}
_FIRST_SIGHT = re.compile(r"Unexpected result .* on rank \d+ at iteration")
_PLACE = re.compile(r"Rank \d+, node \S+, device \w+")


class NanCheck:
    def __init__(self, *, is_second_rerun: bool) -> None:
        self.is_open = is_second_rerun
        """Whether a NaN is being judged. Megatron says the same words of a spike, and then trains on."""
        self._places: dict[Finding, str] = {}

    def read(self, line: str) -> None:
        if NAN_ABORT.search(line):
            self.is_open = True
            # With `rerun-mode=disabled`, and in scripts with a check of their own, nothing more follows.
            if not _FIRST_SIGHT.search(line):
                self._places.setdefault("real", "")
        for finding, words in _WORDS.items() if self.is_open else ():
            if words in line:
                self._places.setdefault(finding, place[0] if (place := _PLACE.search(line)) else "a rank")

    @property
    def finding(self) -> Finding | None:
        return next((finding for finding in _WORDS if finding in self._places), None)

    @property
    def place(self) -> str:
        """The rank and GPU, in Megatron's words."""
        return self._places[self.finding] if self.finding else ""
