"""Run two arms for a few steps, and find where they first differ."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.frameworks.protocol import LiveDiffing
from twinrun.frameworks.trainers import trainer_named
from twinrun.processes.workers import Workers, started
from twinrun.secrets import redactor
from twinrun.workflows.question import one_comparison

_STEPS = 100


def diff(*overrides: str, config_dir: str | Path | None = None, workers: Workers | None = None) -> Diff:
    """Find the first stage at which two arms differ. The overrides are those of `launch`."""
    config = one_comparison(overrides, config_dir)
    trainer = trainer_named(config.trainer.name)
    with started(workers) as running, running.lent():
        if isinstance(trainer, LiveDiffing):
            result = trainer.diff(config, running)
        else:
            # A command's `{steps}` needs some value, and its schedule should not end within the first steps.
            length = [f"steps={_STEPS + (config.arm.resume_at or 0)}"] * (
                config.steps is None and bool(config.trainer.command)
            )
            result = _by_recordings([*overrides, *length], config_dir, running)
    command = ["twinrun", "diff", *(["--config-dir", str(config_dir)] if config_dir else []), *overrides]
    return replace(result, reproduce=shlex.join(map(redactor(), command)) if result.stage else None)


def _by_recordings(overrides: Sequence[str], config_dir: str | Path | None, workers: Workers) -> Diff:
    # Imported here, so that a live diff does not wait for the launcher.
    from twinrun.launch.plan.recordings import as_recordings
    from twinrun.launch.plan.resolve import resolve
    from twinrun.workflows.experiment import Launch, planned_launch
    from twinrun.workflows.gate import refuse_untestable_change
    from twinrun.workflows.recorded_diff import advance_recordings, diff_of

    cluster = planned_launch(overrides, config_dir=config_dir, adapt=as_recordings)
    experiment, folder = cluster.request.experiment, cluster.request.folder
    if cluster.request.config.dry_run:
        raise InputError("A dry run has no answer. Leave dry_run out, or use `twinrun launch`.")
    refuse_untestable_change(cluster.request)
    settings = resolve(experiment, experiment.folder(workers.scratch), workers)
    with Launch(cluster, experiment, settings, {}, workers).runner() as runner:
        result = advance_recordings(runner)
    if result is None:
        logging.getLogger(__name__).info(f"Waiting for the jobs. To watch them: twinrun status {folder.path}")
        cluster.wait()
    return result or diff_of(experiment, folder)
