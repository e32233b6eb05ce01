"""What a check says, in words. The terminal and both reports share these."""

from collections.abc import Iterator

from twinrun.formats.check import Check, CheckOutcome, Training
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.wording import amount, duration, hours, plural, versions_in_words

HEADINGS = ("check", "outcome", "time", "what it found")


def outcome(result: Check) -> str:
    if result.passed:
        return "passed within noise" if result.passed_as == "within noise" else "passed"
    if result.decided_by == "loss" and result.diff and result.diff.stage:
        return "failed during training"
    return f"failed at the {result.decided_by}" if result.decided_by else "no answer"


def headline(result: Check) -> str:
    return f"{result.candidate} against {result.baseline}: {outcome(result)}"


def lead(result: Check) -> str:
    if deciding := next((check for check in result.checks if check.name == result.decided_by), None):
        return " ".join([deciding.reason, *_explain_outcome(result, deciding)])
    broken = " and the ".join(check.name for check in result.checks if check.outcome == "failed")
    return (
        f"The {broken} broke off." if broken else "Nothing differs so far, but the loss could not be checked."
    )


def _explain_outcome(result: Check, deciding: CheckOutcome) -> Iterator[str]:
    if result.passed and result.loss and result.largest_regression:
        size = amount(result.largest_regression, result.loss.comparisons[0].unit)
        yield f"A regression of up to {size} could have passed."
    if deciding.outcome == "inconclusive":
        has_no_diff = result.outcome_of("diff") != "no findings"
        yield "With no diff, only a loss within the margin passes." if has_no_diff else "That is no pass."


def first_finding(diff: Diff) -> str:
    """Put a diff's first finding into one sentence, with its cause if that is known."""
    first = diff.findings[0]
    where = f"The first stage that differs is {diff.stage}, in {next(iter(grouped(diff.parameters)))}"
    if not first.cause:
        return f"{where}."
    how = f": {first.signature}" if first.signature else ""
    return f"The cause is {first.cause}{how}. {where}, at step {first.step}."


def rows(result: Check) -> list[tuple[str, str, str, str]]:
    return [
        (
            check.name,
            check.outcome,
            duration(check.seconds) * (check.outcome != "not needed"),
            " ".join(check.reason.split()),
        )
        for check in result.checks
    ]


def facts(result: Check) -> Iterator[tuple[str, str]]:
    for role, commit in result.commits.items():
        yield role, f"commit {commit}"
    if result.diff and result.diff.packages:
        yield "packages", versions_in_words(result.diff.packages)
    seconds, training = duration(sum(check.seconds for check in result.checks)), result.training
    if training:
        yield "spent", f"{seconds}, and {_spent(training)}"
        yield "saved", _describe_steps_saved(training)
    else:
        yield "spent", f"{seconds}, and no training"
        if result.differs:
            yield "saved", "all the runs of a launch"


def _spent(training: Training) -> str:
    if not training.steps_trained:
        return "no training"
    gpus = f" ({hours(training.gpu_hours)} GPU-hours)" if training.gpu_hours else ""
    return f"{plural(training.steps_trained, 'training step')}{gpus}"


def _describe_steps_saved(training: Training) -> str:
    whole = f"the {training.steps_planned:,} steps of {plural(training.runs, 'whole run')}"
    if not training.steps_saved:
        return f"none of {whole}"
    gpus = f", or about {hours(training.gpu_hours_saved)} GPU-hours" if training.gpu_hours_saved else ""
    reused = f"; {training.steps_reused:,} had been trained before" if training.steps_reused else ""
    return f"{training.steps_saved:,} of {whole}{gpus}{reused}"
