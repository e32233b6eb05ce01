"""The one loop of an experiment, on any cluster: judge what is there, and train what is missing."""

from twinrun.errors import InputError
from twinrun.formats.results import Result
from twinrun.launch.protocol import Runner
from twinrun.workflows.verdict import judge


def advance(runner: Runner) -> Result | None:
    """Train until there is a result, and store it. None if a scheduler will call this again later."""
    experiment, folder = runner.experiment, runner.folder
    while (judgement := judge(experiment, folder)).result is None:
        needed = runner.first(judgement.needed)
        if refusal := runner.refusal(needed):
            judgement = judge(experiment, folder, no_more_runs=f"No more runs were added: {refusal}")
            if judgement.result is None:
                raise InputError(
                    f"{refusal} Raise the budget and launch again: what has been trained is kept."
                )
            break
        if not runner.train(needed):
            return None
    assert judgement.result
    judgement.result.save(folder.result)
    return judgement.result
