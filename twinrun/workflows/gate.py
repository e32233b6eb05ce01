"""Refuse, before any training, a launch that could not earn a pass."""

from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.results import Requirement
from twinrun.frameworks.differences import differences
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.protocol import Request
from twinrun.processes.variables import GPU_VARIABLE
from twinrun.workflows.question import NO_CHANGE


def check_requirement(requirement: Requirement, request: Request) -> None:
    """Refuse, before any training, a launch that could not meet it."""
    if request.config.dry_run:
        raise InputError("A dry run has no verdict to require. Leave out --require or dry_run.")
    # Two commits that differ only in their docs may pass.
    has_one_arm = all(planned.measures_only_noise for planned in request.experiment.comparisons)
    if has_one_arm and not differences(request.config):
        raise InputError(NO_CHANGE)
    refuse_untestable_change(request)
    declared = {
        metric for comparison in request.experiment.comparisons for metric in comparison.analysis.metrics
    }
    if requirement != "equivalent" and declared <= set(metrics.OF_A_GPU):
        raise InputError(
            f"--require {requirement} needs a loss among the metrics. Require `equivalent` instead."
        )


def refuse_untestable_change(request: Request) -> None:
    """Refuse a change that these runs would not exercise. For a verdict, that is only a caveat."""
    for planned in request.experiment.comparisons:
        if reason := trainer_of(planned.baseline[0]).why_untested(*planned.runs(1)):
            raise InputError(reason)
    config = request.config
    ours, theirs = (config.variables_of(arm) for arm in (config.baseline, config.arm))
    idle = [
        name for name in ours | theirs if ours.get(name) != theirs.get(name) and GPU_VARIABLE.fullmatch(name)
    ]
    if idle and any(run.device == "cpu" for run in request.experiment.arms()):
        raise InputError(
            f"The arms differ in {', '.join(idle)}, which has no effect on a CPU, so they cannot pass here. "
            "Set it alike in both arms to ask about the rest, or train on GPUs."
        )
