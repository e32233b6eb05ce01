"""The trials of a search. They keep to a budget, and are stored, so that a search resumes where it ended."""

import dataclasses
import importlib.metadata
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.analysis.tensors.rules import STEP
from twinrun.errors import InputError
from twinrun.formats.bisection import Side, Trial
from twinrun.formats.check import CHECKS, Check, CheckName, CheckOutcome
from twinrun.formats.results import ComparisonResult
from twinrun.formats.spec import digest_of
from twinrun.formats.store import count_recordings
from twinrun.formats.stored_files import read_as, write_json
from twinrun.formats.tensor_names import pattern
from twinrun.frameworks.protocol import LiveDiffing
from twinrun.frameworks.trainers import trainer_named
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.runs.folders import HOW_TO_RESUME
from twinrun.processes.workers import Workers
from twinrun.wording import hours, plural
from twinrun.workflows.check import one_check
from twinrun.workflows.question import Question

_log = logging.getLogger(__name__)

# Of a trial's error rate, for its look at one pair.
_ONE_PAIR_SHARE = 0.2
_GO_ON = "Run the same command again to go on."


class OverBudgetError(Exception):
    """The search must end with what it has. The message says why."""


@dataclass(frozen=True)
class Limits:
    """For one command. What an earlier command has stored is free."""

    minutes: float | None = None
    trials: int | None = None

    def __post_init__(self) -> None:
        for flag, limit in (("--max-minutes", self.minutes), ("--max-trials", self.trials)):
            if limit is not None and not limit > 0:
                raise InputError(f"{flag} must be above 0, not {limit:g}.")


class Trials:
    def __init__(self, question: Question, limits: Limits, workers: Workers) -> None:
        config = question.config
        for key in ("stop_early", "max_replicates", "fresh"):
            if getattr(config, key):
                raise InputError(
                    f"Leave {key} out: bisect holds every trial to the same whole runs of the baseline."
                )
        self._folder = Path(config.out).expanduser().resolve() / "trials"
        self._config_dir, self._gpu_hours = question.config_dir, config.budget.gpu_hours
        self._limits, self._workers = limits, workers
        self._began, self._new = time.monotonic(), 0
        self._gpu_hours_of: list[float] = []
        self._loss_trials, self._ends = 0, question
        self.listed: list[Trial] = []

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._began, 1)

    def tell_apart(self, overrides: Sequence[str], ends: str) -> Check:
        """Return the cheapest check that finds a difference. `ends` names the arms, should none do."""
        question, outcomes = Question.of(overrides, self._config_dir), []
        for name in CHECKS:
            found = self._check(name, question.from_one_pair() if name == "loss" else question)
            (outcome,) = found.checks
            if found.differs and (not is_by_noisy_loss(found) or _differing_comparison(found) is not None):
                self._ends = question
                _log.info(f"The {name} tells {ends} apart. {outcome.reason}")
                return found
            _log.info(f"The {name} does not tell {ends} apart ({outcome.outcome}).")
            outcomes.append(outcome)
        listed = "".join(f"\n  {tried.name}: {tried.outcome}. {_reason_of(tried)}" for tried in outcomes)
        if found.unanswered:
            raise InputError(f"Could not compare {ends}. Mend the cause, or choose two that run.{listed}")
        advice = "\nMore replicates may show a difference." * (outcomes[-1].outcome == "inconclusive")
        raise InputError(f"No check tells {ends} apart, so there is nothing to search for.{listed}{advice}")

    def trial(
        self, label: str, overrides: Sequence[str], ends: Check, most_by_loss: int
    ) -> tuple[Side, Check]:
        """Place one trial by the check that told the `ends` apart. `most_by_loss` share the error rate."""
        assert ends.decided_by
        if is_by_noisy_loss(ends):
            self._loss_trials += 1
            if self._loss_trials > most_by_loss:
                raise OverBudgetError(
                    f"More than {most_by_loss} trials would raise the chance of a wrong answer above 5 %. "
                    "With more replicates, fewer are unclear."
                )
        question = Question.of(overrides, self._config_dir)
        if ends.loss and question.may_start_from_one_pair:
            side, found = self._trial_from_one_pair(question, ends, most_by_loss)
        else:
            found = self._check(ends.decided_by, question, is_a_trial=True)
            side = _side(found, ends, most_by_loss)
        self._loss_trials -= is_by_noisy_loss(ends) and side == "cannot run"
        reason = _reason_of(found.checks[0])
        self.listed.append(Trial(label, side, reason))
        why = f" {reason.splitlines()[0]}" if side == "cannot run" else ""
        _log.info(f"Trial {len(self.listed)}, {label}: {side}.{why}")
        return side, found

    def _trial_from_one_pair(self, question: Question, ends: Check, trials: int) -> tuple[Side, Check]:
        """Try one run, if one pair told the ends apart. If that is unclear, train all runs of both."""
        assert ends.loss
        is_tried = len(ends.loss.comparisons[0].candidate) == 1
        if is_tried:
            found = self._check("loss", question.with_overrides("replicates=1"), is_a_trial=True)
            if (side := _side(found, ends, trials / _ONE_PAIR_SHARE)) != "unclear":
                return side, found
        found = self._check("loss", question, is_a_trial=not is_tried)
        return _side(found, self._check("loss", self._ends), trials / (1 - _ONE_PAIR_SHARE)), found

    def confirm(self, name: CheckName, overrides: Sequence[str]) -> Check:
        """Run the check that confirms an answer, whatever is left of the budget."""
        question = Question.of(overrides, self._config_dir)
        return self._check(name, question.from_one_pair() if name == "loss" else question)

    def _check(self, name: CheckName, question: Question, *, is_a_trial: bool = False) -> Check:
        """Run one check, or read Megatron's stored one. Any other is judged again, from its run folders."""
        key = None if name == "loss" else _key(question)
        stored = self._folder / f"{name}-{key}.json"
        if key and stored.exists():
            return read_as(Check, stored)
        if is_a_trial:
            self._check_budget()
        recordings = count_recordings(self._folder.parent)
        found = one_check(name, question, self._workers)
        is_reused = name == "diff" and not key and count_recordings(self._folder.parent) == recordings
        training = found.training
        if key and not found.unanswered:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(stored, found.to_json())
        self._new += is_a_trial and not (
            found.unanswered or is_reused or (training and not training.steps_trained)
        )
        if training and training.gpu_hours is not None and (training.gpu_hours or not found.unanswered):
            # What an earlier command trained counts too. A trial adds one of its two arms.
            needed = (training.steps_trained + training.steps_reused) / training.steps_planned
            whole = (training.gpu_hours + (training.gpu_hours_saved or 0)) * needed
            self._gpu_hours_of.append(max(training.gpu_hours, whole / 2) if is_a_trial else whole)
        return found

    def _check_budget(self) -> None:
        limits, spent = self._limits, self._gpu_hours_of
        if limits.trials is not None and self._new >= limits.trials:
            raise OverBudgetError(f"The budget of {plural(limits.trials, 'trial')} is spent. {_GO_ON}")
        if limits.minutes is not None and self.seconds > 60 * limits.minutes:
            raise OverBudgetError(f"The budget of {limits.minutes:g} minutes is spent. {_GO_ON}")
        # The two ends trained two arms, and a trial trains one.
        if self._gpu_hours and spent and sum(spent) + max([spent[0] / 2, *spent[1:]]) > self._gpu_hours:
            raise OverBudgetError(
                f"budget.gpu_hours is {self._gpu_hours:g}, and {hours(sum(spent))} are used. "
                "Raise it to go on."
            )


def is_by_noisy_loss(found: Check) -> bool:
    """Tell whether a check trained whole runs, and found nothing in their recordings."""
    return bool(found.loss) and not (found.diff and found.diff.stage)


def shows_again(ends: Check, found: Check) -> bool:
    """Tell whether a check found the difference between the two ends, and not merely some difference."""
    if is_by_noisy_loss(ends):
        ours, theirs = deciding_loss(ends), deciding_loss(found)
        return bool(ours and theirs and ours.verdict == theirs.verdict)
    is_same_stage = (ends.diff and ends.diff.stage) == (found.diff and found.diff.stage)
    return is_same_stage and not {*map(pattern, ends.tensors)}.isdisjoint(map(pattern, found.tensors))


def deciding_loss(found: Check) -> ComparisonResult | None:
    index = _differing_comparison(found) if is_by_noisy_loss(found) else None
    return None if index is None or not found.loss else found.loss.comparisons[index]


def _reason_of(outcome: CheckOutcome) -> str:
    """Return the reason without the advice to resume, since a broken commit would only fail again."""
    return outcome.reason.removesuffix(HOW_TO_RESUME).rstrip()


def _side(found: Check, ends: Check, most_by_loss: float) -> Side:
    if found.unanswered or (_has_no_step(found) and not _has_no_step(ends)):
        return "cannot run"
    if not (found.loss and ends.loss):
        return "differs" if found.differs else "same"
    if not is_by_noisy_loss(ends):
        return "same" if is_by_noisy_loss(found) else "differs"
    # Imported here, so that a search by the audit or the diff does not wait for SciPy.
    from twinrun.analysis.search.sides import side_of

    index, tried = _differing_comparison(ends) or 0, found.loss.comparisons
    return side_of(tried[min(index, len(tried) - 1)], ends.loss.comparisons[index], most_by_loss)


def _differing_comparison(found: Check) -> int | None:
    """Find the first comparison whose loss differs. A guard that moved gives a search nothing to go by."""
    verdicts = [comparison.verdict for comparison in found.loss.comparisons] if found.loss else []
    is_open = [verdict in ("identical", "equivalent", "inconclusive") for verdict in verdicts]
    return is_open.index(False) if False in is_open else None


def _has_no_step(found: Check) -> bool:
    """Tell whether the finding is that an optimizer raised an error in its first step."""
    if found.diff:
        return not (found.diff.stages or found.loss)
    return bool(found.audit and any(finding.rule == STEP for finding in found.audit.findings))


def _key(question: Question) -> str | None:
    """Hash what decides an audit or a live diff. None where no hash covers that."""
    config = question.config
    if not isinstance(trainer := trainer_named(config.trainer.name), LiveDiffing):
        return None
    trainer.clear_caches()
    try:
        runs = trainer.diff_runs(config)
    except InputError:
        return None
    if any("PYTHONPATH" in run.env for run in runs):
        return None
    inheritance = Inheritance.here(config.cluster)
    arms = [(run.id, inheritance.variables_of(run), inheritance.python_path) for run in runs]
    return digest_of(
        [importlib.metadata.version("twinrun"), {**dataclasses.asdict(config), "budget": None}, arms]
    )
