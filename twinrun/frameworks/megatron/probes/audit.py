"""Build two arms without memory for their tensors, and compare the update rule of each weight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from twinrun.analysis.tensors.rules import compare_rules
from twinrun.errors import InputError, RunFailedError, about_arm
from twinrun.formats.audit import Audit
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.megatron.probes.portable import Portable, name_weights_differently, portable
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers

_BUILD_SECONDS = 600


class ProbeLimitError(InputError):
    """The audit or the diff cannot answer, though the arms themselves may train."""


def audit_runs(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> Audit:
    arms = portable([dataclasses.replace(run, device="cpu", ranks="real") for run in (baseline, candidate)])
    result = compare_rules(*observe(workers, arms.runs))
    if not result.findings:
        refuse_if_the_change_was_left_out(arms)
    return dataclasses.replace(result, not_checked=[*result.not_checked, *arms.not_checked])


def audit_before_training(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> Audit:
    """Audit two runs, and raise only an error that their training would meet too."""
    try:
        return audit_runs(workers, baseline, candidate)
    except InputError as error:
        if candidate.device == "cpu" and not isinstance(error, ProbeLimitError):
            raise
        return Audit(baseline.arm, candidate.arm, [], 0, [], [], [f"Everything. {error}"])


def observe(workers: Workers, runs: Sequence[RunSpec]) -> list[dict[str, Any]]:
    """Return each arm's update rules and sizes."""
    observing, is_fused = harness.megatron.update_rules.observe, name_weights_differently(runs)
    tasks = [workers.start(run, call(observing, spec=run.to_json(), fused_names=is_fused)) for run in runs]
    observed = []
    for run, task in zip(runs, tasks, strict=True):
        try:
            with about_arm(run.arm):
                observed.append({"name": run.arm, **task.result(_BUILD_SECONDS)})
        except RunFailedError as error:
            raise ProbeLimitError(f"Arm {run.arm}: Its model cannot be built here. {error}") from None
    return observed


def refuse_if_the_change_was_left_out(arms: Portable) -> None:
    """Refuse arms that lost a part of their difference: they can show a fault, but not the lack of one."""
    if arms.erased:
        raise ProbeLimitError(
            f"The arms differ in {', '.join(arms.erased)}, which cannot be acted on here. Without that they "
            "show no difference, which is no answer to your question. Set it alike in both arms to ask about "
            "the rest, or use `twinrun launch` where it has an effect."
        )
