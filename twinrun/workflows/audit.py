"""Audit two arms' update rules, for `audit`, `diff` and `launch`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from twinrun.analysis.tensors.rules import compare_rules
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.audit import Audit
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_as, write_json
from twinrun.frameworks.megatron.arms.run_spec import about
from twinrun.frameworks.megatron.probes.portable import Portable, name_weights_differently, portable
from twinrun.launch.plan.experiment import Experiment
from twinrun.processes.workers import Workers

_BUILD_SECONDS = 600
_IS_THE_AUDITS_OWN = re.compile(r"\b(meta|fake)\b|cannot be acted on here", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class _AuditFile:
    comparisons: dict[str, Audit]


def audits_before_launch(
    workers: Workers, experiment: Experiment, folder: ExperimentFolder
) -> dict[str, Any]:
    """Each comparison's audit. On GPUs, an arm that cannot be built here is not checked, and still trains."""
    # The folder's name stands for the arms, so an audit that was made still holds.
    made = {name: each for name, each in stored_audits(folder).items() if each["parameters_compared"]}
    for planned in (each for each in experiment.comparisons if each.name not in made):
        baseline, candidate = planned.runs(1)
        try:
            made[planned.name] = audit(workers, baseline, candidate)
        except InputError as error:
            # Only the audit builds without memory, so a failure of that alone says nothing of the runs.
            if candidate.device == "cpu" and not _IS_THE_AUDITS_OWN.search(str(error)):
                raise
            not_done = Audit(baseline.arm, candidate.arm, [], 0, [], [], [f"Everything. {error}"])
            made[planned.name] = dataclasses.asdict(not_done)
    return made


def store_audits(audits: Mapping[str, Any], folder: ExperimentFolder) -> None:
    write_json(folder.audit, {"comparisons": audits})


def stored_audits(folder: ExperimentFolder) -> dict[str, Any]:
    """Each comparison's audit, from the launch. Empty if there was none."""
    audits = read_as(_AuditFile, folder.audit).comparisons if folder.audit.exists() else {}
    return {name: dataclasses.asdict(each) for name, each in audits.items()}


def audit(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> dict[str, Any]:
    arms = portable([dataclasses.replace(run, device="cpu", ranks="real") for run in (baseline, candidate)])
    result = compare_rules(*observe(workers, arms.runs))
    refuse_silence(arms, result["findings"])
    result["not_checked"] += arms.not_checked
    return {"baseline": baseline.arm, "candidate": candidate.arm, **result}


def observe(workers: Workers, runs: Sequence[RunSpec]) -> list[dict[str, Any]]:
    target = "twinrun.harness.megatron.update_rules:observe"
    options = {"fused_names": name_weights_differently(runs)}
    tasks = [workers.start(run, target, {"spec": run.to_json(), **options}) for run in runs]
    observed = []
    for run, task in zip(runs, tasks, strict=True):
        with about(run.arm):
            try:
                observed.append(task.result(_BUILD_SECONDS))
            except RunFailedError as error:
                raise InputError(f"Its model cannot be built here: {error}") from None
    return observed


def refuse_silence(arms: Portable, findings: Sequence[object]) -> None:
    """Arms that have lost a part of their difference can show a fault, but not the lack of one."""
    if arms.erased and not findings:
        raise InputError(
            f"The arms differ in {', '.join(arms.erased)}, which cannot be acted on here. Without that they "
            "show no difference, which is no answer to your question. Set it alike in both arms to ask about "
            "the rest, or use `twinrun launch` where it has an effect."
        )
