"""Compare two recordings. This needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.recordings.comparison import compare_recordings
from twinrun.analysis.recordings.recording import Recording
from twinrun.errors import InputError
from twinrun.formats.diff import Diff


def diff_records(baseline: Path, candidate: Path, reruns: Sequence[Path] = ()) -> Diff:
    """`reruns` are recordings of the baseline's command, each with another nudge."""
    if candidate.resolve() in {rerun.resolve() for rerun in reruns}:
        raise InputError(f"{candidate} cannot be its own yardstick. Give other recordings as --reruns.")
    return compare_recordings(
        Recording(baseline), Recording(candidate), [Recording(rerun) for rerun in reruns]
    )
