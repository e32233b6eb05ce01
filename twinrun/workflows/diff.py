"""Run two arms for a few steps, and find where they first differ."""

import shlex
from dataclasses import replace
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.frameworks.protocol import LiveDiffing
from twinrun.frameworks.trainers import trainer_named
from twinrun.processes.workers import Workers, started
from twinrun.secrets import redactor
from twinrun.workflows.question import one_comparison


def diff(*overrides: str, config_dir: str | Path | None = None, workers: Workers | None = None) -> Diff:
    """Find the first stage at which two arms differ. The overrides are those of `launch`."""
    config = one_comparison(overrides, config_dir)
    trainer = trainer_named(config.trainer.name)
    if not isinstance(trainer, LiveDiffing):
        raise InputError(
            f"This needs Megatron, and the trainer is {config.trainer.name}. To look inside any other "
            "trainer, add record=1 to a launch, or use `twinrun record`."
        )
    with started(workers) as running:
        result = trainer.diff(config, running)
    command = ["twinrun", "diff", *(["--config-dir", str(config_dir)] if config_dir else []), *overrides]
    return replace(result, reproduce=shlex.join(map(redactor(), command)) if result.stage else None)
