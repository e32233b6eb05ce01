"""Audit two arms' update rules, for `audit`, `diff` and `launch`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from twinrun.analysis.tensors.rules import compare_rules
from twinrun.analysis.tensors.terminal import print_not_checked
from twinrun.analysis.terminal import print_line, print_table
from twinrun.analysis.wording import plural
from twinrun.errors import InputError, RunFailedError
from twinrun.launch.experiment import load_as
from twinrun.launch.portable import Portable, portable
from twinrun.launch.run_spec import about
from twinrun.launch.workers import Workers
from twinrun.spec import RunSpec
from twinrun.store import ExperimentFolder

_BUILD_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class _Audits:
    comparisons: dict[str, dict[str, Any]]


def audit_before_launch(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> dict[str, Any]:
    """The audit's JSON. An arm that cannot be built is listed as not checked, so nothing blocks a launch."""
    try:
        return audit(workers, baseline, candidate)
    except InputError as error:
        return {
            "baseline": baseline.arm,
            "candidate": candidate.arm,
            "findings": [],
            "parameters_compared": 0,
            "notes": [],
            "records": [],
            "not_checked": [f"Everything. {error}"],
        }


def stored_audits(folder: ExperimentFolder) -> dict[str, Any]:
    """Each comparison's audit, from the launch. Empty if there was none."""
    if not folder.audit.exists():
        return {}
    return load_as(_Audits, folder.audit).comparisons


def audit(workers: Workers, baseline: RunSpec, candidate: RunSpec) -> dict[str, Any]:
    arms = portable([dataclasses.replace(run, device="cpu") for run in (baseline, candidate)])
    result = compare_rules(*observe(workers, arms.runs))
    refuse_silence(arms, result["findings"])
    result["not_checked"] += arms.not_checked
    return {"baseline": baseline.arm, "candidate": candidate.arm, **result}


def observe(workers: Workers, runs: Sequence[RunSpec]) -> list[dict[str, Any]]:
    target = "twinrun.harness.megatron.update_rules:observe"
    tasks = [workers.start(run, target, {"spec": run.to_json()}) for run in runs]
    observed = []
    for run, task in zip(runs, tasks, strict=True):
        with about(run.arm):
            try:
                observed.append(task.future.result(_BUILD_SECONDS))
            except (RunFailedError, TimeoutError) as error:
                task.kill()
                raise InputError(
                    f"Its model cannot be built here: {str(error) or 'it took too long'}"
                ) from None
    return observed


def refuse_silence(arms: Portable, findings: Sequence[object]) -> None:
    """Layers that stand in for others can show a difference, but not the lack of one."""
    if arms.missing and not findings:
        removals = " ".join(f"+flags.{name}=null" for name in arms.missing)
        raise InputError(
            "This model needs Transformer Engine, which needs a GPU. With Megatron's own layers in its place "
            f"the arms show no difference, which is no answer for your model. To accept that, add {removals}"
        )


def print_audit(console: Console, result: Mapping[str, Any], *, brief: bool = False) -> None:
    """`brief` leaves out the notes and what was not checked, unless that is everything."""
    title = f"Audit of {result['candidate']} against {result['baseline']}"
    findings, compared = result["findings"], plural(result["parameters_compared"], "parameter")
    if not result["parameters_compared"]:
        print_line(console, f"{title}: not done", "yellow")
    elif findings:
        differing = len({name for finding in findings for name in finding["parameters"]})
        print_line(console, f"{title}: another update rule for {differing} of {compared}", "bold red")
        _print_findings(console, result)
    else:
        print_line(console, f"{title}: no findings in the update rules of {compared}", "bold")
        print_line(console, "That does not show that the arms train alike.")
    for record in result["records"]:
        more = f" (and {record['count'] - 1} like it)" if record["count"] > 1 else ""
        print_line(
            console, f"Megatron's {record['level']} in {result[record['arm']]}: {record['message']}{more}"
        )
    if not brief:
        for note in result["notes"]:
            print_line(console, note)
    if not brief or not result["parameters_compared"]:
        print_not_checked(console, result["not_checked"])


def _print_findings(console: Console, result: Mapping[str, Any]) -> None:
    # A name has a line of its own, since a narrow column would break it in two.
    by_parameter: dict[str, list[list[str]]] = {}
    for each in result["findings"]:
        by_parameter.setdefault(each["parameter"], []).append(
            [each["rule"], each["baseline"], each["candidate"]]
        )
    alike: dict[str, list[str]] = {}
    for name, rules in by_parameter.items():
        alike.setdefault(repr(sorted(rules)), []).append(name)
    for names in alike.values():
        console.print()
        for name in names:
            print_line(console, name, "bold")
        print_table(
            console, ["rule", result["baseline"], result["candidate"]], sorted(by_parameter[names[0]])
        )
    console.print()
