"""`twinrun status`: how far an experiment's runs have come, and what they have cost."""

import argparse
import collections
from collections.abc import Iterator

from rich.console import Console

from twinrun.cli._experiment_dir import add_experiment_argument, find_experiment
from twinrun.formats.results import Result
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.slurm.budget import hours
from twinrun.launch.survey import Row, Survey, survey
from twinrun.report.terminal import print_line, print_plain, print_result, print_table
from twinrun.workflows.provisional import provisional

_LONGEST_TABLE = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    folder, console = find_experiment(arguments.experiment_dir), Console()
    experiment = Experiment.load(folder)
    found = survey(experiment, folder)
    print_line(console, f"{experiment.name}, in {folder.path}", "bold")
    _print_rows(console, found)
    console.print()
    print_line(console, _summary(found))
    for row in found.rows:
        if row.note and not (row.state == "queued" and row.note.isalpha()):
            print_line(console, f"{row.run.name} ({row.run.id}), {row.state}: {row.note}", "yellow")
        if row.log:
            print_line(console, f"  Its log is {row.log}")
    console.print()
    if folder.result.exists():
        print_result(Result.load(folder.result), console)
        return 0
    for planned in experiment.comparisons:
        print_line(console, f"{planned.name}: {provisional(planned, folder)}")
    print_line(console, f"No verdict yet. {_outlook(found)}")
    return 0


def _print_rows(console: Console, found: Survey) -> None:
    headers = ["run", "id", "state", "step", "attempts", *(["GPU-hours", "job"] if found.submission else [])]
    rows = [list(_cells(row))[: len(headers)] for row in found.rows]
    if len(rows) <= _LONGEST_TABLE:
        print_table(console, headers, rows)
        return
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    print_plain(console, ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (headers, *rows)))


def _cells(row: Row) -> Iterator[str]:
    waits = row.state == "queued" and row.note.isalpha()
    yield from (row.run.name, row.run.id, f"queued ({row.note})" if waits else row.state)
    yield f"{row.step}/{row.run.last_step}" if row.run.takes_steps else ""
    yield from (str(row.attempts), hours(row.gpu_hours), row.job_id)


def _summary(found: Survey) -> str:
    states = collections.Counter(row.state for row in found.rows if row.run.purpose == "train")
    summary = f"Runs: {', '.join(f'{count} {state}' for state, count in states.items())}."
    if found.submission is None:
        return summary
    limit = found.submission.setup.budget.gpu_hours
    used = hours(sum(row.gpu_hours for row in found.rows))
    return f"{summary} GPU-hours used: {used}{'' if limit is None else f' of {limit:g}'}."


def _outlook(found: Survey) -> str:
    if found.stop:
        return f"The experiment has stopped. {found.stop.message}"
    if job := found.analysis_job:
        return (
            f"Its analysis job, {job.id}, {'waits for the runs' if job.state == 'PENDING' else 'is running'}."
        )
    is_submitted = found.submission and not found.submission.setup.cluster.job_id
    if not is_submitted and any(row.state == "running" for row in found.rows):
        return "It comes when the runs of a declared look have ended."
    return "Nothing is under way that would give one. Launch again to resume."
