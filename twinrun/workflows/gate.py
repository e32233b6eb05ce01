"""What `launch --require` asks of an experiment's result."""

from twinrun.analysis.comparing.gates import Gate
from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.results import ComparisonResult, Requirement, Result
from twinrun.launch.protocol import Request
from twinrun.processes.variables import GPU_VARIABLE
from twinrun.report.words import content
from twinrun.wording import amount


def check_requirement(requirement: Requirement, request: Request) -> None:
    """Refuse, before any training, a launch that could not meet it."""
    if request.config.dry_run:
        raise InputError("A dry run has no verdict to require. Leave out --require or dry_run.")
    refuse_untested_variables(request)
    declared = {metric for each in request.experiment.comparisons for metric in each.analysis.metrics}
    if requirement != "equivalent" and declared <= set(metrics.OF_A_GPU):
        raise InputError(
            f"--require {requirement} needs a loss among the metrics. Require `equivalent` instead."
        )


def refuse_untested_variables(request: Request) -> None:
    """A verdict may mention them as a caveat. A gate must not pass what it did not test."""
    config = request.config
    ours, theirs = (config.model.env | arm.env for arm in (config.baseline, config.arm))
    idle = [
        name for name in ours | theirs if ours.get(name) != theirs.get(name) and GPU_VARIABLE.fullmatch(name)
    ]
    if idle and any(run.device == "cpu" for run in request.experiment.arms()):
        raise InputError(
            f"The arms differ in {', '.join(idle)}, which has no effect on a CPU, so they cannot pass here. "
            "Set it alike in both arms to ask about the rest, or train on GPUs."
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
