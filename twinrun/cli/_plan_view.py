"""Print what a launch is about to do, before it spends anything."""

import shlex
from collections.abc import Collection, Mapping

from rich.console import Console

from twinrun.analysis.checks.settings import compare_settings
from twinrun.formats.spec import RunSpec, command_line
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.attempts import commands
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.resolve import Settings
from twinrun.launch.runs.folders import has_ended
from twinrun.report.terminal import print_line, print_table
from twinrun.wording import plural

STAGES = {
    "preflight": "Judging each arm on one GPU",
    "init": "Saving the shared init and indexing the data",
    "check": "Checking what each arm loads",
    "smoke": "Taking each arm's first steps",
    "train": "Training",
}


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
    for note in planned.notes:
        print_line(console, note)
    if differences := compare_settings([settings[baseline.id]], [settings[candidate.id]]).differences:
        rows = ([each.name, each.baseline, each.candidate] for each in differences)
        print_table(console, ["resolved setting", baseline.arm, candidate.arm], rows)
    else:
        print_line(console, "The arms resolve to the same settings, so this measures run-to-run noise.")
    console.print()


def print_jobs(
    console: Console,
    experiment: Experiment,
    folder: ExperimentFolder,
    *,
    fresh: bool,
    with_commands: bool = True,
    stale: Collection[str] = (),
) -> None:
    """Each job's exact command, in the order in which they would start."""
    runs = experiment.runs()
    for run in experiment.jobs() if with_commands else ():
        is_redone = run.id in stale or (fresh and run.purpose == "train")
        done = has_ended(folder.run(run.id)) and not is_redone
        print_line(console, f"{run.name} ({run.id}): {'finished' if done else _size(run)}", "bold")
        if run.script or run.purpose == "preflight":
            attempt = 1 if is_redone else max(folder.run(run.id).attempts(), default=0) + 1
            command = commands.job(run, folder, attempt, {})
            if isinstance(command, commands.Call):
                command = commands.script_command(run, command.arguments["flags"])
            env = ["env"] * bool(run.unset) + [f"-u {shlex.quote(name)}" for name in run.unset]
            env += [f"{name}={shlex.quote(value)}" for name, value in command.env.items()]
            print_line(console, f"  {' '.join(env)} {shlex.join(command.words)}")
        else:
            print_line(console, f"  built-in trainer: {shlex.join(command_line(run.flags))}")
    gpus = [run.processes for run in runs if run.device == "cuda"]
    total = f"{max(gpus):,} GPUs a run, {sum(gpus):,} if all ran at once" if gpus else "0 GPUs"
    print_line(console, f"Dry run: {plural(len(runs), 'run')}, {total}. Nothing was started.")


def _size(run: RunSpec) -> str:
    if run.device == "cuda":
        return plural(run.processes, "GPU")
    return f"{plural(run.world_size, f'{run.ranks} rank')}, under twinrun's CPU adaptations"
