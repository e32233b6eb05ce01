"""Run a command unchanged, with the recorder in its ranks."""

import os
import shlex
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.analysis.recordings.audit import audit_recording
from twinrun.analysis.recordings.recording import Recording
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.audit import Audit
from twinrun.formats.recording import index_files
from twinrun.processes.recording import recording_variables, run_aloud

_LONGEST_COMMAND = 200


@dataclass(frozen=True)
class Recorded:
    steps: int
    ranks: int
    audit: Audit


def record(
    command: Sequence[str],
    out: Path,
    *,
    steps: int,
    start: int = 1,
    nudge: int = 0,
    timeout: float | None = None,
) -> Recorded:
    if not command:
        raise InputError("Give the training command after `--`: twinrun record --out DIR -- python train.py")
    if steps < 1 or start < 1 or nudge < 0 or not (timeout is None or timeout > 0):
        raise InputError("--steps, --start and --timeout must be above 0, and --nudge must be 0 or more.")
    if index_files(out):
        raise InputError(f"{out} already holds a recording. Remove it, or give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    variables, folder = recording_variables(out, steps, nudge, start=start)
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    # Python would hold its output back in a pipe, and lose it if killed.
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **variables, "PYTHONPATH": path}
    # pyxis lets an image's variables win over these. The recorder puts the image's own path back.
    if "PYTHONPATH" not in (passed := env.get("PYXIS_CONTAINER_ENV", "").split(",")):
        env |= {
            "PYXIS_CONTAINER_ENV": ",".join(filter(None, [*passed, "PYTHONPATH"])),
            "TWINRUN_HOST_PATH": path,
        }
    # Each node may run its own `twinrun record` on the same folder.
    log = out / f"command-{uuid.uuid4().hex[:8]}.log"
    status = run_aloud(command, env, log, timeout)
    log.touch()
    named = f"`{shlex.join(command)[:_LONGEST_COMMAND]}`"
    if status is None:
        raise RunFailedError(f"{named} had not ended after {timeout:g} s, and was stopped. Its log: {log}")
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"failed with status {status}"
        raise RunFailedError(f"{named} {ending}. Its log: {log}")
    if not index_files(out):
        raise InputError(
            f"{named} never stepped an optimizer of torch.optim, or its ranks ran without the recorder. They "
            f"must keep PYTHONPATH and TWINRUN_RECORD, and see {folder} and {out}. With srun's own "
            f"--container-env, name PYTHONPATH there. Its log: {log}"
        )
    try:
        recording = Recording(out)
        audit = audit_recording(recording)
    except InputError as error:
        raise InputError(f"{error} The command itself ended well. Its log: {log}") from None
    # What a job prints may hold its data, and a recording is meant to be passed on.
    log.unlink()
    return Recorded(
        sum(step in recording.asked_steps for step in recording.steps), recording.header.ranks, audit
    )
