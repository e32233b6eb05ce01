"""The result of `track`: where a recipe stands on one night of its history."""

from dataclasses import dataclass
from typing import Literal

from twinrun.formats.results import Interval, Number

NightState = Literal["learning", "steady", "jump", "drift"]
CHART_FILE = "history.png"


@dataclass(frozen=True, kw_only=True)
class NightResult:
    name: str
    added_at: str
    state: NightState
    accepted: bool
    value: Number
    """The metric's mean over the window. None if the run diverged."""
    normal: Number
    """The same, for the sound nights before it."""
    limits: Interval
    """The values beyond which this night is a jump."""
    delta_pct: Number
    z: Number


@dataclass(frozen=True, kw_only=True)
class HistoryResult:
    state: NightState
    reason: str
    metric: str
    window: str
    night: int
    """Which of `nights` this is about, from 1."""
    delta_pct: Number
    warnings: list[str]
    nights: list[NightResult]

    @property
    def alarms(self) -> bool:
        return self.state in ("jump", "drift")
