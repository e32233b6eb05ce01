"""Audit one recording by itself. This needs no torch."""

from pathlib import Path

from twinrun.analysis.recordings.audit import audit_recording
from twinrun.analysis.recordings.recording import Recording
from twinrun.formats.audit import Audit


def audit_records(folder: Path) -> Audit:
    return audit_recording(Recording(folder))
