"""Run two arms of Megatron for a few steps, stage by stage, and find where they first differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from twinrun.analysis.tensors.rules import STEP, compare_rules
from twinrun.analysis.tensors.section import TracedArms
from twinrun.analysis.tensors.stages import combined, compare_stages
from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.audit import RuleFinding
from twinrun.formats.diff import Diff, Finding, Shrunken
from twinrun.formats.tensor_names import grouped
from twinrun.formats.trace import CHOICES, STAGES, TOKEN_LOSSES
from twinrun.frameworks.megatron.probes import diff_plan
from twinrun.frameworks.megatron.probes.audit import observe, refuse_if_the_change_was_left_out
from twinrun.frameworks.megatron.probes.diff_runs import Tracer
from twinrun.frameworks.megatron.probes.portable import Portable, name_weights_differently
from twinrun.processes.workers import Workers
from twinrun.wording import plural

_NEVER_CHECKED = "Differences within the tolerances, and any that needs more steps to show."
_EMULATED_STAGES = STAGES[STAGES.index("update") :]


def live_diff(config: Config, workers: Workers) -> Diff:
    """Make one pass for each plan, up to the first that finds a difference."""
    passes = []
    for plan in diff_plan.plan_diffs(config):
        passes.append(_diff_one_pass(workers, plan))
        if passes[-1].stage:
            break
    last = passes[-1]
    return replace(
        last,
        stages=last.stages if last.stage else combined([one.stages for one in passes]),
        method="\n".join(one.method for one in passes),
        shrunken=[shrunken for one in passes for shrunken in one.shrunken],
        not_checked=list(dict.fromkeys(gap for one in passes for gap in one.not_checked)),
    )


def _diff_one_pass(workers: Workers, plan: diff_plan.DiffPlan) -> Diff:
    baseline, candidate = plan.arms.runs
    observed = observe(workers, plan.to_audit())
    for run, arm in zip(plan.arms.runs, observed, strict=True):
        diff_plan.check_size(run, arm)
    steps = diff_plan.steps(plan.arms.runs, observed[0])
    rules = compare_rules(*observed).findings
    try:
        result = _compare(workers, plan.arms, steps)
    except RunFailedError:
        if not (raising := [rule for rule in rules if rule.rule == STEP]):
            raise
        result = _diff_from_failed_step(raising)
    except InputError as error:
        if plan.fewer_shards:
            raise InputError(f"{error} Real ranks fit here in a smaller layout, such as arm=gtp2.") from None
        raise
    if plan.fewer_shards:
        result = _merge_emulated_and_real(
            result, _compare(workers, plan.fewer_shards, steps), candidate.world_size
        )
    elif baseline.ranks == "emulated":
        result = result.also_not_checked(
            "All communication, since the ranks were emulated. Leave out ranks=emulated."
        )
    if not result.findings:
        refuse_if_the_change_was_left_out(plan.arms)

    result = replace(
        result,
        baseline=baseline.arm,
        candidate=candidate.arm,
        findings=[_with_audit_signatures(finding, rules) for finding in result.findings],
    ).also_not_checked(*_audit_only_findings(result, rules), *plan.arms.not_checked, _NEVER_CHECKED)
    if baseline.device == "cpu":
        result = result.also_not_checked("GPU kernels and NCCL: the arms ran on the CPU.")
    if plan.shrunken:
        result = replace(
            result,
            shrunken=[Shrunken(plan.shrunken.layout, plan.shrunken.changes)],
            method=f"{plan.shrunken.layout}: {result.method}",
        ).also_not_checked(
            "The recipe's full sizes and degrees, since it was shrunk. For those, record it on your cluster: "
            "`twinrun launch ... cluster=slurm steps=3 record=3`."
        )
    return result


def _compare(workers: Workers, arms: Portable, steps: list[dict[str, Any]]) -> Diff:
    baseline, candidate = arms.runs
    with Tracer(workers, steps, name_weights_differently(arms.runs)) as tracer:
        expected, baseline_facts = tracer.baseline(baseline)
        recorded, facts = tracer.candidate(candidate)
        moved = [name for name, value in facts["draws"].items() if value != baseline_facts["draws"][name]]
        traces = TracedArms(baseline=expected, candidate=recorded, facts=facts, is_drawn_alike=not moved)
        result = compare_stages(traces, len(steps), tracer.reruns(baseline))
    if tracer.resume_failure and not result.stage:
        raise RunFailedError(
            "An unbroken run shows no difference, but saving and resuming failed, so there is no answer. "
            f"{tracer.resume_failure}"
        )
    if tracer.resume_failure:
        result = result.also_not_checked(f"Saving and resuming, which failed. {tracer.resume_failure}")
    else:
        result = _mark_findings_after_resume(result, first_resumed_step=len(steps) - 1)
    vocabularies = [arm["draws"]["padded vocabulary"] for arm in (facts, baseline_facts)]
    if len(set(vocabularies)) > 1:
        padding = "Megatron pads the vocabulary to {}, and to {} in the baseline, and masks no padding"
        findings = [
            _with_signatures(finding, padding.format(*vocabularies))
            if finding.parameter == TOKEN_LOSSES
            else finding
            for finding in result.findings
        ]
        result = replace(result, findings=findings)
    if reason := diff_plan.why_routing_depends_on_the_layout(candidate):
        findings = [
            _with_signatures(finding, reason) if finding.block == CHOICES else finding
            for finding in result.findings
        ]
        result = replace(result, findings=findings)
    if moved:
        result = result.also_not_checked(
            f"Initial weights, beyond their spread and their replicas: with another {moved[0]}, Megatron "
            "draws other numbers from the same seed. The candidate was given the baseline's."
        )
    method = f"{len(steps)} steps on {plural(candidate.world_size, f'{candidate.ranks} rank')}"
    if result.reruns:
        method += f", with tolerances from {plural(result.reruns, 'rerun')} of the baseline"
    return replace(result, method=f"{method}.")


def _mark_findings_after_resume(result: Diff, first_resumed_step: int) -> Diff:
    """Mark the findings that follow the candidate's resume.

    A finding at `state` says for itself whether it is of a resume.
    """
    findings = [
        _with_signatures(finding, "the candidate was resumed just before this step")
        if finding.stage != "state" and (finding.step or 0) >= first_resumed_step
        else finding
        for finding in result.findings
    ]
    return replace(result, findings=findings)


def _diff_from_failed_step(rules: Sequence[RuleFinding]) -> Diff:
    """Build a diff for an arm that failed in its first step, from the weights that the audit names."""
    return Diff(
        stage="update",
        findings=[
            Finding(stage="update", parameter=name, relative_difference=None, tolerance=0.0, step=1)
            for rule in rules
            for name in rule.parameters
        ],
        stages=[],
        method="One arm could not take its first step. The audit names the weights at which it stops.",
        not_checked=["Every other stage, since that arm recorded no whole step."],
    )


def _merge_emulated_and_real(emulated: Diff, real: Diff, ranks: int) -> Diff:
    """Merge the diff on emulated ranks with that on real ones.

    The update rule is that of the full layout. The stages before it also count on fewer, real ranks.
    """

    def place(result: Diff) -> int:
        return STAGES.index(result.stage) if result.stage else len(STAGES)

    is_earlier = place(real) < place(emulated) and real.stage not in _EMULATED_STAGES
    gaps = [f"Communication among all {ranks} ranks, which is more than this machine can run."]
    if real.stage in _EMULATED_STAGES and not emulated.stage:
        names = ", ".join(grouped(real.parameters))
        gaps.append(f"Why the {real.stage} of {names} differs on the real ranks alone. Try arm=gtp2.")
    in_full = {row.stage for row in emulated.stages if row.stage in _EMULATED_STAGES or row.differing}
    return replace(
        real if is_earlier else emulated,
        stages=[
            (full if full.stage in in_full else few)
            for full, few in zip(emulated.stages, real.stages, strict=True)
        ],
        layers=[cell for cell in emulated.layers if cell.stage in in_full]
        + [cell for cell in real.layers if cell.stage not in in_full],
        method=f"{emulated.method} For communication, the same with GTP at 2: {real.method}",
        not_checked=list(dict.fromkeys([*gaps, *emulated.not_checked, *real.not_checked])),
    )


def _with_audit_signatures(finding: Finding, rules: Sequence[RuleFinding]) -> Finding:
    reasons = [
        f"{rule.rule} is {rule.candidate!r}, and {rule.baseline!r} in the baseline"
        for rule in rules
        if finding.stage == "update" and finding.parameter in rule.parameters
    ]
    return _with_signatures(finding, *reasons)


def _with_signatures(finding: Finding, *signatures: str) -> Finding:
    joined = "; ".join(filter(None, [finding.signature, *signatures]))
    return finding if finding.is_block else replace(finding, signature=joined or None)


def _audit_only_findings(result: Diff, rules: Sequence[RuleFinding]) -> Iterator[str]:
    if not result.stage and rules:
        kinds = ", ".join(dict.fromkeys(rule.rule for rule in rules))
        yield f"What `twinrun audit` finds, which did not show in these steps: another {kinds}."
