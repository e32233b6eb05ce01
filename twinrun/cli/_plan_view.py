"""Print what a launch is about to do, before it spends anything."""

import dataclasses
import shlex
from collections.abc import Mapping

from rich.console import Console

from twinrun.analysis.run import Run
from twinrun.analysis.settings import compare_settings
from twinrun.analysis.terminal import print_line, print_table
from twinrun.analysis.wording import plural
from twinrun.launch.experiment import PlannedComparison
from twinrun.launch.resolve import Settings
from twinrun.spec import RunSpec, command_line


def print_comparison_plan(
    console: Console, planned: PlannedComparison, settings: Mapping[str, Settings]
) -> None:
    baseline, candidate = planned.runs(1)
    analysis = planned.analysis
    more = f" (up to {analysis.max_replicates})" if analysis.max_replicates > analysis.replicates else ""
    code = baseline.code.name if baseline.code == candidate.code else "each arm's own code"
    print_line(
        console,
        f"{planned.name}: {plural(analysis.replicates, 'run')} an arm{more} on {code}, "
        f"trainer={candidate.trainer}, ranks={candidate.ranks}, device={candidate.device}",
        "bold",
    )
    stand_in = Run.from_arrays([0], [1])
    arms = ([dataclasses.replace(stand_in, settings=settings[run.id])] for run in (baseline, candidate))
    if differences := compare_settings(*arms).differences:
        rows = ([each.name, each.baseline, each.candidate] for each in differences)
        print_table(console, ["resolved setting", baseline.arm, candidate.arm], rows)
    else:
        print_line(console, "The arms resolve to the same settings, so this measures run-to-run noise.")
    console.print()


def print_run(console: Console, run: RunSpec, *, is_needed: bool) -> None:
    state = "to train" if is_needed else "finished"
    print_line(console, f"{run.name} ({run.id}), world size {run.world_size}: {state}")
    print_line(console, f"  {shlex.join(command_line(run.flags))}", "dim")
