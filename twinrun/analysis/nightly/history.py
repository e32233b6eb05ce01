"""One recipe's nightly runs, kept in a folder. It stores each night's numbers, and judges them on reading."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.divergence import divergences, restarts
from twinrun.analysis.checks.guards import guard_levels
from twinrun.analysis.checks.variation import seeds_of
from twinrun.analysis.curves.align import AXES
from twinrun.analysis.curves.coverage import END_SHARE
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.nightly.control_chart import Night, Reading, Reference, replay
from twinrun.analysis.stats.floor import Floor, FloorRun, digest, lengths_of
from twinrun.errors import InputError
from twinrun.formats.results import Varied
from twinrun.formats.spec import digest_of
from twinrun.formats.store import FLOOR_FILE
from twinrun.formats.stored_files import read_as, write_json
from twinrun.secrets import scrub
from twinrun.wording import count

HISTORY_FILE = "history.json"
NIGHT_LIMIT = 10_000


@dataclass(frozen=True, kw_only=True)
class Entry:
    run: FloorRun
    added_at: str
    levels: Mapping[str, float]
    """Mean logarithms: of the `window`, of the `last_tenth` and of each guard. Empty if the run diverged."""
    diverged: str | None
    lengths: Mapping[str, float]
    window_points: int
    seeds: str | None
    """A digest of its seeds or fingerprints, where the log has them."""
    origins: tuple[str, ...]
    """A digest for each log that gave this curve. Several show that the recipe is deterministic."""
    accepted: bool = False

    def holds(self, run: Run) -> bool:
        return self.run.points <= run.values.size and self.run.digest == digest(run, self.run.points)


@dataclass(frozen=True, kw_only=True)
class History:
    metric: str
    window: str
    nights: tuple[Entry, ...] = ()

    def __post_init__(self) -> None:
        parse_window(self.window)
        for entry in self.nights:
            if ("window" in entry.levels) == bool(entry.diverged) or not all(
                map(math.isfinite, entry.levels.values())
            ):
                raise ValueError(f"the night {entry.run.name!r} has no level")

    def readings(self) -> list[Reading]:
        return replay([Night(each.levels, each.accepted, len(each.origins) - 1) for each in self.nights])

    def place_of(self, run: Run) -> int | None:
        """Where the history holds this very run, under any name."""
        same = (
            at
            for at, each in enumerate(self.nights)
            if each.run.points == run.values.size and each.holds(run)
        )
        return next(same, None)

    def with_run(self, run: Run, *, accept: bool = False) -> "History":
        """The history with this run as its latest night, unless it holds the run already."""
        if not replicates.same_metric(run.metric, self.metric):
            raise InputError(
                f"This history is of {self.metric!r}, and {run.name!r} holds {run.metric!r}. "
                "Give that --metric, or another folder."
            )
        nights = list(self.nights)
        if (at := self.place_of(run)) is None:
            if len(nights) >= NIGHT_LIMIT:
                raise InputError(
                    f"This history has reached the limit of {NIGHT_LIMIT:,} nights. Start another."
                )
            at = len(nights)
            nights.append(self._entry(run, anew=accept))
        origins = tuple(dict.fromkeys([*nights[at].origins, _origin(run)]))[:NIGHT_LIMIT]
        nights[at] = replace(nights[at], origins=origins)
        extended = replace(self, nights=tuple(nights))
        return extended.accepting(at) if accept else extended

    def accepting(self, at: int) -> "History":
        """The history with that night's level as the normal one from then on."""
        if diverged := self.nights[at].diverged:
            raise InputError(f"{diverged} A run that diverged has no level to accept.")
        nights = [
            replace(each, accepted=True) if index == at else each for index, each in enumerate(self.nights)
        ]
        return replace(self, nights=tuple(nights))

    def floor(self, without: Sequence[Run] = ()) -> Floor:
        """The noise of the nights that did not alarm, pooled over the levels."""
        references: dict[str, Reference] = {}
        members = []
        for entry, reading in zip(self.nights, self.readings(), strict=True):
            for reference in references.values() if entry.accepted else ():
                reference.start_level()
            if not reading.alarms and not any(map(entry.holds, without)):
                members.append(entry)
                for name, level in entry.levels.items():
                    references.setdefault(name, Reference()).add(level)
        noise = {name: reference.noise for name, reference in references.items() if reference.noise.sd}
        if "window" not in noise:
            raise InputError(
                "The history is no floor yet: it needs 2 or more sound nights that differ, "
                "besides the runs that are compared."
            )
        return Floor(
            metric=self.metric,
            window=self.window,
            varied=_varied(members),
            paired=False,
            absolute=False,
            sets=1,
            noise=noise,
            lengths=members[-1].lengths,
            window_points=members[-1].window_points,
            runs=tuple(entry.run for entry in members),
        )

    def _entry(self, run: Run, *, anew: bool) -> Entry:
        seeds = seeds_of(run)
        entry = Entry(
            run=FloorRun(scrub(run.name), run.values.size, digest(run, run.values.size)),
            added_at=datetime.now(UTC).isoformat(timespec="seconds"),
            levels={},
            diverged=next((scrub(str(each)) for each in divergences([run]) + restarts([run])), None),
            lengths=lengths_of([run]),
            window_points=0,
            seeds=digest_of(seeds) if seeds else None,
            origins=(),
        )
        if entry.diverged:
            return entry
        window = parse_window(self.window)
        curves = curves_of([run], window)
        if curves.shortfall:
            raise InputError(
                f"The night was not tracked, since {curves.shortfall.cause}. Track it when it has finished."
            )
        guards = {name: float(level[0]) for name, level in guard_levels([run], curves)[0].items()}
        spans = {"window": curves.window, "last_tenth": curves.last_tenth}
        levels = {name: float(span.mean(curves.values[0])) for name, span in spans.items()}
        entry = replace(entry, levels=levels | guards, window_points=curves.window.weights.size)
        last = next((each for each in reversed(self.nights) if each.levels), None)
        if last and not anew:
            _refuse_changed_recipe(entry, last, any_length=window.at_end or window.end.unit != "percent")
        return entry


def exists(folder: Path) -> bool:
    return (folder / HISTORY_FILE).is_file()


def load(folder: Path) -> History:
    return read_as(_HistoryFile, folder / HISTORY_FILE).history


def save(history: History, folder: Path) -> None:
    write_json(folder / HISTORY_FILE, {"history": dataclasses.asdict(history)})
    try:
        history.floor().save(folder / FLOOR_FILE)
    except InputError:
        (folder / FLOOR_FILE).unlink(missing_ok=True)


@dataclass(frozen=True)
class _HistoryFile:
    history: History


def _refuse_changed_recipe(entry: Entry, last: Entry, *, any_length: bool) -> None:
    """Refuse a night of another length, whose window would be another stretch, or one that lacks a guard."""
    advice = "If the recipe has changed, give --accept."
    axis = next(axis for axis in AXES if axis in entry.lengths and axis in last.lengths)
    ours, theirs = entry.lengths[axis], last.lengths[axis]
    if not any_length and abs(ours - theirs) > END_SHARE * theirs:
        raise InputError(
            f"The night was not tracked: {entry.run.name!r} has {count(ours, axis)} {axis}, and the night "
            f"before had {count(theirs, axis)}. {advice} If lengths vary, start a history with a --window "
            "in steps."
        )
    if lost := sorted(last.levels.keys() - entry.levels.keys()):
        raise InputError(f"The night was not tracked: {entry.run.name!r} lacks the guard {lost[0]}. {advice}")


def _origin(run: Run) -> str:
    seconds = [] if run.step_seconds is None else run.step_seconds[:100].tolist()
    return digest_of({"source": run.location, "seconds": str(seconds)})


def _varied(members: Sequence[Entry]) -> Varied:
    seeds = {entry.seeds for entry in members}
    if None in seeds:
        return "unknown"
    return "rounding" if len(seeds) == 1 else "seed"
