"""What both reports say, as plain text. Each format escapes it in its own way."""

import shlex
from collections import Counter
from collections.abc import Sequence

from twinrun.formats.audit import Audit
from twinrun.formats.results import ROLES, ComparisonResult, LaunchedArms, Result, Role, RunResult
from twinrun.report.words import statements
from twinrun.wording import amount, between, count, place, plural

SYMBOLS = {
    "identical": "≡",
    "equivalent": "=",
    "better": "▼",
    "worse": "▲",
    "lower": "▼",
    "higher": "▲",
    "inconclusive": "?",
    "diverged": "✕",
}
_TONES = {"identical": "good", "equivalent": "good", "better": "good", "worse": "bad", "diverged": "bad"}
_CLAIMS = {
    "identical": "is identical to",
    "equivalent": "is equivalent to",
    "better": "is better than",
    "worse": "is worse than",
    "lower": "is lower than",
    "higher": "is higher than",
}
_NOT_SET = "(not set)"
_MOST_FLAGS = 2


def title(result: Result) -> str:
    first = result.comparisons[0]
    if first.rank:
        return f"candidates against {arm_name(first, 'baseline')}"
    return (result.experiment or first).name


def tone(c: ComparisonResult) -> str:
    return "bad" if statements.objection(c) else _TONES.get(c.verdict, "open")


def verdict(c: ComparisonResult) -> str:
    return f"{c.verdict}{statements.when(c)}{statements.objection(c)}"


def arm_name(c: ComparisonResult, arm: Role) -> str:
    return (statements.given_name(c, arm) if c.arms or c.rank else None) or f"the {arm}"


def arm_label(c: ComparisonResult, arm: Role) -> str:
    name = statements.given_name(c, arm)
    return f"{arm} ({name})" if name and name != arm else arm


def matchup(c: ComparisonResult, primary: ComparisonResult) -> str:
    """Name the arms, their Megatron, and what else sets this comparison apart from the primary one."""
    if not c.arms:
        return f"rank {c.rank}, against {arm_name(c, 'baseline')}" if c.rank else ""
    ours, theirs = c.arms.baseline.flags, c.arms.candidate.flags
    usual = (primary.arms or c.arms).baseline.flags
    apart = [name for name, value in ours.items() if value == theirs.get(name) != usual.get(name)]
    # Another optimizer brings its own learning rate and more, which its name implies.
    named = ["optimizer"] if "optimizer" in apart else apart[:_MOST_FLAGS]
    flags = [name if ours[name] is True else f"{name}={ours[name]}" for name in named]
    arms = f"{arm_name(c, 'candidate')} against {arm_name(c, 'baseline')}"
    return ", ".join(filter(None, [arms, _code(c.arms), *flags]))


def _code(arms: LaunchedArms) -> str:
    names = (arms.of(arm).versions.get("megatron", "") for arm in reversed(ROLES))
    return " against ".join(dict.fromkeys(names))


def headline(result: Result) -> str:
    """Put the verdict into one sentence."""
    comparisons = result.comparisons_and_contrasts
    if len(comparisons) == 1:
        return claim(comparisons[0])
    tally = [f"{number} {word}" for word, number in Counter(c.verdict for c in comparisons).items()]
    moved = sum(statements.short_objection(c) == "guard moved" for c in comparisons)
    guards = f"; a guard moved in {moved}" if moved else ""
    stopped = sum(bool(c.stopped_early) for c in comparisons)
    early = f"; {stopped} stopped early" if stopped else ""
    return f"{plural(len(comparisons), 'comparison')}: {', '.join(tally)}{early}{guards}."


def claim(c: ComparisonResult) -> str:
    baseline, candidate = (arm_name(c, arm) for arm in ROLES)
    if c.verdict == "diverged":
        lost = Counter(
            arm
            for arm in ROLES
            for run in c.of(arm)
            for divergence in c.diverged
            if divergence.run == run.name
        )
        which = " and ".join(f"{lost[arm]} of {plural(len(c.of(arm)), f'{arm} run')}" for arm in lost)
        return f"{which} diverged, so the arms cannot be compared."
    if c.verdict == "inconclusive":
        start = f"These runs cannot tell whether {candidate} differs from {baseline}"
    else:
        subject = "The candidate" if candidate == "the candidate" else candidate
        start = f"{subject} {_CLAIMS[c.verdict]} {baseline}{statements.when(c)}"
    size = "" if c.verdict == "identical" else f": {amount(c.delta, c.unit)}"
    return f"{start}{size} in {c.metric}{statements.objection(c)}."


def numbers(c: ComparisonResult) -> dict[str, str]:
    """Return one row of the table of verdicts, by heading."""
    lag = ""
    if (shown := statements.shown_lag(c)) and shown.value and c.axis:
        lag = f"{count(abs(shown.value), c.axis)} {c.axis} {'behind' if shown.value > 0 else 'ahead'}"
    return {
        "Final value": " against ".join(filter(None, (statements.final(c, arm) for arm in reversed(ROLES)))),
        "Delta": "" if c.delta is None else amount(c.delta, c.unit),
        "95 % interval": between(c.ci, c.unit) if c.ci else "",
        "Delta / noise": "" if c.noise_multiple is None else f"{c.noise_multiple:.1f}x",
        "Lag": lag,
    }


def differences(c: ComparisonResult) -> list[tuple[str, str, str]]:
    """List what differs, with each arm's value: first the code and the environment, then the settings."""
    rows = []
    if c.arms:
        ours, theirs = (
            {"world size": str(arm.world_size), **arm.versions}
            | {f"${name}": value for name, value in arm.env.items()}
            for arm in (c.arms.of(arm) for arm in ROLES)
        )
        both = ((name, ours.get(name, _NOT_SET), theirs.get(name, _NOT_SET)) for name in ours | theirs)
        rows = [row for row in both if row[1] != row[2]]
    named = {name.replace(" ", "_") for name, _, _ in rows}
    return rows + [
        (setting.name, setting.baseline, setting.candidate)
        for setting in c.settings
        if setting.name not in named
    ]


def setup(c: ComparisonResult) -> str:
    if not c.arms:
        return ""
    arm = c.arms.baseline
    parts = [_code(c.arms), f"trainer={arm.trainer}", f"ranks={arm.ranks}", arm.device]
    return ", ".join(filter(None, parts))


def audit_summary(c: ComparisonResult) -> str | None:
    """Sum up the audit in a sentence.

    None where no audit was asked for. One that could not be made must not read as a clean one.
    """
    if not (audit := c.audit):
        return None
    if audit.findings:
        return f"The update rules differ: {plural(len(audit.findings), 'finding')}."
    if audit.parameters_compared == 0:
        return "The audit could not be made."
    return "No findings in the update rules. That does not show that the arms train alike."


def findings(c: ComparisonResult) -> list[tuple[str, ...]]:
    return rule_rows(c.audit) if c.audit else []


def rule_rows(audit: Audit) -> list[tuple[str, ...]]:
    return [
        (finding.parameter, finding.rule, finding.baseline, finding.candidate) for finding in audit.findings
    ]


def runs(c: ComparisonResult) -> list[tuple[str, str, str]]:
    """Return each run's name, its arm, and its mean in the window or why it has none."""
    causes = {
        divergence.run: f"{divergence.cause} at {place(divergence.step, c.step_unit)}"
        for divergence in c.diverged
    }

    def outcome(run: RunResult) -> str:
        if run.window_mean is None:
            return causes.get(run.name, "not measured")
        return f"{run.window_mean:.7g}{'' if run.counted else ', not counted: it repeats another run'}"

    return [
        (f"{run.name} ({run.id})" if run.id else run.name, arm, outcome(run))
        for arm in ROLES
        for run in c.of(arm)
    ]


def command(result: Result) -> str:
    return shlex.join(result.command or [])


def versions(result: Result) -> dict[str, str]:
    """List the versions of what trained the runs, and of what analysed them."""
    arms = [c.arms.of(arm) for c in result.comparisons if c.arms for arm in ROLES]
    uses = {
        "Trained with": _join_versions([arm.versions for arm in arms]),
        "Analysed with": _join_versions([result.versions or {}]),
    }
    return {use: listed for use, listed in uses.items() if listed}


def _join_versions(sets: Sequence[dict[str, str]]) -> str:
    pairs = dict.fromkeys((name, version) for run_versions in sets for name, version in run_versions.items())
    return ", ".join(sorted(v if v.startswith(name) else f"{name} {v}" for name, v in pairs))
