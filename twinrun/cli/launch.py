"""`twinrun launch`: train matched arms and give the verdict."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from twinrun.cli import _plan_view
from twinrun.cli._publish import publish
from twinrun.cli._slurm import SlurmLaunch
from twinrun.configs.compose import compose
from twinrun.formats.results import Result
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.local.cluster import LocalCluster
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.plan.planner import plan
from twinrun.launch.plan.resolve import Settings, resolve
from twinrun.launch.runs import folders, reuse
from twinrun.launch.wandb.mirror import mirroring
from twinrun.processes import machine, ranks
from twinrun.processes.workers import Workers
from twinrun.report.tensors import print_audit
from twinrun.wording import plural
from twinrun.workflows import verdict
from twinrun.workflows.audit import audits_before_launch, store_audits


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as arm=gtp64 optimizer=muon +flags.lr=3e-3"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values: arm=gtp8,gtp64")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your own configs")


def run(arguments: argparse.Namespace) -> int:
    composed = compose(arguments.overrides, sweep=arguments.multirun, config_dir=arguments.config_dir)
    config, console = composed.shared, Console()
    experiment = plan(composed, _as_typed(arguments))
    experiment = dataclasses.replace(experiment, inheritance=Inheritance.here(config.cluster))
    experiment.check_contrasts()
    folder = experiment.folder(Path(config.out).expanduser().resolve())
    stale = reuse.stale_jobs(experiment, folder, config.cluster.smoke_steps)
    for line in reuse.explain(stale):
        print(line, file=sys.stderr)
    redone = {each.run.id: each.run for each in stale}
    slurm = SlurmLaunch(config, experiment, folder, redone) if config.cluster.name == "slurm" else None
    if not (slurm or config.dry_run):
        for each in experiment.runs():
            ranks.check_fits(each)

    with Workers() as workers:
        # What Megatron said of a stale arm is stale too.
        remembered = experiment.folder(workers.scratch) if stale else folder
        settings = resolve(experiment, remembered, workers)
        for planned in experiment.comparisons:
            matching.check_settings(planned, settings)
            verdict.check_declared(planned, settings)
        audits = audits_before_launch(workers, experiment, remembered)
        for planned in experiment.comparisons:
            _plan_view.print_comparison_plan(console, planned, settings)
            print_audit(console, audits[planned.name], brief=True)
            console.print()
        if slurm:
            slurm.print_cost(console)
        if config.dry_run:
            if slurm:
                slurm.print_scripts(console)
            _plan_view.print_jobs(
                console, experiment, folder, fresh=config.fresh, with_commands=not slurm, stale=redone
            )
            return 0

        machine.check_disk(folder.out)
        declare = functools.partial(
            _declare, experiment, folder, audits, [*redone.values()], fresh=config.fresh
        )
        if not slurm:
            try:
                result = _train(declare(), folder, settings, workers, config.cluster.stall_minutes)
            except KeyboardInterrupt:
                again = " without fresh=true" if config.fresh else ""
                print(f"\nInterrupted. Run the same command{again} to resume.", file=sys.stderr)
                raise

    # Outside, so that no Megatron stays loaded on a login node while this waits.
    if outcome := slurm.start(settings, declare) if slurm else result:
        publish(experiment, folder, outcome, console)
    return 0


def _declare(
    experiment: Experiment,
    folder: ExperimentFolder,
    audits: dict[str, Any],
    stale: list[RunSpec],
    *,
    fresh: bool,
) -> Experiment:
    folders.set_aside([*stale, *(experiment.runs() if fresh else ())], folder)
    declared = experiment.declare(folder, anew=fresh)
    store_audits(audits, folder)
    return declared


def _train(
    experiment: Experiment,
    folder: ExperimentFolder,
    settings: dict[str, Settings],
    workers: Workers,
    stall_minutes: float | None,
) -> Result:
    cluster = LocalCluster(experiment, folder, settings, workers, stall_minutes)
    if reused := sum(folders.has_ended(folder.run(each.id)) for each in experiment.runs()):
        print(f"Reusing {plural(reused, 'finished run')}.", file=sys.stderr)
    while (look := verdict.judge(experiment, folder)).result is None:
        print(
            f"{_plan_view.STAGES[look.needed[0].purpose]}: {plural(len(look.needed), 'job')}.",
            file=sys.stderr,
        )
        with mirroring(experiment, folder, look.needed):
            cluster.train(look.needed)
    look.result.save(folder.result)
    return look.result


def _as_typed(arguments: argparse.Namespace) -> list[str]:
    config_dir = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
    return [*["-m"] * arguments.multirun, *config_dir, *arguments.overrides]
