"""Print how far an experiment's runs have come, and what they have cost."""

import collections
from collections.abc import Iterator

from rich.console import Console

from twinrun.formats.status import Progress, RunStatus, Status
from twinrun.report.terminal import print_line, print_plain, print_result, print_table
from twinrun.wording import hours

_LONGEST_TABLE = 100


def print_status(console: Console, status: Status) -> None:
    print_line(console, f"{status.name}, in {status.folder}", "bold")
    _print_rows(console, status.progress)
    console.print()
    print_line(console, _summary(status.progress))
    for row in status.progress.runs:
        if row.note and not (row.state == "queued" and row.note.isalpha()):
            print_line(console, f"{row.run.name} ({row.run.id}), {row.state}: {row.note}", "yellow")
        if row.log:
            print_line(console, f"  Its log is {row.log}")
    console.print()
    if status.result:
        print_result(status.result, console)
        return
    for name, sentence in status.provisional.items():
        print_line(console, f"{name}: {sentence}")
    print_line(console, f"No verdict yet. {status.progress.outlook}")


def _print_rows(console: Console, found: Progress) -> None:
    headers = ["run", "id", "state", "step", "attempts", *(["GPU-hours", "job"] if found.is_on_slurm else [])]
    rows = [list(_cells(row))[: len(headers)] for row in found.runs]
    if len(rows) <= _LONGEST_TABLE:
        print_table(console, headers, rows)
        return
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    print_plain(console, ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (headers, *rows)))


def _cells(row: RunStatus) -> Iterator[str]:
    waits = row.state == "queued" and row.note.isalpha()
    yield from (row.run.name, row.run.id, f"queued ({row.note})" if waits else row.state)
    yield f"{row.step}/{row.run.last_step}" if row.run.takes_steps else ""
    yield from (str(row.attempts), hours(row.gpu_hours), row.job_id)


def _summary(found: Progress) -> str:
    states = collections.Counter(row.state for row in found.runs if row.run.purpose == "train")
    summary = f"Runs: {', '.join(f'{count} {state}' for state, count in states.items())}."
    if not found.is_on_slurm:
        return summary
    limit = found.budget_gpu_hours
    used = hours(sum(row.gpu_hours for row in found.runs))
    return f"{summary} GPU-hours used: {used}{'' if limit is None else f' of {limit:g}'}."
