"""The run folders that twinrun itself writes."""

import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from twinrun.analysis.curves.run import Run, Sampling
from twinrun.analysis.readers.log import Log, SeriesBuilder
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.errors import InputError
from twinrun.formats.megatron_output import LOSS
from twinrun.formats.store import FINGERPRINTS, RunFolder
from twinrun.formats.stored_files import DamagedError

_THROUGHPUT = "tokens per second"


class _AsLogged(TypedDict, total=False):
    crashed: bool
    sampling: Sampling | None
    replayed_non_finite: tuple[float, ...]
    non_finite_gradient: float | None


def as_logged(run: Run) -> dict[str, Any]:
    """Collect what a run folder must store beside its rows, so that it is judged as its log would be."""
    return {name: getattr(run, name) for name in _AsLogged.__annotations__}


def _stored_as_logged(folder: RunFolder, stored: dict[str, Any]) -> _AsLogged:
    if not stored:
        return {}
    # Imported here, since only the runs of a command have any.
    import pydantic

    try:
        return pydantic.TypeAdapter(_AsLogged).validate_python(stored)
    except pydantic.ValidationError:
        raise DamagedError(folder.path / "manifest.json", "`as_logged` is not as it was written") from None


def read_run_folder(folder: RunFolder, *, until: int | None = None) -> Log:
    """Read a run folder. With `until`, the run counts as meant to end at that step."""
    manifest, rows = folder.manifest(), folder.metrics()
    steps = manifest.logged_steps or manifest.last_step - manifest.first_step
    if manifest.state == "finished" and len(rows) < steps:
        raise InputError(
            f"The run in {folder.path} finished, and its metrics hold only {len(rows):,} of its "
            f"{steps:,} steps. Restore the folder from a copy, or move it away and launch again."
        )
    if until is not None:
        rows = [row for row in rows if row["step"] <= until]
        reached = bool(rows) and rows[-1]["step"] == until
        # The stored fingerprint of the data is of all steps, and only some runs may have one.
        fingerprints = {kind: digest for kind, digest in manifest.fingerprints.items() if kind != "data"}
        state = "finished" if reached else manifest.state
        manifest = dataclasses.replace(manifest, last_step=until, state=state, fingerprints=fingerprints)
    if not rows and manifest.state != "diverged":
        raise InputError(
            f"The run in {folder.path} has recorded no step yet; its state is {manifest.state!r}."
        )
    recorder = SeriesBuilder()
    for row in rows:
        for key, value in row.items():
            if key != "step":
                recorder.add(LOSS if key == "loss" else key, row["step"], value)
    for before, row in itertools.pairwise(rows):
        if row.get("step_seconds") and "tokens" in row and "tokens" in before:
            recorder.add(_THROUGHPUT, row["step"], (row["tokens"] - before["tokens"]) / row["step_seconds"])

    settings = {
        **manifest.settings,
        **{f"twinrun.{key}_fingerprint": manifest.fingerprints.get(key) for key in FINGERPRINTS},
        **{f"twinrun.{key}": manifest.config.get(key) for key in ("ranks", "varied")},
        "twinrun.run_id": manifest.id,
    }
    last_step = rows[-1]["step"] if rows else 0
    warnings = []
    if manifest.state == "diverged":
        # Megatron's own check ends a run before the step that went non-finite is recorded.
        if all(math.isfinite(row.get("loss", 0)) for row in rows):
            recorder.add(LOSS, last_step + 1, math.nan)
    elif manifest.state != "finished":
        warnings.append(f"The run is not finished: its state is {manifest.state!r}, at step {last_step}.")
    log = Log(
        format="run folder",
        name=f"{manifest.arm}-{manifest.replicate}",
        location=str(folder.path.resolve()),
        series=recorder.series(),
        sampling=None if manifest.logged_steps else "single_step",
        planned_steps=manifest.last_step,
        ended_on_purpose=manifest.state == "finished",
        settings={name: str(value) for name, value in settings.items() if value is not None},
        warnings=warnings,
    )
    if until is not None:
        return log
    log = dataclasses.replace(log, **_stored_as_logged(folder, manifest.as_logged))
    # A shell wrapper can exit with 0 after its trainer has crashed.
    log.ended_on_purpose &= not log.crashed
    return log


def _read_folder(path: Path, _name: str, _metric: str | None) -> list[Log] | None:
    return [read_run_folder(RunFolder(path))] if RunFolder(path).exists() else None


FORMAT = LogFormat("its own run folders", folder=_read_folder)
