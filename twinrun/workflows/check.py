"""The whole investigation of two arms: the audit, the diff and the loss, until one finds a difference."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from twinrun.analysis.comparing.gate import gate_of
from twinrun.configs import metrics, spelling
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.check import CHECKS, Check, CheckName, CheckOutcome, Outcome
from twinrun.formats.diff import Diff
from twinrun.formats.results import Result
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks import revisions
from twinrun.frameworks.differences import differences
from twinrun.frameworks.trainers import trainer_named
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.progress import OpenDisplay
from twinrun.processes.workers import Workers, started
from twinrun.report.words import check as words
from twinrun.report.words import content
from twinrun.secrets import redacted
from twinrun.wording import amount, plural
from twinrun.workflows.audit import audit
from twinrun.workflows.diff import diff
from twinrun.workflows.question import NO_CHANGE, Question
from twinrun.workflows.spending import Meter, untrained

_log = logging.getLogger(__name__)


def check(question: Question, open_display: OpenDisplay | None = None, *, is_strict: bool = False) -> Check:
    """Run the checks until one finds a difference. One that cannot run is noted, and the next is tried.

    With `is_strict`, only a loss within the margin passes.
    """
    result = dataclasses.replace(_empty_check(question), warnings=list(_untested_changes(question)))
    with contextlib.ExitStack() as with_workers:
        workers: Workers | None = with_workers.enter_context(started(None))
        assert workers
        with_workers.enter_context(workers.lent())
        for name in CHECKS:
            if result.differs:
                result = _with(result, CheckOutcome(name, "not needed"))
                continue
            if name == "loss":
                question = _stopping_early(question.from_one_pair())
                if question.config.cluster.name != "local":
                    # The wait for a queue may be long, and the workers hold gigabytes.
                    with_workers.close()
                    workers = None
            _log.info(f"Checking the {name}." if name == "loss" else f"Running the {name}.")
            result = _run_check(result, name, question, workers, open_display, is_strict=is_strict)
        if not result.training:
            result = dataclasses.replace(result, training=untrained(question.overrides, question.config_dir))
    return redacted(result)


def one_check(name: CheckName, question: Question, workers: Workers) -> Check:
    """Run one check alone, with runs that train to their end."""
    with workers.lent():
        return redacted(_run_check(_empty_check(question), name, question, workers, None, is_strict=True))


def _empty_check(question: Question) -> Check:
    config = question.config
    return Check(
        passed=False,
        decided_by=None,
        baseline=config.baseline.name,
        candidate=config.arm.name + "-changed" * (config.arm.name == config.baseline.name),
        commits=question.commits,
        checks=[],
        command=["twinrun", "check", *question.words],
    )


def _untested_changes(question: Question) -> Iterator[str]:
    """Refuse arms that do not differ, and warn of edits that neither of them runs."""
    config = question.config
    arm, baseline = config.arm, config.baseline
    if not differences(config) and (arm.data, arm.steps) == (baseline.data, baseline.steps):
        raise InputError(NO_CHANGE)
    code = revisions.code_of(config, config.arm)
    is_a_change_of_code = code != revisions.code_of(config, config.baseline)
    if is_a_change_of_code and code.rev and revisions.repository(code).has_edits_on(code.rev):
        yield "The working tree has edits that are not committed. They were not tested."


def _stopping_early(question: Question) -> Question:
    config = question.config
    is_chosen = "stop_early" in map(spelling.key_of, question.overrides)
    can_look = trainer_named(config.trainer.name).can_pause and metrics.declared(config)[0] == metrics.LOSS
    # A look would stop and resume both arms, and so give the baseline the fault that is asked about.
    if is_chosen or not can_look or config.arm.resume_at or config.baseline.resume_at:
        return question
    return dataclasses.replace(question, overrides=[*question.overrides, "stop_early=true"])


def _run_check(
    so_far: Check,
    name: CheckName,
    question: Question,
    workers: Workers | None,
    open_display: OpenDisplay | None,
    *,
    is_strict: bool,
) -> Check:
    began, meter = time.monotonic(), Meter()
    outcome: Outcome
    try:
        if name == "audit":
            so_far, outcome, reason = _by_the_audit(so_far, question, workers)
        elif name == "diff":
            so_far, outcome, reason = _by_the_diff(so_far, question, workers)
        else:
            so_far, outcome, reason = _by_the_loss(so_far, question, workers, meter, open_display, is_strict)
    except InputError as error:
        outcome, reason = "cannot run", str(error)
    except RunFailedError as error:
        outcome, reason = "failed", str(error)
    so_far = dataclasses.replace(so_far, training=meter.reading())
    return _with(so_far, CheckOutcome(name, outcome, reason, round(time.monotonic() - began, 1)))


def _with(so_far: Check, outcome: CheckOutcome) -> Check:
    # An arm that breaks off in the diff, as at a resume, may have the very fault that was asked about.
    passes = outcome.outcome == "passed" and all(earlier.outcome != "failed" for earlier in so_far.checks)
    decides = passes or outcome.outcome in ("differs", "inconclusive")
    return dataclasses.replace(
        so_far,
        passed=passes,
        passed_as=so_far.passed_as if passes else None,
        decided_by=outcome.name if decides else so_far.decided_by,
        checks=[*so_far.checks, outcome],
    )


def _by_the_audit(so_far: Check, question: Question, workers: Workers | None) -> tuple[Check, Outcome, str]:
    found = audit(*question.overrides, config_dir=question.config_dir, workers=workers)
    tensors = list(dict.fromkeys(name for finding in found.findings for name in finding.parameters))
    so_far = dataclasses.replace(so_far, audit=found, tensors=tensors)
    compared = plural(found.parameters_compared, "parameter")
    if tensors:
        return so_far, "differs", f"Another update rule for {len(tensors)} of {compared}."
    return so_far, "no findings", f"The update rules of {compared} agree."


def _by_the_diff(so_far: Check, question: Question, workers: Workers | None) -> tuple[Check, Outcome, str]:
    found = diff(*question.overrides, config_dir=question.config_dir, workers=workers)
    so_far = dataclasses.replace(so_far, diff=found, tensors=found.parameters)
    if found.stage:
        return so_far, "differs", words.first_finding(found)
    if found.incomplete:
        return so_far, "cannot run", f"Not compared: {found.incomplete}"
    return so_far, "no findings", "No tensor of the compared steps differs by more than rounding."


def _by_the_loss(
    so_far: Check,
    question: Question,
    workers: Workers | None,
    meter: Meter,
    open_display: OpenDisplay | None,
    is_strict: bool,
) -> tuple[Check, Outcome, str]:
    # Imported here, so that a difference in the audit does not wait for SciPy.
    from twinrun.workflows.experiment import checked_launch, planned_launch
    from twinrun.workflows.gate import refuse_untestable_change
    from twinrun.workflows.publish import publish
    from twinrun.workflows.within_noise import largest_regression_within_noise

    cluster = planned_launch(question.overrides, config_dir=question.config_dir)
    refuse_untestable_change(cluster.request)
    with checked_launch(cluster, workers) as launch:
        meter.start(cluster.request)
        result = launch.start(open_display)
    if result is None:
        _log.info(f"Waiting for the jobs. To watch them: twinrun status {launch.folder.path}")
        result = launch.wait()
    if question.config.wandb != "off":
        publish(launch.folder, result)
    gate, so_far = gate_of(result, "equivalent"), dataclasses.replace(so_far, loss=result)
    claim = content.claim(gate.deciding)
    found, facts_agree = _in_the_runs(result, launch.experiment, launch.folder)
    if found:
        so_far = dataclasses.replace(so_far, diff=found, tensors=found.parameters)
        return so_far, "differs", f"{words.first_finding(found)} {claim}"
    if gate.passed:
        bound = gate.deciding.largest_regression
        return dataclasses.replace(so_far, passed_as="equivalent", largest_regression=bound), "passed", claim
    may_pass_within_noise = facts_agree and so_far.outcome_of("diff") == "no findings" and not is_strict
    if not (may_pass_within_noise and (noise := largest_regression_within_noise(result, launch.folder))):
        return so_far, gate.outcome, claim
    bound, noisiest = noise
    reason = (
        f"The loss is too noisy to show equivalence, and its delta of "
        f"{amount(noisiest.delta, noisiest.unit)} is within that noise. The diff found nothing, and the "
        "facts of every step agree."
    )
    return dataclasses.replace(so_far, passed_as="within noise", largest_regression=bound), "passed", reason


def _in_the_runs(
    result: Result, experiment: Experiment, folder: ExperimentFolder
) -> tuple[Diff | None, bool]:
    """Return what the runs' recordings found, and whether the facts of every step are known to agree."""
    from twinrun.workflows.recorded_arms import compare_whole_runs, differing_packages

    for comparison in result.comparisons:
        if comparison.diff and comparison.diff.stage:
            return comparison.diff, False
    facts_agree = True
    for planned in experiment.comparisons:
        baseline, candidate = planned.runs(1)
        # The arms of an ablation are meant to differ.
        is_matched = not (baseline.held_out or planned.tuning)
        findings = compare_whole_runs(baseline, candidate, folder) if is_matched else None
        if findings:
            found = Diff(
                baseline=baseline.arm,
                candidate=candidate.arm,
                stage=findings[0].stage,
                findings=findings,
                stages=[],
                method="The facts of every step of the first pair of runs.",
                packages=differing_packages(folder.run(baseline.id), folder.run(candidate.id)),
                not_checked=[],
            )
            return found, False
        facts_agree &= findings is not None
    return None, facts_agree
