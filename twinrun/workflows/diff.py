"""Run two arms for a few steps, and find where they first differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinrun.analysis.tensors.names import grouped
from twinrun.analysis.tensors.rules import STEP, compare_rules
from twinrun.analysis.tensors.section import Arms
from twinrun.analysis.tensors.stages import combined, compare_stages
from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.trace import STAGES, TOKEN_LOSSES
from twinrun.frameworks.megatron.probes import diff_plan
from twinrun.frameworks.megatron.probes.diff_runs import Tracer
from twinrun.frameworks.megatron.probes.portable import Portable, name_weights_differently
from twinrun.processes.workers import Workers
from twinrun.wording import plural
from twinrun.workflows.audit import observe, refuse_silence

_NEVER_CHECKED = ("Differences within the tolerances, and any that needs more steps to show.",)
_EMULATED_STAGES = STAGES[STAGES.index("update") :]


def diff(workers: Workers, config: Config) -> dict[str, Any]:
    """With several passes, the first that finds a difference is the answer."""
    results = []
    for plan in diff_plan.plan_diffs(config):
        results.append(_one_pass(workers, plan))
        if results[-1]["stage"]:
            break
    if len(results) == 1:
        return results[0]
    return {
        **results[-1],
        "stages": results[-1]["stages"]
        if results[-1]["stage"]
        else combined([each["stages"] for each in results]),
        "method": "\n".join(each["method"] for each in results),
        "shrunken": [one for each in results for one in each["shrunken"]],
        "not_checked": list(dict.fromkeys(gap for each in results for gap in each["not_checked"])),
    }


def _one_pass(workers: Workers, plan: diff_plan.DiffPlan) -> dict[str, Any]:
    baseline, candidate = plan.arms.runs
    observed = observe(workers, plan.to_audit())
    for run, arm in zip(plan.arms.runs, observed, strict=True):
        diff_plan.check_size(run, arm)
    steps = diff_plan.steps(observed[0])
    rules = compare_rules(*observed)["findings"]
    try:
        result = _compare(workers, plan.arms, steps)
    except RunFailedError:
        if not (raising := [rule for rule in rules if rule["rule"] == STEP]):
            raise
        result = _of_a_step_that_raises(raising)
    except InputError as error:
        if plan.fewer_shards:
            raise InputError(f"{error} Real ranks fit here in a smaller layout, such as arm=gtp2.") from None
        raise
    if plan.fewer_shards:
        result = _with_communication(
            result, _compare(workers, plan.fewer_shards, steps), candidate.world_size
        )
    elif baseline.ranks == "emulated":
        result["not_checked"].append(
            "All communication, since the ranks were emulated. Leave out ranks=emulated."
        )
    refuse_silence(plan.arms, result["findings"])

    _explain(result["findings"], rules)
    result["not_checked"] += [*_unseen(result, rules), *plan.arms.not_checked, *_NEVER_CHECKED]
    if baseline.device == "cpu":
        result["not_checked"].append("GPU kernels and NCCL: the arms ran on the CPU.")
    result["shrunken"] = []
    if plan.shrunken:
        result["shrunken"].append({"layout": plan.shrunken.layout, "changes": plan.shrunken.changes})
        result["method"] = f"{plan.shrunken.layout}: {result['method']}"
        result["not_checked"].append("The recipe's full sizes and degrees, since it was shrunk.")
    return {"baseline": baseline.arm, "candidate": candidate.arm, **result}


def _compare(workers: Workers, arms: Portable, steps: list[dict[str, Any]]) -> dict[str, Any]:
    baseline, candidate = arms.runs
    with Tracer(workers, steps, name_weights_differently(arms.runs)) as tracer:
        expected, baseline_facts = tracer.baseline(baseline)
        recorded, facts = tracer.candidate(candidate)
        moved = [name for name, value in facts["draws"].items() if value != baseline_facts["draws"][name]]
        traces = Arms(baseline=expected, candidate=recorded, facts=facts, is_drawn_alike=not moved)
        result = compare_stages(traces, len(steps), tracer.reruns(baseline))
    if tracer.resume_failure and not result["stage"]:
        raise RunFailedError(
            "An unbroken run shows no difference, but saving and resuming failed, so there is no answer. "
            f"{tracer.resume_failure}"
        )
    if tracer.resume_failure:
        result["not_checked"].append(f"Saving and resuming, which failed. {tracer.resume_failure}")
    vocabularies = [each["draws"]["padded vocabulary"] for each in (facts, baseline_facts)]
    for finding in result["findings"] if len(set(vocabularies)) > 1 else ():
        if finding["parameter"] == TOKEN_LOSSES:
            padding = "Megatron pads the vocabulary to {}, and to {} in the baseline, and masks no padding"
            finding["signature"] = "; ".join(
                filter(None, [finding["signature"], padding.format(*vocabularies)])
            )
    if moved:
        result["not_checked"].append(
            f"Initial weights, beyond their spread and their replicas: with another {moved[0]}, Megatron "
            "draws other numbers from the same seed. The candidate was given the baseline's."
        )
    method = f"{len(steps)} steps on {plural(candidate.world_size, f'{candidate.ranks} rank')}"
    if result["reruns"]:
        method += f", with tolerances from {result['reruns']} reruns of the baseline"
    return {**result, "method": f"{method}."}


def _of_a_step_that_raises(rules: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An arm failed, and the audit knows at which weights. `_explain` adds its words."""
    finding = {"stage": "update", "block": None, "relative_difference": None, "tolerance": 0.0, "step": 1}
    return {
        "stage": "update",
        "findings": [
            {**finding, "parameter": name, "signature": None} for rule in rules for name in rule["parameters"]
        ],
        "reruns": 0,
        "following": [],
        "stages": [],
        "method": "One arm could not take its first step. The audit names the weights at which it stops.",
        "not_checked": ["Every other stage, since that arm recorded no whole step."],
    }


def _with_communication(emulated: dict[str, Any], real: dict[str, Any], ranks: int) -> dict[str, Any]:
    """The update rule is that of the full layout. The stages before it also count on fewer, real ranks."""

    def place(result: Mapping[str, Any]) -> int:
        return STAGES.index(result["stage"]) if result["stage"] else len(STAGES)

    is_earlier = place(real) < place(emulated) and real["stage"] not in _EMULATED_STAGES
    gaps = [f"Communication among all {ranks} ranks, which is more than this machine can run."]
    if real["stage"] in _EMULATED_STAGES and not emulated["stage"]:
        names = grouped(dict.fromkeys(finding["parameter"] for finding in real["findings"]))
        gaps.append(
            f"Why the {real['stage']} of {', '.join(names)} differs on the real ranks alone. Try arm=gtp2."
        )
    return {
        **(real if is_earlier else emulated),
        "stages": [
            (full if full["stage"] in _EMULATED_STAGES or full["differing"] else few)
            for full, few in zip(emulated["stages"], real["stages"], strict=True)
        ],
        "method": f"{emulated['method']} For communication, the same with GTP at 2: {real['method']}",
        "not_checked": list(dict.fromkeys([*gaps, *emulated["not_checked"], *real["not_checked"]])),
    }


def _explain(findings: Sequence[dict[str, Any]], rules: Sequence[Mapping[str, Any]]) -> None:
    """Add the audit's reason for a different update to its signature."""
    for finding in findings:
        if finding["stage"] == "update" and "signature" in finding:
            reasons = [
                f"{rule['rule']} is {rule['candidate']!r}, and {rule['baseline']!r} in the baseline"
                for rule in rules
                if finding["parameter"] in rule["parameters"]
            ]
            finding["signature"] = "; ".join(filter(None, [finding["signature"], *reasons])) or None


def _unseen(result: Mapping[str, Any], rules: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if not result["stage"] and rules:
        kinds = ", ".join(dict.fromkeys(rule["rule"] for rule in rules))
        yield f"What `twinrun audit` finds, which did not show in these steps: another {kinds}."
