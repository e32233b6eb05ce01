"""What a search says, in words. The terminal and both reports share these."""

import shlex
from collections.abc import Iterator

from twinrun.formats.bisection import CommitBisection, SettingsBisection
from twinrun.formats.tensor_names import grouped
from twinrun.wording import duration, plural, short_hash

TRIAL_HEADINGS = ("tried", "outcome", "what it found")
_MOST_TENSORS = 5
_MOST_COMMITS = 20

Found = CommitBisection | SettingsBisection


def headline(result: Found) -> str:
    if isinstance(result, SettingsBisection):
        if not result.settings:
            return f"The cause is among {plural(len(result.candidates), 'setting')}"
        verb = "together make" if len(result.settings) > 1 else "makes"
        return f"{' and '.join(result.settings)} {verb} the difference"
    if result.first_bad:
        return f"The first commit that differs is {result.first_bad}"
    return f"The first commit that differs is one of {len(result.candidates):,}"


def answer(result: Found) -> tuple[list[str], list[list[str]]]:
    """Return a table's headings and rows."""
    if isinstance(result, SettingsBisection):
        return ["setting", "baseline", "candidate"], [
            [name, *result.values[name]] for name in result.candidates
        ]
    rows = [[short_hash(commit.hash), commit.subject] for commit in result.candidates]
    if (more := len(rows) - _MOST_COMMITS) > 0:
        rows[_MOST_COMMITS // 2 : -_MOST_COMMITS // 2] = [["…", f"and {more:,} more, in the JSON"]]
    return ["commit", "subject"], rows


def facts(result: Found) -> Iterator[tuple[str, str]]:
    if names := list(grouped(result.tensors)):
        more = f" and {len(names) - _MOST_TENSORS} more" if len(names) > _MOST_TENSORS else ""
        yield "tensors", ", ".join(names[:_MOST_TENSORS]) + more
    skipped = sum(trial.outcome == "cannot run" for trial in result.trials)
    trials = f"{plural(len(result.trials), 'trial')} by the {result.decided_by}"
    yield (
        "search",
        f"{trials}{f', of which {skipped} could not run' * bool(skipped)}; {duration(result.seconds)}",
    )
    if isinstance(result, CommitBisection):
        yield "between", f"{result.good} and {result.bad}"


def remarks(result: Found) -> list[str]:
    others = result.other_causes if isinstance(result, SettingsBisection) else []
    return [*(f"Another difference comes from {' with '.join(names)}." for names in others), *result.notes]


def trial_rows(result: Found) -> list[tuple[str, str, str]]:
    is_commit = isinstance(result, CommitBisection)
    return [
        (short_hash(trial.tried) if is_commit else trial.tried, trial.outcome, " ".join(trial.reason.split()))
        for trial in result.trials
    ]


def check_title(result: Found) -> str:
    if isinstance(result, CommitBisection):
        return f"Against its parent, {short_hash(result.parent or '')}"
    return "The baseline with only that changed"


def command(result: Found) -> str:
    return shlex.join(result.check.command) if result.check else ""
