"""Find an experiment on disk, and its result."""

from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.wording import plural

DEFAULT_OUT = "outputs"


def find_experiment(given: str | None) -> ExperimentFolder:
    """Never guesses among several."""
    places = [Path(given).expanduser()] if given else [Path(), Path(DEFAULT_OUT)]
    for place in places:
        inside = place.glob("*" if place.resolve().name == "experiments" else "experiments/*")
        found = [path for path in (place, *sorted(inside)) if ExperimentFolder(path).plan.is_file()]
        if len(found) == 1:
            return ExperimentFolder(found[0].resolve())
        if found:
            listed = "".join(f"\n  {path}" for path in found)
            raise InputError(f"{place} holds {len(found)} experiments. Name one of them:{listed}")
    raise InputError(
        f"There is no experiment in {' or '.join(map(str, places))}. "
        "Give the folder that its launch printed, OUT/experiments/NAME."
    )


def stored_result(folder: ExperimentFolder) -> Result:
    """A launch may have ended between its last run and its verdict. This then stores the verdict."""
    if folder.result.exists():
        return Result.load(folder.result)
    # Imported here, so that showing a stored result does not wait for SciPy.
    from twinrun.launch.plan.experiment import Experiment
    from twinrun.workflows.verdict import judge

    judgement = judge(Experiment.load(folder), folder)
    if judgement.result is None:
        raise InputError(
            f"The experiment in {folder.path} has no result yet: {plural(len(judgement.needed), 'run')} must "
            "still end. Wait for them, or repeat its launch to resume."
        )
    judgement.result.save(folder.result)
    return judgement.result
