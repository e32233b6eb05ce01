"""Compare the facts of every step of two jobs, which may still be running."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from twinrun.analysis.recordings.names import Match
from twinrun.analysis.tensors.distance import ratio_of_norms
from twinrun.analysis.tensors.section import Compared
from twinrun.analysis.tensors.stages import findings
from twinrun.formats.diff import STAGES, Cause, Finding
from twinrun.formats.facts import Batch, Group, JobFacts, compare_batches, paired_batches
from twinrun.formats.trace import Section
from twinrun.wording import plural

BATCH, OPTIMIZER = "batch", "optimizer"
# A rate may be kept in fp32, and a schedule may end a rounding away from zero.
_SAME_SETTING, _AS_ZERO = 1e-5, 1e-7
_CAUSES: dict[str, Cause] = {"lr": "learning rate", "weight_decay": "weight decay"}


@dataclass(frozen=True)
class FactsComparison:
    differences: list[Compared]
    """The first of each kind, the earliest first."""
    steps: int
    """Those that both jobs have taken."""
    batches: int
    """Those whose batches could be compared."""
    not_checked: list[str]

    @property
    def findings(self) -> list[Finding]:
        return [finding for difference in self.differences for finding in findings(difference)]


def compare_facts(
    baseline: JobFacts, candidate: JobFacts, offset: int = 0, matches: Sequence[Match] = ()
) -> FactsComparison:
    """Compare all the steps that both have taken, where the baseline's numbers are higher by `offset`."""
    steps = [step for step in sorted(baseline.iterations) if step - offset in candidate.iterations]
    pairs = paired_batches(baseline, candidate, offset)
    batches = compare_batches(baseline, candidate, offset)
    found = [
        # The first step may have a warm-up pass, which is rightly erased.
        next(filter(None, (lost_gradients(old, new) for old, new in pairs[1:])), None),
        *(other_batch(old, new) for old, new in pairs if old.step == batches.first_different),
        _random_state(pairs),
        _step_count(baseline, candidate, offset, steps),
        *_settings(baseline, candidate, offset, steps, matches),
    ]
    first_of_kind: dict[object, Compared] = {}
    for difference in sorted(filter(None, found), key=in_order):
        first_of_kind.setdefault((difference.section.stage, difference.cause), difference)
    gaps = [
        f"The steps of {facts.folder} after step {facts.steps}, where the recorder stopped: {facts.failure}."
        for facts in (baseline, candidate)
        if facts.failure
    ]
    if unknown := len(pairs) - batches.compared:
        gaps.append(
            f"The batch in {unknown} of {plural(len(pairs), 'step')}, where its tokens could not be told."
        )
    return FactsComparison(list(first_of_kind.values()), len(steps), batches.compared, gaps)


def in_order(difference: Compared) -> tuple[int, int]:
    """Sort by step, then by stage. Gradients that were erased are why a batch seems to lack tokens."""
    stage = -1 if difference.cause == "lost gradients" else STAGES.index(difference.section.stage)
    return difference.section.step, stage


def lost_gradients(old: Batch, new: Batch) -> Compared | None:
    if old.erased == new.erased:
        return None
    role, count = ("candidate", new.erased) if new.erased > old.erased else ("baseline", old.erased)
    passes = "1 backward pass" if count == 1 else f"{count} backward passes"
    return Compared(
        section=Section(old.step, "gradient"),
        name="zero_grad",
        distance=math.inf,
        signatures=(f"the {role} erased the gradients of {passes} before its step",),
        cause="lost gradients",
    )


def other_batch(old: Batch, new: Batch) -> Compared:
    ours, theirs = (old.reached, new.reached) if old.reached and new.reached else (old.given, new.given)
    counts = [digest[1] if digest else 0 for digest in (ours, theirs)]
    words = [f"other tokens: {counts[1]:,} of them, and {counts[0]:,} in the baseline"]
    for whose, batch in (("the candidate's", new), ("the baseline's", old)):
        words += (
            [f"{whose} ranks {batch.repeats[0]} and {batch.repeats[1]} read the same"]
            if batch.repeats
            else []
        )
    return Compared(
        section=Section(old.step, "batch"), name=BATCH, distance=math.inf, signatures=tuple(words)
    )


def other_random_state(old: Batch, new: Batch) -> Compared:
    if old.random and new.random:
        words = "the forward pass draws random numbers, as dropout does, and the two jobs drew other ones"
    else:
        words = f"only the {'baseline' if old.random else 'candidate'} draws random numbers, as dropout does"
    section = Section(old.step, "forward")
    return Compared(
        section=section, name="model", distance=math.inf, signatures=(words,), cause="random state"
    )


def _random_state(pairs: Sequence[tuple[Batch, Batch]]) -> Compared | None:
    """Find where the jobs' draws part. Those that cut their batches differently never draw alike."""
    seen = [(old, new) for old, new in pairs if old.given and new.given]
    if not seen or seen[0][0].random != seen[0][1].random:
        return None
    return next((other_random_state(old, new) for old, new in seen if old.random != new.random), None)


def _step_count(
    baseline: JobFacts, candidate: JobFacts, offset: int, steps: Sequence[int]
) -> Compared | None:
    kinds = [[group.kinds for group in facts.groups.values()][:1] for facts in (baseline, candidate)]
    for step in steps if kinds[0] == kinds[1] else ():
        old, new = baseline.counts.get(step), candidate.counts.get(step - offset)
        if old is not None and new is not None and old != new:
            return Compared(
                section=Section(step, "update"),
                name=OPTIMIZER,
                distance=ratio_of_norms(abs(new - old), old),
                signatures=(
                    f"the optimizer takes this for its step {new}, and the baseline's for step {old}",
                ),
                cause="optimizer state",
            )
    return None


def _settings(
    baseline: JobFacts, candidate: JobFacts, offset: int, steps: Sequence[int], matches: Sequence[Match]
) -> Iterator[Compared]:
    # A step that one job skipped may or may not have moved its schedule on.
    by_iteration = {iteration: step for step, iteration in candidate.iterations.items()}
    for old, new, names in _paired_groups(baseline, candidate, matches):
        keys = {key for settings in old.settings.values() for key in settings}
        for key in sorted(keys if old.kinds == new.kinds else keys & _CAUSES.keys()):
            zero = _AS_ZERO * max(abs(settings.get(key, 0)) for settings in old.settings.values())
            for step in steps:
                ours = old.settings.get(step, {}).get(key)
                theirs = new.settings.get(step - offset, {}).get(key)
                if ours is None or theirs is None or _is_close(ours, theirs, zero):
                    continue
                iteration = baseline.iterations[step] - offset
                if iteration != candidate.iterations[step - offset]:
                    alike = new.settings.get(by_iteration.get(iteration, 0), {}).get(key, ours)
                    if _is_close(ours, alike, zero):
                        continue
                yield _other_setting(step, key, ours, theirs, names)
                break


def _is_close(old: float, new: float, zero: float) -> bool:
    return math.isclose(old, new, rel_tol=_SAME_SETTING, abs_tol=zero)


def _other_setting(step: int, key: str, old: float, new: float, names: Sequence[str]) -> Compared:
    others = f", for it and {plural(len(names) - 1, 'other weight')}" if len(names) > 1 else ""
    return Compared(
        section=Section(step, "update"),
        name=names[0] if names else OPTIMIZER,
        distance=ratio_of_norms(abs(new - old), abs(old)),
        signatures=(f"{key} is {new:.6g}, and {old:.6g} in the baseline{others}",),
        cause=_CAUSES.get(key),
    )


def _paired_groups(
    baseline: JobFacts, candidate: JobFacts, matches: Sequence[Match]
) -> list[tuple[Group, Group, list[str]]]:
    """Pair the groups that have weights in common, since two scripts may arrange them differently."""
    theirs = {name: member for match in matches for name in match.baseline for member in match.candidate}
    pairs = []
    for old in baseline.groups.values():
        members = {theirs.get(name, name) for name in old.members}
        for new in candidate.groups.values():
            if names := [name for name in new.members if name in members]:
                pairs.append((old, new, names))
    if pairs or not (baseline.groups and candidate.groups):
        return pairs
    return [(_extreme(baseline, sign), _extreme(candidate, sign), []) for sign in (1, -1)]


def _extreme(facts: JobFacts, sign: int) -> Group:
    """Stand in for groups without names by the greatest, or least, value of each setting."""
    settings: dict[int, dict[str, float]] = {}
    for group in facts.groups.values():
        for step, step_settings in group.settings.items():
            known = settings.setdefault(step, {})
            known |= {
                key: sign * max(sign * value, sign * known.get(key, value))
                for key, value in step_settings.items()
            }
    return replace(next(iter(facts.groups.values())), settings=settings)
