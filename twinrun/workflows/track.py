"""Add a night to a recipe's history, and say where the recipe stands."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from twinrun.analysis.curves.run import Run, kind_of
from twinrun.analysis.curves.window import parse_window, window_or_end
from twinrun.analysis.nightly import history
from twinrun.analysis.nightly.history import History
from twinrun.analysis.nightly.state import state_on
from twinrun.analysis.readers.arms import read_arm
from twinrun.analysis.readers.names import is_side_loss
from twinrun.errors import InputError
from twinrun.formats.history import CHART_FILE, HistoryResult
from twinrun.formats.store import FLOOR_FILE
from twinrun.formats.stored_files import write_whole

_LOCK_FILE, _LOCK_SECONDS = ".lock", 600


def track(
    folder: Path,
    logs: Sequence[str] = (),
    *,
    accept: bool = False,
    metric: str | None = None,
    pattern: str | None = None,
    stitch: bool = False,
    window: str | None = None,
    at: str | None = None,
) -> HistoryResult:
    """`logs` hold tonight's run; without them, it is about the latest night.

    The first night fixes the window.
    """
    window = window_or_end(window, at)
    if not logs:
        return track_run(folder, None, accept=accept, window=window)
    if metric is None and history.exists(folder):
        tracked = history.load(folder).metric
        # A training loss is found under any of its names.
        metric = None if kind_of(tracked) == "training_loss" and not is_side_loss(tracked) else tracked
    runs = read_arm(logs, metric, pattern=pattern, stitch=stitch)
    if len(runs) > 1:
        raise InputError(
            f"Track one run at a time, oldest first. These are {len(runs)}, such as {runs[1].name!r}."
        )
    return track_run(folder, runs[0], accept=accept, window=window)


def track_run(
    folder: Path, run: Run | None, *, accept: bool = False, window: str | None = None
) -> HistoryResult:
    """As `track`, for a run that has been read."""
    if not history.exists(folder):
        if run is None:
            raise InputError(f"{folder} holds no history. Start one with `twinrun track {folder} RUN`.")
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give the history's folder first, and then the run.")
        if (folder / FLOOR_FILE).exists() and not history.exists(folder):
            raise InputError(f"A history would replace {folder / FLOOR_FILE}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
    # Imported before the lock is taken, since matplotlib is slow to load.
    from twinrun.report.drawing.history_chart import history_figure

    try:
        with FileLock(folder / _LOCK_FILE, timeout=_LOCK_SECONDS):
            before = _opened(folder, run, window)
            if run is None:
                at = len(before.nights) - 1
                after = before.accepting(at) if accept else before
            else:
                after = before.with_run(run, accept=accept)
                at = after.place_of(run) or 0
            history.save(after, folder)
            result = state_on(after, at, run, known=run is not None and at < len(before.nights))
            write_whole(folder / CHART_FILE, history_figure(result))
    except Timeout:
        raise InputError(
            f"Another `twinrun track` has held {folder} for {_LOCK_SECONDS} s. Try again."
        ) from None
    return result


def _opened(folder: Path, run: Run | None, window: str | None) -> History:
    if run is not None and not history.exists(folder):
        return History(metric=run.metric, window=parse_window(window).text)
    stored = history.load(folder)
    if not stored.nights:
        raise InputError(f"{folder / history.HISTORY_FILE} holds no nights. Move it away and start again.")
    if window is not None and parse_window(window) != parse_window(stored.window):
        raise InputError(f"This history is over {stored.window}, not {window}. Give another folder for that.")
    return stored
