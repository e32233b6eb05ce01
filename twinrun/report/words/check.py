"""What a check says, in words. The terminal and both reports share these."""

from collections.abc import Iterator

from twinrun.formats.check import Check, Training
from twinrun.wording import duration, hours, plural

HEADINGS = ("check", "outcome", "time", "what it found")


def outcome(result: Check) -> str:
    if result.passed:
        return "passed"
    return f"failed at the {result.decided_by}" if result.decided_by else "no answer"


def headline(result: Check) -> str:
    return f"{result.candidate} against {result.baseline}: {outcome(result)}"


def lead(result: Check) -> str:
    if deciding := next((each for each in result.checks if each.name == result.decided_by), None):
        unproven = " Only `equivalent` or `identical` passes." * (deciding.outcome == "inconclusive")
        return deciding.reason + unproven
    broken = " and the ".join(each.name for each in result.checks if each.outcome == "failed")
    return (
        f"The {broken} broke off." if broken else "Nothing differs so far, but the loss could not be checked."
    )


def rows(result: Check) -> list[tuple[str, str, str, str]]:
    return [
        (
            each.name,
            each.outcome,
            duration(each.seconds) * (each.outcome != "not needed"),
            " ".join(each.reason.split()),
        )
        for each in result.checks
    ]


def facts(result: Check) -> Iterator[tuple[str, str]]:
    for role, commit in result.commits.items():
        yield role, f"commit {commit}"
    seconds, training = duration(sum(each.seconds for each in result.checks)), result.training
    if training:
        yield "spent", f"{seconds}, and {_spent(training)}"
        yield "saved", _saved(training)
    else:
        yield "spent", f"{seconds}, and no training"
        if result.differs:
            yield "saved", "all the runs of a launch"


def _spent(training: Training) -> str:
    if not training.steps_trained:
        return "no training"
    gpus = f" ({hours(training.gpu_hours)} GPU-hours)" if training.gpu_hours else ""
    return f"{plural(training.steps_trained, 'training step')}{gpus}"


def _saved(training: Training) -> str:
    whole = f"the {training.steps_planned:,} steps of {plural(training.runs, 'whole run')}"
    if not training.steps_saved:
        return f"none of {whole}"
    gpus = f", or about {hours(training.gpu_hours_saved)} GPU-hours" if training.gpu_hours_saved else ""
    reused = f"; {training.steps_reused:,} had been trained before" if training.steps_reused else ""
    return f"{training.steps_saved:,} of {whole}{gpus}{reused}"
