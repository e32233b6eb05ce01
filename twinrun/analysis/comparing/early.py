"""Early looks: which comparisons stop there, and what the looks cost the test at the end."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from twinrun.analysis.comparing.comparison import Comparison, Measurement
from twinrun.analysis.stats.estimate import ALPHA
from twinrun.analysis.stats.looks import level_of
from twinrun.analysis.stats.verdict import Decision, crossing_note, decide
from twinrun.formats.results import EarlyStop, Verdict

_HOW_TO_GO_ON = "To train on, repeat the command with stop_early=false."


def early_windows(first_step: int, step: int, *, is_first: bool) -> list[str]:
    """The second half of the steps so far. The first look also takes the quarter and the eighth before it.

    Early on a delta often changes its sign, and would cancel in one long window.
    """
    ends = [first_step + (step - first_step) // 2**halvings for halvings in range(4 if is_first else 2)]
    latest, *earlier = ((start + 1, end) for end, start in itertools.pairwise(ends))
    return [f"{start}:{end}" for start, end in (latest, *(each for each in earlier if each[0] < each[1]))]


def early_stop(
    over: Callable[[str], Comparison], windows: Sequence[str], *, step: int, last_step: int, level: float
) -> Comparison | None:
    """The verdict of the first window that gives one. `over` compares the runs. All share `level`."""
    verdicts = (
        early_verdict(over(window), step=step, last_step=last_step, level=level / len(windows))
        for window in windows
    )
    return next(filter(None, verdicts), None)


def early_verdict(so_far: Comparison, *, step: int, last_step: int, level: float) -> Comparison | None:
    """The verdict that stops this comparison of runs that were cut at `step`. None if they must go on.

    Reruns have almost no noise at first, so any difference at all would be significant. It must be shown to
    be beyond the margin.
    """
    where, stop = f"step {step:,} of {last_step:,}", EarlyStop(step=step, last_step=last_step)
    if (measured := so_far.measurement) is None:
        # A rise that began inside the window may be a spike, from which the run would recover.
        if all(each.is_rise and each.step > so_far.window.start.value for each in so_far.divergences):
            return None
        reason = f"{so_far.reason} The runs were stopped at {where}. {_HOW_TO_GO_ON}"
        return replace(so_far, decision=Decision("diverged", reason), early_stop=stop)
    evidence, margin = measured.evidence, so_far.margin
    if not evidence.window.tested or evidence.why_no_verdict or evidence.shortfall:
        return None
    low, high = evidence.window.interval(level)
    if not (low > margin.limits[1] or high < margin.limits[0]):
        return None
    side: Verdict = "higher" if low > 0 else "lower"
    reason = (
        f"The arms differ by {where}: over steps {so_far.window.text} the candidate is {side}, by more than "
        f"the margin of {margin}. That does not say which would end better. {_HOW_TO_GO_ON}"
    )
    return replace(
        _without_claims_on_the_end(so_far, measured),
        decision=Decision(side, reason),
        tests=None,
        early_stop=replace(stop, level=level, ci=(margin.shown(low), margin.shown(high))),
    )


def _without_claims_on_the_end(comparison: Comparison, measured: Measurement) -> Comparison:
    late = [guard for guard in measured.guards if guard.late is not None]
    dropped = {crossing_note(measured.evidence), *map(str, late)}
    guards = tuple(replace(guard, late=None) for guard in measured.guards)
    return replace(
        comparison,
        warnings=[warning for warning in comparison.warnings if warning not in dropped],
        measurement=replace(measured, guards=guards, lag=None),
    )


def after_early_looks(family: Sequence[Comparison], spent: float) -> list[Comparison]:
    """Decide again, with what the early looks have left of the 5 % for a difference. Call it after `holm`.

    An early look never claims equivalence, so that test keeps its level.
    """

    def decided(comparison: Comparison) -> Comparison:
        if not (spent and comparison.measurement and (tests := comparison.tests)):
            return comparison
        # The table for added runs is exact at 5 % only, so this takes the rule that holds at any level.
        left = level_of(comparison.max_runs, in_family=True) * (1 - spent / ALPHA)
        tests = replace(tests, different=min(1.0, tests.different * tests.level / left))
        note = (
            f"Early looks took {100 * spent:.3g} of the {100 * ALPHA:g} % allowed for false alarms, "
            f"so a difference is tested at {100 * left:.3g} % here."
        )
        decision = decide(comparison.measurement.evidence, tests)
        return replace(comparison, tests=tests, decision=decision, notes=[*comparison.notes, note])

    return list(map(decided, family))
