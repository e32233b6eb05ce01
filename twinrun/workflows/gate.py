"""What `launch --require` asks of an experiment's result."""

from twinrun.analysis.comparing.gates import Gate
from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.results import ComparisonResult, Requirement, Result
from twinrun.launch.protocol import Request
from twinrun.report.words import content
from twinrun.wording import amount


def check_requirement(requirement: Requirement, request: Request) -> None:
    """Refuse, before any training, a launch that could not meet it."""
    if request.config.dry_run:
        raise InputError("A dry run has no verdict to require. Leave out --require or dry_run.")
    declared = {metric for each in request.experiment.comparisons for metric in each.analysis.metrics}
    if requirement != "equivalent" and declared <= set(metrics.OF_A_GPU):
        raise InputError(
            f"--require {requirement} needs a loss among the metrics. Require `equivalent` instead."
        )


def gate_of(result: Result, requirement: Requirement) -> Gate:
    """Every comparison must meet it, but for those whose metric has no good direction."""
    gated = [each for each in result.comparisons if requirement in each.meets]
    lines = []
    for each in result.comparisons:
        which = f" for {each.name}" * (len(result.comparisons) > 1)
        lines.append(f"--require {requirement}{which} {_outcome(each, requirement)}")
    return Gate(bool(gated) and all(each.meets[requirement] for each in gated), lines)


def _outcome(comparison: ComparisonResult, requirement: Requirement) -> str:
    if requirement not in comparison.meets:
        return "does not apply: the metric has no known good direction."
    if not comparison.meets[requirement]:
        return f"failed: the verdict is {content.verdict(comparison)}. {comparison.reason}"
    if requirement != "no-regression":
        return "passed."
    size = comparison.largest_regression
    shown = "any size" if size is None else f"up to {amount(size, comparison.unit)}"
    return f"passed. A regression of {shown} could have passed."
