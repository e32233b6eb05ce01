"""The words in which each rule of `rules.py` explains its verdict. Nothing here decides anything."""

from typing import TYPE_CHECKING

from twinrun.analysis.stats.estimate import ALPHA
from twinrun.wording import plural

if TYPE_CHECKING:
    from twinrun.analysis.comparing.comparison import Comparison

_HOW_TO_GO_ON = "To train on, repeat the command with stop_early=false."
_STRICTER = "does not pass the stricter test that several comparisons or looks need"
_NOISE = {
    "replicates": "run-to-run noise",
    "floor": "run-to-run noise",
    "scatter": "the noise that these twins' own scatter allows",
    "public": "the noise of public reruns, which are of other recipes",
}


def diverged(c: "Comparison") -> str:
    stopped = f" The runs were stopped at {_look(c)}. {_HOW_TO_GO_ON}" if c.early_look else ""
    return " ".join(map(str, c.divergences)) + stopped


def early_difference(c: "Comparison") -> str:
    return (
        f"The arms differ by {_look(c)}: over steps {c.window.text} the candidate is {_side(c)}, by more "
        f"than the margin of {c.margin}. That does not say which would end better. {_HOW_TO_GO_ON}"
    )


def too_early(c: "Comparison") -> str:
    """Give the reason for an early look that shows no difference beyond the margin."""
    return f"By {_look(c)}, the arms are not shown to differ by more than the margin."


def barred(c: "Comparison") -> str:
    """Give the reason for a comparison that a caveat keeps from passing."""
    caveat = c.evidence.bars[0]
    start = "The arms cannot pass, because"
    if c.evidence.equal_points and caveat.kind == "cut_short":
        start = "The curves are equal as far as they go, but part of training was not compared:"
    elif caveat.kind == "cut_short":
        start = "Part of training was not compared:"
    return f"{start} {caveat.text}. {caveat.advice}".rstrip()


def worse_anyway(c: "Comparison") -> str:
    """Give the reason for `worse` where a caveat would have kept the arms from passing."""
    caveat = c.evidence.bars[0]
    start = "That covers only part of training:" if caveat.kind == "cut_short" else "Also,"
    return f"{different(c)} {start} {caveat.text}. {caveat.advice}".rstrip()


def few_digits(c: "Comparison") -> str:
    return (
        "The curves are equal as printed, but so few digits could hide a difference of "
        f"{c.evidence.shown(c.evidence.hidden_by_rounding)}. Log more digits, or more points."
    )


def identical(c: "Comparison") -> str:
    shared = c.evidence.equal_points
    is_all = c.window.at_end or all(run.steps.size <= shared for run in c.runs)
    points = "every point" if is_all else f"all {plural(shared, 'shared point')}"
    return f"The arms' curves are equal at {points}."


def equivalent(c: "Comparison") -> str:
    also = ", although it is large enough to detect" if c.tests.show_a_difference else ""
    return f"The difference is within the margin of {c.margin}{also}."


def agree_closely(c: "Comparison") -> str:
    return f"The runs agree point by point, to a tenth of the margin of {c.margin} or better."


def different(c: "Comparison") -> str:
    return f"The candidate is {_side(c)} by more than {_NOISE[c.evidence.noise_from or 'replicates']}."


def constant_metric(c: "Comparison") -> str:
    return f"The candidate is {_side(c)}, and the metric does not vary between reruns."


def unknown_noise(c: "Comparison") -> str:
    evidence, scale = c.evidence, c.measurement and c.measurement.public_scale
    if not c.runs:
        return "The noise of an arm is unknown. Train 2 or more runs an arm."
    if len(c.baseline) == len(c.candidate) == 1:
        why = f": {evidence.out_of_reach.text}" if evidence.out_of_reach else ""
        public = ", such as --floor public" if scale else ""
        return (
            f"{_beside_public_noise(c)}This one pair does not measure its own noise{why}. "
            f"Train 3 runs an arm (2 at the least), or give a floor{public}."
        )
    if c.paired:
        return "Every pair differs by the same amount, so the noise is unknown. Check that the seeds differ."
    if c.varied == "seed":
        return "The runs have different seeds and no variance, so the noise is unknown. Log more digits."
    return (
        "The reruns have no variance, so the noise is unknown. Give each pair of runs a new seed "
        "and compare them as paired, with 3 pairs or more."
    )


def crossing(c: "Comparison") -> str:
    evidence = c.evidence
    if evidence.crossing == 2:
        return f"{evidence.crossing_note} Train for longer, or judge by the end."
    window = evidence.shown(evidence.window.delta)
    return f"The curves cross: the delta is {window} in the window, and {_ending(c)}. Judge by the end."


def spike(c: "Comparison") -> str:
    start = "The window's mean differs, but most of the window and the last 10 % do not, as after a spike."
    return start + _no_worse_sentence(c)


def unsettled(c: "Comparison") -> str:
    """Give the reason for `inconclusive` where neither a difference nor equivalence is shown."""
    evidence, margin = c.evidence, c.margin
    window, tail = evidence.window, evidence.last_tenth
    if evidence.p_different < ALPHA:
        found = f"The difference {_STRICTER}"
    elif window.p_value < ALPHA:
        found = f"The difference could come from {c.allowance_for}"
    else:
        found = f"The difference is within {_NOISE[evidence.noise_from or 'replicates']}"
    if evidence.final_gap:
        missing = _ending(c)
    elif not evidence.can_show_equivalence:
        missing = "equivalence cannot be shown because an arm has only one run"
    elif evidence.p_equivalent < ALPHA:
        missing = f"equivalence {_STRICTER}"
    elif max(window.p_above(margin.limits[0]), window.p_below(margin.limits[1])) < c.tests.level:
        missing = f"the last 10 % is not shown to be within the margin of {margin}"
    else:
        missing = f"a difference larger than the margin of {margin} is not ruled out"
    reason = f"{found}, and {missing}."
    if tail.p_value < ALPHA <= window.p_value:
        reason += f" The last 10 % alone does differ, by {evidence.shown(tail.delta)}."
    is_wide = evidence.noise_from == "scatter" and not evidence.final_gap
    more = " A second pair of runs would narrow it." if is_wide else ""
    return reason + _no_worse_sentence(c) + more


def _side(c: "Comparison") -> str:
    """Say whether the candidate is `higher` or `lower` over the window."""
    return "higher" if c.evidence.window.delta > 0 else "lower"


def _look(c: "Comparison") -> str:
    """Name the step of the early look, as `step 10 of 100`."""
    assert c.early_look
    return f"step {c.early_look.step:,} of {c.early_look.last_step:,}"


def _ending(c: "Comparison") -> str:
    """Say how far from the baseline the candidate ends."""
    return f"the candidate ends {c.evidence.shown(c.evidence.final_gap)} from the baseline"


def _no_worse_sentence(c: "Comparison") -> str:
    is_shown = c.lower_is_better and c.tests.not_worse < c.tests.level
    return " The candidate is shown to be no worse than the margin." * is_shown


def _beside_public_noise(c: "Comparison") -> str:
    if any(caveat.kind == "blow_up" for caveat in c.evidence.caveats):
        return "The candidate's loss blew up and came back, and the baseline's did not. "
    if not (c.measurement and (scale := c.measurement.public_scale)):
        return ""
    delta, sets = (
        f"The delta of {c.evidence.shown(c.evidence.window.delta)}",
        f"{scale.sets} public sets of reruns",
    )
    if scale.within_jitter:
        return f"{delta} is within the jitter of the gap from point to point. "
    if scale.exceeded == 0:
        return f"{delta} is within the noise of even the quietest of {sets}. "
    rest = (
        ", and within that of the rest" if scale.exceeded < scale.sets else ", but for the gap's own jitter"
    )
    return f"{delta} is beyond the noise of {scale.exceeded} of {sets}{rest}. "
