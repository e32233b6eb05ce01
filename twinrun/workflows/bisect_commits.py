"""Find the first commit that differs from a good one."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence

from twinrun.analysis.search.commits import CommitSearch
from twinrun.configs import spelling
from twinrun.errors import InputError
from twinrun.formats.bisection import Commit, CommitBisection
from twinrun.formats.check import Check
from twinrun.formats.results import Interval
from twinrun.formats.tensor_names import grouped
from twinrun.frameworks import revisions
from twinrun.processes.git import Repository
from twinrun.processes.workers import Workers, started
from twinrun.secrets import redacted
from twinrun.wording import amount, plural, short_hash
from twinrun.workflows.question import Question
from twinrun.workflows.trials import Limits, OverBudgetError, Trials, deciding_loss, shows_again

MOST_COMMITS = 20_000
MOST_SKIPPED = 20
_LEAST_SHARE = 1 / 3

_log = logging.getLogger(__name__)


def bisect_commits(question: Question, good: str, bad: str, limits: Limits) -> CommitBisection:
    """Search the commits. Each runs the candidate arm, and is compared with the good commit."""
    _refuse_other_differences(question)
    repository = revisions.repository(question.config.code)
    good, bad, parents = _history(repository, good, bad)
    search, skipped, latest_same = CommitSearch(parents), 0, good
    with started(None) as workers:
        trials = Trials(question, limits, workers)
        ends = trials.tell_apart(_against(question, good, bad), f"{short_hash(good)} and {short_hash(bad)}")
        assert ends.decided_by
        _log.info(f"Searching {plural(len(parents), 'commit')}.")
        unfinished, parent, confirmation = None, None, None
        try:
            while skipped < MOST_SKIPPED and (commit := search.next_commit()):
                # Each commit's Megatron holds a gigabyte, and only these can be needed again.
                _keep_only(workers, good, latest_same, search.differing)
                side, _ = trials.trial(
                    commit, _against(question, good, commit), ends, search.most_noisy_trials
                )
                search.mark(commit, side)
                skipped += side == "cannot run"
                latest_same = commit if side == "same" else latest_same
        except OverBudgetError as error:
            unfinished = str(error)
        else:
            if len(search.candidates) == 1:
                in_range = [
                    earlier for earlier in parents[search.differing] if earlier == good or earlier in parents
                ]
                parent = latest_same if latest_same in in_range else in_range[0]
                confirmation = trials.confirm(ends.decided_by, _against(question, parent, search.differing))
            _refuse_if_nothing_ran(trials, good, bad)
            unfinished = _doubt(confirmation, ends) if confirmation else _why_a_range(trials, skipped)
    candidates = [Commit(*named) for named in repository.subjects(search.candidates).items()]
    return redacted(
        CommitBisection(
            first_bad=search.differing if confirmation else None,
            subject=candidates[0].subject if confirmation else None,
            parent=parent,
            candidates=candidates,
            good=good,
            bad=bad,
            decided_by=ends.decided_by,
            unfinished=unfinished,
            notes=list(_notes(ends, confirmation, search.differing)),
            tensors=(confirmation or ends).tensors,
            trials=trials.listed,
            check=confirmation,
            seconds=trials.seconds,
        )
    )


def _refuse_other_differences(question: Question) -> None:
    config = question.config
    if config.code.rev or config.arm.code.rev or config.arm.code.path or config.arm.code.release:
        raise InputError(
            "bisect chooses each arm's commit. Give code.path, and leave out code.rev and arm.code."
        )
    is_given = spelling.without(question.overrides, "baseline") != question.overrides
    if is_given and dataclasses.replace(config.baseline, name=config.arm.name) != config.arm:
        raise InputError("Every commit runs `arm`, the good one too. Leave `baseline` out.")


def _history(repository: Repository, good: str, bad: str) -> tuple[str, str, Mapping[str, Sequence[str]]]:
    older, newer = repository.commit(good), repository.commit(bad)
    if older == newer:
        raise InputError(f"--good {good} and --bad {bad} are the same commit.")
    if not (parents := repository.path_between(older, newer, MOST_COMMITS + 1)):
        advice = f"Try the commit that `git merge-base {short_hash(older)} {short_hash(newer)}` gives."
        if repository.path_between(newer, older, 1):
            advice = "It is the later one. Swap them: --good is the older commit, whichever trains better."
        raise InputError(f"--good {good} is no ancestor of --bad {bad}. {advice}")
    if len(parents) > MOST_COMMITS:
        raise InputError(
            f"More than {MOST_COMMITS:,} commits lie between {good} and {bad}. Give a later --good."
        )
    return older, newer, parents


def _against(question: Question, older: str, newer: str) -> list[str]:
    arm = question.config.arm
    baseline = dataclasses.replace(arm, name=short_hash(older))
    return [
        *spelling.without(question.overrides, "baseline", "arm.name"),
        f"arm.name={spelling.spelled(short_hash(newer))}",
        *spelling.arm_overrides("baseline", baseline),
        f"code.rev={older}",
        f"arm.code.rev={newer}",
    ]


def _keep_only(workers: Workers, *commits: str) -> None:
    workers.close_idle(lambda code: revisions.commit_in(code) not in (None, *commits))


def _refuse_if_nothing_ran(trials: Trials, good: str, bad: str) -> None:
    if trials.listed and all(trial.outcome == "cannot run" for trial in trials.listed):
        first = trials.listed[0]
        raise InputError(
            f"{short_hash(bad)} differs from {short_hash(good)}, but no commit between them runs "
            f"({len(trials.listed)} tried). {short_hash(first.tried)}: {first.reason}"
        )


def _why_a_range(trials: Trials, skipped: int) -> str:
    if skipped >= MOST_SKIPPED:
        return f"{skipped} commits could not run. Try a narrower range, or an arm that runs on more of them."
    if any(trial.outcome == "unclear" for trial in trials.listed):
        return (
            "The loss of the others diverged, or is too noisy to place. More replicates may narrow the range."
        )
    return "All but the last of them cannot run. Read their changes, or try an arm that they can run."


def _doubt(confirmation: Check, ends: Check) -> str | None:
    of_commit, whole = deciding_loss(confirmation), deciding_loss(ends)
    if (
        of_commit
        and whole
        and of_commit.delta
        and whole.delta
        and of_commit.delta / whole.delta < _LEAST_SHARE
    ):
        return "It makes only a small part of the difference, which may have grown over several commits."
    if confirmation.differs:
        return None
    if confirmation.unanswered:
        return f"It could not be checked against its parent. {confirmation.checks[0].reason}"
    return "No difference from its parent was found, so the difference may have grown over several commits."


def _notes(ends: Check, confirmation: Check | None, commit: str) -> Iterator[str]:
    again = f"To find the rest, search again with --good {short_hash(commit)}"
    if whole := deciding_loss(ends):
        yield (
            "Only the loss tells the ends apart. If each commit trains like one of them, the chance of a "
            "wrong commit or range is at most 5 %."
        )
        of_commit = confirmation and deciding_loss(confirmation)
        if of_commit and _are_apart(of_commit.ci, whole.ci):
            sizes = [amount(loss.delta, loss.unit) for loss in (of_commit, whole)]
            yield (
                f"This commit moves the loss by {sizes[0]}, and the two ends differ by {sizes[1]}. "
                f"{again}, or with --bad {short_hash(commit)}~."
            )
    elif confirmation and confirmation.differs and not shows_again(ends, confirmation):
        yield f"The two ends differ elsewhere, in {', '.join(grouped(ends.tensors))}. {again}."


def _are_apart(one: Interval | None, other: Interval | None) -> bool:
    match one, other:
        case (float(low), float(high)), (float(other_low), float(other_high)):
            return low > other_high or other_low > high
    return False
