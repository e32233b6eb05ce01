"""Find the smallest set of flags and variables that makes two arms differ."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from twinrun.analysis.search.subsets import needed_among
from twinrun.configs import spelling
from twinrun.errors import InputError
from twinrun.formats.bisection import SettingsBisection, Side
from twinrun.formats.check import Check
from twinrun.frameworks.differences import between, differences
from twinrun.processes.workers import started
from twinrun.secrets import redacted
from twinrun.wording import plural
from twinrun.workflows.question import Question
from twinrun.workflows.trials import Limits, OverBudgetError, Trials, shows_again

_log = logging.getLogger(__name__)


@dataclass
class _Subsets:
    """Tries the baseline with some of the candidate's settings, each set once."""

    question: Question
    names: list[str]
    trials: Trials
    ends: Check
    tried: dict[frozenset[str], tuple[Side, Check]] = field(default_factory=dict)

    def side(self, taken: frozenset[str]) -> Side:
        if taken not in self.tried:
            arm = between(self.question.config, taken, f"trial-{len(self.tried)}")
            overrides = [
                *spelling.without(self.question.overrides, "arm"),
                *spelling.arm_overrides("arm", arm),
            ]
            # Enough for a guilty pair.
            most_by_loss = 2 * math.ceil(math.log2(len(self.names))) + 4
            self.tried[taken] = self.trials.trial(
                " ".join(self.ordered(taken)), overrides, self.ends, most_by_loss
            )
        return self.tried[taken][0]

    def cause_among(self, names: Sequence[str]) -> list[str]:
        """Find the settings behind the difference that all of these show, and not behind some other one."""
        _, whole = self.tried[frozenset(names)]
        return needed_among(
            names, lambda taken: self.side(taken) == "differs" and shows_again(whole, self.tried[taken][1])
        )

    def smallest_that_differs(self) -> list[str]:
        differing = (
            taken
            for taken, (side, found) in self.tried.items()
            if side == "differs" and shows_again(self.ends, found)
        )
        return self.ordered(min(differing, key=len))

    def ordered(self, taken: frozenset[str]) -> list[str]:
        return [name for name in self.names if name in taken]


def bisect_settings(question: Question, limits: Limits) -> SettingsBisection:
    """Find the guilty settings, and search on among the others until those show no difference."""
    config = question.config
    if not (differing := differences(config)):
        raise InputError("The arms have the same settings, so there is nothing to search for.")
    names, causes, unfinished = list(differing), list[list[str]](), None
    with started(None) as workers:
        trials = Trials(question, limits, workers)
        ends = trials.tell_apart(question.overrides, "the arms")
        assert ends.decided_by
        _log.info(f"Searching {plural(len(names), 'setting')}.")
        subsets, rest = _Subsets(question, names, trials, ends, {frozenset(names): ("differs", ends)}), names
        try:
            while rest and subsets.side(frozenset(rest)) == "differs":
                causes.append(subsets.cause_among(rest))
                rest = [name for name in rest if name not in causes[-1]]
        except OverBudgetError as error:
            unfinished = "Whether the other settings matter too is open. " * bool(causes) + str(error)
    causes.sort(key=len)
    smallest = causes[0] if causes else subsets.smallest_that_differs()
    # What happened without each of the guilty ones.
    without = {name: subsets.tried.get(frozenset(smallest) - {name}, ("same",))[0] for name in smallest}
    if unclear := [name for name, side in without.items() if side == "unclear"]:
        unfinished = unfinished or (
            f"The loss is too noisy to show that {' and '.join(unclear)} must be among them. Add replicates."
        )
    notes = [
        f"Without {name}, the others cannot run." for name, side in without.items() if side == "cannot run"
    ]
    if causes and not unfinished and rest:
        notes.append(_of_the_rest(rest, subsets))
    _, alone = subsets.tried[frozenset(smallest)]
    return redacted(
        SettingsBisection(
            settings=smallest if causes and not unclear else None,
            candidates=smallest,
            other_causes=causes[1:],
            values={name: difference.shown() for name, difference in differing.items()},
            decided_by=ends.decided_by,
            unfinished=unfinished,
            notes=notes,
            tensors=alone.tensors,
            trials=trials.listed,
            check=alone,
            seconds=trials.seconds,
        )
    )


def _of_the_rest(rest: Sequence[str], subsets: _Subsets) -> str:
    side, found = subsets.tried[frozenset(rest)]
    others = f"the other {plural(len(rest), 'setting')}" if len(rest) > 1 else rest[0]
    if side == "same":
        return f"With only {others}, the {subsets.ends.decided_by} does not find that difference."
    return f"Not settled: {others}. {found.checks[0].reason}"
