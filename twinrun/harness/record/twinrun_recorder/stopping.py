"""End all the ranks of a job with status 0, through files and without a collective."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

_POLL_SECONDS = 0.05
# Another rank may still be saving a checkpoint.
_PATIENCE_SECONDS = 600


def exit_with_the_others(folder: Path, step: int, rank: int, ranks: int, *, linger: float = 0) -> None:
    """Wait until every rank has come here, since one that left early would break the others' collectives.

    The exit skips the script's own ending, which might save over a checkpoint or wait for the others.
    """
    (folder / f"stopped-{step}-{rank:06}").touch()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while sum(1 for _ in folder.glob(f"stopped-{step}-*")) < ranks and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    time.sleep(linger if ranks > 1 else 0)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(0)
