"""Audit two arms' update rules, for `audit`, `diff` and `launch`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrun.analysis.tensors.rules import compare_rules
from twinrun.configs.compose import Composed, compose
from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError, about_arm
from twinrun.formats.audit import Audit
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.megatron.probes.portable import (
    Portable,
    arms_to_audit,
    name_weights_differently,
    portable,
)
from twinrun.frameworks.trainers import trainer_named
from twinrun.launch.plan.experiment import Experiment
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers, started

_BUILD_SECONDS = 600
_IS_THE_AUDITS_OWN = re.compile(r"\b(meta|fake)\b|cannot be acted on here", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class _AuditFile:
    comparisons: dict[str, Audit]


def audit(*overrides: str, config_dir: str | Path | None = None, workers: Workers | None = None) -> Audit:
    """Find the weights whose update rule differs between two arms. The overrides are those of `launch`."""
    baseline, candidate = arms_to_audit(one_comparison(overrides, config_dir))
    with started(workers) as running:
        return _audit_runs(running, baseline, candidate)


def only_comparison(composed: Composed) -> Config:
    if len(composed.comparisons) > 1:
        raise InputError(
            f"That experiment has {len(composed.comparisons)} comparisons, and this command takes one. "
            "Give its overrides, such as arm=gtp64 optimizer=muon."
        )
    (config,) = composed.comparisons.values()
    return config


def one_comparison(overrides: Sequence[str], config_dir: str | Path | None) -> Config:
    """The config of two arms that can be audited."""
    config = only_comparison(compose(overrides, config_dir=Path(config_dir) if config_dir else None))
    refuse_another_trainer(config)
    return config


def refuse_another_trainer(config: Config) -> None:
    if not trainer_named(config.trainer.name).can_be_audited:
        raise InputError(
            f"This needs Megatron, and the trainer is {config.trainer.name}. To look inside any other "
            "trainer, add record=1 to a launch, or use `twinrun record`."
        )


def audits_before_launch(
    workers: Workers, experiment: Experiment, folder: ExperimentFolder
) -> dict[str, Audit]:
    """Each comparison's audit. On GPUs, an arm that cannot be built here is not checked, and still trains."""
    # The folder's name stands for the arms, so an audit that was made still holds.
    made = {name: each for name, each in stored_audits(folder).items() if each.parameters_compared}
    for planned in (each for each in experiment.comparisons if each.name not in made):
        baseline, candidate = planned.runs(1)
        try:
            made[planned.name] = _audit_runs(workers, baseline, candidate)
        except InputError as error:
            # Only the audit builds without memory, so a failure of that alone says nothing of the runs.
            if candidate.device == "cpu" and not _IS_THE_AUDITS_OWN.search(str(error)):
                raise
            made[planned.name] = Audit(baseline.arm, candidate.arm, [], 0, [], [], [f"Everything. {error}"])
    return made


def store_audits(audits: Mapping[str, Audit], folder: ExperimentFolder) -> None:
    write_json(folder.audit, {"comparisons": {name: each.to_json() for name, each in audits.items()}})


def stored_audits(folder: ExperimentFolder) -> dict[str, Audit]:
    """Each comparison's audit, from the launch. Empty if there was none."""
    return read_as(_AuditFile, folder.audit).comparisons if folder.audit.exists() else {}


def _audit_runs(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> Audit:
    arms = portable([dataclasses.replace(run, device="cpu", ranks="real") for run in (baseline, candidate)])
    result = compare_rules(*observe(workers, arms.runs))
    if not result.findings:
        refuse_if_the_change_was_left_out(arms)
    return dataclasses.replace(result, not_checked=[*result.not_checked, *arms.not_checked])


def observe(workers: Workers, runs: Sequence[RunSpec]) -> list[dict[str, Any]]:
    observing, is_fused = harness.megatron.update_rules.observe, name_weights_differently(runs)
    tasks = [workers.start(run, call(observing, spec=run.to_json(), fused_names=is_fused)) for run in runs]
    observed = []
    for run, task in zip(runs, tasks, strict=True):
        with about_arm(run.arm):
            try:
                observed.append({"name": run.arm, **task.result(_BUILD_SECONDS)})
            except RunFailedError as error:
                raise InputError(f"Its model cannot be built here: {error}") from None
    return observed


def refuse_if_the_change_was_left_out(arms: Portable) -> None:
    """Arms that have lost a part of their difference can show a fault, but not the lack of one."""
    if arms.erased:
        raise InputError(
            f"The arms differ in {', '.join(arms.erased)}, which cannot be acted on here. Without that they "
            "show no difference, which is no answer to your question. Set it alike in both arms to ask about "
            "the rest, or use `twinrun launch` where it has an effect."
        )
