"""Hawkins' self-starting chart: each night's number against all earlier sound nights.

A chart against only the last few nights would follow a slow drift, and never find it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from scipy import special

from twinrun.analysis.checks.guards import TOLERANCE, VALIDATION
from twinrun.analysis.stats.estimate import Noise
from twinrun.formats.history import NightState

Levels = Mapping[str, float]
"""A night's mean logarithms: of the `window`, of the `last_tenth` and of each guard. Empty if it diverged."""

LOSS_LEVELS = {"last_tenth": "the last 10 %", "ending": "the last 2 %", VALIDATION: "the last validation"}
"""The levels beside the window's that are losses too. They alarm only on a rise."""
LEARNING_NIGHTS = 8
_SLACK = 0.75
# While the CUSUM is above _RAISED, the latest nights are kept out of the noise estimate: they may be the
# start of a shift, and would inflate it.
_RAISED, _MOST_WAITING = 1.0, 2
# By direction, in sd. A fall needs more: it is less urgent, and equal limits would double the false alarms.
_JUMP = {1: 2.8, -1: 3.5}
_DRIFT = {1: 2.7, -1: 4.5}
_STILL_AWAY = 1.5
_GUARD_JUMP = 3.5
# While the noise is being learnt, only a gross change alarms. Otherwise it would inflate the noise for good.
_GROSS_Z, _GROSS_SDS, _GROSS_DELTA = 3.1, 30, math.log(1.01)
# Beyond the noise of public reruns, a night alarms unless the nights so far are as noisy.
_EXPLAINED_Z, _GROSS_GUARD = 2.0, math.log(1.5)
_DETERMINISTIC_AFTER = 3
# A hundredth of the default margin: reruns that differ by rounding alone must not alarm on nothing.
_LEAST_SD = 1e-5


@dataclass(frozen=True)
class Night:
    levels: Levels
    accepted: bool = False
    """It starts a new normal level."""
    repeats: int = 0
    """The other runs that gave this very curve."""
    is_repeat: bool = False
    """Whether the night before gave this very curve."""
    differs_from_twin: bool = False
    blew_up: bool = False


@dataclass(frozen=True)
class Reading:
    """What the chart says of one night."""

    state: NightState
    cause: str = "window"
    """Which of the levels alarmed, or `twin` or `blow_up`."""
    delta: float = math.nan
    """Of that level, from normal."""
    z: float = math.nan
    normal: float = math.nan
    """The window's level before this night."""
    limits: tuple[float, float] = (math.nan, math.nan)
    """The window's levels beyond which this night is a jump."""

    @property
    def alarms(self) -> bool:
        return self.state in ("jump", "drift")


@dataclass
class Reference:
    """The mean of the present level, and the variance pooled over all levels (Welford's update)."""

    nights: int = 0
    mean: float = 0.0
    squares: float = 0.0
    df: int = 0

    def add(self, value: float) -> None:
        before = value - self.mean
        self.df += self.nights > 0
        self.nights += 1
        self.mean += before / self.nights
        self.squares += before * (value - self.mean) if self.nights > 1 else 0.0

    def start_level(self) -> None:
        self.nights, self.mean = 0, 0.0

    @property
    def noise(self) -> Noise:
        return Noise(math.sqrt(self.squares / self.df) if self.df else 0.0, self.df)

    def z(self, value: float) -> float:
        if not (self.df and self.nights):
            return math.nan
        t = (value - self.mean) / self._error
        return math.copysign(float(special.ndtri(max(special.stdtr(self.df, -abs(t)), 1e-300))), t)

    def at(self, z: float) -> float:
        return self.mean + float(special.stdtrit(self.df, special.ndtr(z))) * self._error

    @property
    def _error(self) -> float:
        return max(self.noise.sd, _LEAST_SD) * math.sqrt(1 + 1 / self.nights)


@dataclass
class Chart:
    unknown_noise: float = math.inf
    """The largest change of the loss that may be luck while the recipe's own noise is unknown."""
    references: dict[str, Reference] = field(default_factory=lambda: {"window": Reference()})
    sums: dict[int, float] = field(default_factory=lambda: dict.fromkeys(_DRIFT, 0.0))
    """A CUSUM for each direction."""
    alarm: Reading | None = None
    waiting: list[Night] = field(default_factory=list)

    def add(self, night: Night) -> Reading:
        """Judge a night. One that alarms stays out of what is normal."""
        if not night.levels:
            return Reading("jump")
        if night.accepted:
            self.sums, self.alarm, self.waiting = dict.fromkeys(_DRIFT, 0.0), None, []
            for reference in self.references.values():
                reference.start_level()
        reading = self._read(night.levels)
        if reading.state == "learning" and night.differs_from_twin and not night.accepted:
            reading = replace(reading, state="jump", cause="twin")
        if night.blew_up and not (reading.alarms or night.accepted):
            reading = replace(reading, state="jump", cause="blow_up")
        self.alarm = reading if reading.alarms else None
        if not reading.alarms:
            self.waiting.append(night)
            while len(self.waiting) > (_MOST_WAITING if self.sums[1] > _RAISED else 0):
                self._learn(self.waiting.pop(0))
        is_learnt = self.references["window"].df >= LEARNING_NIGHTS - 1
        is_deterministic = night.repeats >= _DETERMINISTIC_AFTER and is_learnt
        return (
            replace(reading, state="steady") if reading.state == "learning" and is_deterministic else reading
        )

    def _learn(self, night: Night) -> None:
        # Several runs with one curve show a recipe with no noise. One or two may be the same run, copied.
        times = int(not night.is_repeat)
        if night.repeats >= _DETERMINISTIC_AFTER and self.references["window"].df < LEARNING_NIGHTS - 1:
            times = LEARNING_NIGHTS
        for _ in range(times):
            for name, level in night.levels.items():
                self.references.setdefault(name, Reference()).add(level)

    def _read(self, levels: Levels) -> Reading:
        window, value = self.references["window"], levels["window"]
        learning = window.df < LEARNING_NIGHTS - 1
        if not window.nights:
            return Reading("learning" if learning else "steady")
        z, delta = window.z(value), value - window.mean
        if learning:
            cause = self._gross_change(levels)
            if cause and cause != "window":
                delta = levels[cause] - self.references[cause].mean
            return Reading("jump" if cause else "learning", cause or "window", delta, z, window.mean)
        state, cause = self._state(z), "window"
        for name in sorted(levels.keys() & self.references.keys() - {"window", *LOSS_LEVELS}):
            guard = self.references[name]
            if (
                state == "steady"
                and abs(levels[name] - guard.mean) > TOLERANCE
                and abs(guard.z(levels[name])) > _GUARD_JUMP
            ):
                state, cause, delta = "jump", name, levels[name] - guard.mean
        for name in (name for name in LOSS_LEVELS if name in levels and name in self.references):
            rise = levels[name] - self.references[name].mean
            if (
                state == "steady"
                and rise > _GROSS_DELTA
                and self.references[name].z(levels[name]) > _GUARD_JUMP
            ):
                state, cause, delta = "jump", name, rise
        return Reading(state, cause, delta, z, window.mean, (window.at(-_JUMP[-1]), window.at(_JUMP[1])))

    def _gross_change(self, levels: Levels) -> str | None:
        """Name the level that has changed by more than a few nights of learning could excuse."""
        window, value = self.references["window"], levels["window"]
        delta = abs(value - window.mean)
        is_far = abs(window.z(value)) > _GROSS_Z or (window.df and delta > _GROSS_SDS * window.noise.sd)
        if is_far and delta > _GROSS_DELTA:
            return "window"
        for name, level in levels.items():
            limit = self.unknown_noise if name in ("window", "last_tenth", VALIDATION) else _GROSS_GUARD
            known = self.references.get(name, Reference())
            if known.nights and abs(level - known.mean) > limit and not abs(known.z(level)) < _EXPLAINED_Z:
                return name
        return None

    def _state(self, z: float) -> NightState:
        side = 1 if z > 0 else -1
        if self.alarm and self.alarm.cause == "window":
            if self.alarm.z * side > 0 and abs(z) > _STILL_AWAY:
                return "jump" if abs(z) > _JUMP[side] else self.alarm.state
            # Back to normal. Left as they were, the sums would alarm on the nights after a mended fault.
            self.sums = {way: min(total, _DRIFT[way] / 2) for way, total in self.sums.items()}
        self.sums = {way: max(0.0, total + way * z - _SLACK) for way, total in self.sums.items()}
        if abs(z) > _JUMP[side]:
            return "jump"
        return "drift" if self.sums[side] > _DRIFT[side] else "steady"


def replay(nights: Sequence[Night], unknown_noise: float = math.inf) -> list[Reading]:
    chart = Chart(unknown_noise)
    return [chart.add(night) for night in nights]
