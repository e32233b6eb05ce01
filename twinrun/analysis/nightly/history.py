"""One recipe's nightly runs, kept in a folder. It stores each night's numbers, and judges them on reading."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from twinrun.analysis.checks import replicates
from twinrun.analysis.checks.copies import timed_lines
from twinrun.analysis.checks.divergence import divergences, restarts
from twinrun.analysis.checks.guards import VALIDATION, guard_levels
from twinrun.analysis.checks.stalls import stalls
from twinrun.analysis.checks.variation import seeds_of
from twinrun.analysis.curves.align import AXES
from twinrun.analysis.curves.coverage import END_SHARE, cut_short
from twinrun.analysis.curves.run import Run, kind_of
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window
from twinrun.analysis.nightly.control_chart import Night, Reading, Reference, replay
from twinrun.analysis.nightly.twin_nights import Sample, lone_blow_up, twin_alarm
from twinrun.analysis.stats.floor import Floor, FloorRun, digest, lengths_of
from twinrun.analysis.stats.public_noise import cautious_gap
from twinrun.errors import InputError
from twinrun.formats.results import Varied
from twinrun.formats.spec import digest_of
from twinrun.formats.store import FLOOR_FILE
from twinrun.formats.stored_files import read_as, write_json
from twinrun.secrets import scrub
from twinrun.wording import count

HISTORY_FILE = "history.json"
NIGHT_LIMIT = 10_000
_GROSS_FOR_OTHER_METRICS = math.log(1.25)


@dataclass(frozen=True, kw_only=True)
class Entry:
    run: FloorRun
    added_at: str
    levels: Mapping[str, float]
    """Mean logarithms: of the `window`, the other losses and each guard. Empty if the run diverged."""
    diverged: str | None
    lengths: Mapping[str, float]
    window_points: int
    seeds: str | None
    """A digest of its seeds or fingerprints, where the log has them."""
    origins: tuple[str, ...]
    """A digest for each log that gave this curve. Several show that the recipe is deterministic."""
    accepted: bool = False
    sample: Sample | None = None
    """Kept for the latest night, and for the one that later nights are compared with as twins."""
    twin_alarm: str | None = None
    """How it differs from that night."""
    blow_up: str | None = None
    """One that it recovered from, and that that night lacks."""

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
            datetime.fromisoformat(entry.added_at)
            if ("window" in entry.levels) == bool(entry.diverged) or not all(
                map(math.isfinite, entry.levels.values())
            ):
                raise ValueError(f"the night {entry.run.name!r} has no level")

    def readings(self) -> list[Reading]:
        nights, repeats = [], 0
        for before, entry in itertools.pairwise((None, *self.nights)):
            assert entry
            is_repeat = before is not None and before.run.digest == entry.run.digest
            repeats = (repeats + 1) * is_repeat + len(entry.origins) - 1
            nights.append(
                Night(
                    entry.levels,
                    entry.accepted,
                    repeats,
                    is_repeat,
                    bool(entry.twin_alarm),
                    bool(entry.blow_up),
                )
            )
        kind, at_end = kind_of(self.metric), parse_window(self.window).at_end
        return replay(
            nights, _GROSS_FOR_OTHER_METRICS if kind == "other" else cautious_gap(kind, at_end=at_end)
        )

    def place_of(self, run: Run) -> int | None:
        """Find the latest night that has this run's curve, under any name."""
        same = (
            at
            for at, entry in enumerate(self.nights)
            if entry.run.points == run.values.size and entry.holds(run)
        )
        return max(same, default=None)

    def with_run(self, run: Run, *, accept: bool = False) -> "History":
        """Add this run as the latest night. A curve that the history holds already may count only once."""
        if not replicates.same_metric(run.metric, self.metric):
            raise InputError(
                f"This history is of {self.metric!r}, and {run.name!r} holds {run.metric!r}. "
                "Give that --metric, or another folder."
            )
        nights, at = list(self.nights), self.place_of(run)
        is_sound = at is not None and not accept and not self.readings()[at].alarms
        if is_sound:
            self._refuse_an_old_log(run)
        # Without step times, the same curve in another file may be a copy. In the same file it is a new run.
        is_rerun = (
            is_sound and at == len(nights) - 1 and (_is_timed(run) or nights[-1].run.name == scrub(run.name))
        )
        if at is None or is_rerun:
            if len(nights) >= NIGHT_LIMIT:
                raise InputError(
                    f"This history has reached the limit of {NIGHT_LIMIT:,} nights. Start another."
                )
            at = len(nights)
            nights.append(self._entry(run, anew=accept))
        elif accept:
            nights[at] = replace(
                self._entry(run, anew=True),
                run=nights[at].run,
                added_at=nights[at].added_at,
                origins=nights[at].origins,
            )
        origins = tuple(dict.fromkeys([*nights[at].origins, _origin(run)]))[:NIGHT_LIMIT]
        nights[at] = replace(nights[at], origins=origins)
        extended = replace(self, nights=tuple(nights))
        return (extended.accepting(at) if accept else extended)._without_unneeded_samples()

    def _refuse_an_old_log(self, run: Run) -> None:
        """Refuse a log that is unchanged since it was tracked.

        A job that never started leaves the last night's log in place, and that must not pass again.
        """
        modified = _modified(run)
        for number, entry in enumerate(self.nights, 1):
            # The first histories knew a log by its place and its times, and not by when it was written.
            added = datetime.fromisoformat(entry.added_at).timestamp() + 1
            is_unchanged = _first_origin(run) in entry.origins and (
                _has_step_times(run) or (modified or 0) < added
            )
            if entry.holds(run) and (_origin(run) in entry.origins or is_unchanged):
                raise InputError(
                    f"{run.name} is the very log that was tracked as night {number}, so it says nothing new. "
                    "Did tonight's job run? To see the latest night again, leave the log out."
                )

    def _twin(self) -> int | None:
        """Find the night that others are compared with: the first sound one of the present level."""
        since = max((at for at, entry in enumerate(self.nights) if entry.accepted), default=0)
        sound = (at for at, reading in enumerate(self.readings()) if at >= since and not reading.alarms)
        return next((at for at in sound if self.nights[at].sample), None)

    def _without_unneeded_samples(self) -> "History":
        kept = {self._twin(), len(self.nights) - 1}
        nights = (
            entry if at in kept else replace(entry, sample=None) for at, entry in enumerate(self.nights)
        )
        return replace(self, nights=tuple(nights))

    def accepting(self, at: int) -> "History":
        """Return the history with that night's level as the normal one from then on."""
        if diverged := self.nights[at].diverged:
            raise InputError(f"{diverged} A run that diverged has no level to accept.")
        nights = [
            replace(night, accepted=True) if index == at else night for index, night in enumerate(self.nights)
        ]
        return replace(self, nights=tuple(nights))

    def floor(self, without: Sequence[Run] = ()) -> Floor:
        """Return the noise of the nights that did not alarm, pooled over the levels."""
        references: dict[str, Reference] = {}
        members: list[Entry] = []
        for entry, reading in zip(self.nights, self.readings(), strict=True):
            for reference in references.values() if entry.accepted else ():
                reference.start_level()
            is_repeat = any(entry.run.digest == member.run.digest for member in members[-1:])
            if not (reading.alarms or is_repeat or any(map(entry.holds, without))):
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
            varied=_what_varied(members),
            paired=False,
            absolute=False,
            sets=1,
            noise=noise,
            lengths=members[-1].lengths,
            window_points=members[-1].window_points,
            runs=tuple(entry.run for entry in members),
        )

    def _entry(self, run: Run, *, anew: bool) -> Entry:
        seeds, window = seeds_of(run), parse_window(self.window)
        twin = None if anew or (at := self._twin()) is None else self.nights[at]
        # A rise that an earlier night has too, or that the user accepts, is the recipe's.
        earlier = (
            twin.sample.beside(run) if twin and twin.sample else replace(run, crashed=False) if anew else None
        )
        broken = [
            str(found) for found in divergences([*filter(None, [earlier]), run]) if found.run == run.name
        ]
        broken += [*map(str, restarts([run])), *(stall.sentence for stall in stalls([run]))]
        entry = Entry(
            run=FloorRun(scrub(run.name), run.values.size, digest(run, run.values.size)),
            added_at=datetime.now(UTC).isoformat(timespec="seconds"),
            levels={},
            diverged=scrub(broken[0]) if broken else None,
            lengths=lengths_of([run]),
            window_points=0,
            seeds=digest_of(seeds) if seeds else None,
            origins=(),
        )
        if entry.diverged:
            return entry
        curves = curves_of([run], window)
        crash = cut_short([earlier or run], [run], window) if run.crashed else None
        if shortfall := curves.shortfall or crash:
            raise InputError(
                f"The night was not tracked, since {shortfall.cause}. Track it when it has finished."
            )
        guards = {name: float(level[0]) for name, level in guard_levels([run], curves)[0].items()}
        spans = {"window": curves.window, "last_tenth": curves.last_tenth, "ending": curves.endings()[-2:][0]}
        levels = {name: float(span.mean(curves.values[0])) for name, span in spans.items()}
        for curve in run.validation[:1] if run.kind == "training_loss" else ():
            if 0 < curve.values[-1] < math.inf:
                levels[VALIDATION] = math.log(curve.values[-1])
        entry = replace(
            entry, levels=levels | guards, window_points=curves.window.weights.size, sample=Sample.of(run)
        )
        if twin and twin.sample:
            alarm = twin_alarm(twin.sample, run, curves) if twin.seeds == entry.seeds else None
            entry = replace(entry, twin_alarm=alarm, blow_up=scrub(lone_blow_up(twin.sample, run)) or None)
        last = next((night for night in reversed(self.nights) if night.levels), None)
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
    """Digest what tells one log from another with the same curve: its step times, or else its file's."""
    if _is_timed(run):
        return digest_of(
            {
                "seconds": _step_times_as_text(run),
                "lines": [] if _has_step_times(run) else str(timed_lines(run)),
            }
        )
    return digest_of({"source": run.location, "modified": _modified(run)})


def _first_origin(run: Run) -> str:
    return digest_of({"source": run.location, "seconds": _step_times_as_text(run)})


def _step_times_as_text(run: Run) -> str:
    return str([] if run.step_seconds is None else run.step_seconds[:100].tolist())


def _is_timed(run: Run) -> bool:
    return _has_step_times(run) or bool(timed_lines(run))


def _has_step_times(run: Run) -> bool:
    return run.step_seconds is not None and np.unique(run.step_seconds[:100]).size > 3


def _modified(run: Run) -> float | None:
    """Return when the run's log was last written. None for an address."""
    if not run.location:
        return None
    for path in map(Path, (run.location, run.location.rpartition("#")[0] or run.location)):
        with contextlib.suppress(OSError):
            return max(file.stat().st_mtime for file in (path, *path.glob("*")))
    return None


def _what_varied(members: Sequence[Entry]) -> Varied:
    seeds = {entry.seeds for entry in members}
    if None in seeds:
        return "unknown"
    return "rounding" if len(seeds) == 1 else "seed"
