"""Audit two arms' update rules, for `audit`, `check` and `launch`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.audit import Audit
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.protocol import Auditing
from twinrun.frameworks.trainers import trainer_named, trainer_of
from twinrun.launch.plan.experiment import Experiment
from twinrun.processes.workers import Workers, started
from twinrun.workflows.question import one_comparison


@dataclasses.dataclass(frozen=True)
class _AuditFile:
    comparisons: dict[str, Audit]


def audit(*overrides: str, config_dir: str | Path | None = None, workers: Workers | None = None) -> Audit:
    """Find the weights whose update rule differs between two arms. The overrides are those of `launch`."""
    config = one_comparison(overrides, config_dir)
    trainer = trainer_named(config.trainer.name)
    if not isinstance(trainer, Auditing):
        raise InputError(
            f"This needs Megatron, and the trainer is {trainer.name}. The diff works for any PyTorch job."
        )
    with started(workers) as running:
        return trainer.audit(config, running)


def audits_before_launch(
    workers: Workers, experiment: Experiment, folder: ExperimentFolder
) -> dict[str, Audit]:
    """Audit each comparison whose trainer can be audited."""
    # The folder's name stands for the arms, so an audit that was made still holds.
    audits = {name: stored for name, stored in stored_audits(folder).items() if stored.parameters_compared}
    for planned in experiment.comparisons:
        trainer = trainer_of(planned.baseline[0])
        if planned.name not in audits and isinstance(trainer, Auditing):
            baseline, candidate = planned.runs(1)
            audits[planned.name] = trainer.audit_planned(baseline, candidate, workers)
    return audits


def store_audits(audits: Mapping[str, Audit], folder: ExperimentFolder) -> None:
    write_json(folder.audit, {"comparisons": {name: made.to_json() for name, made in audits.items()}})


def stored_audits(folder: ExperimentFolder) -> dict[str, Audit]:
    """Return each comparison's audit from the launch, or nothing if there was none."""
    return read_as(_AuditFile, folder.audit).comparisons if folder.audit.exists() else {}
