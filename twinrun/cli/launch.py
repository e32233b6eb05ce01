"""`twinrun launch`: train matched arms and give the verdict."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import get_args

from rich.console import Console

from twinrun.analysis.comparing.gate import gate_of
from twinrun.errors import InputError
from twinrun.formats.results import Requirement
from twinrun.report.bars import Bars
from twinrun.report.launch import print_outcome
from twinrun.report.preview import print_dry_run, print_preview
from twinrun.wording import printable
from twinrun.workflows.experiment import checked_launch, planned_launch
from twinrun.workflows.gate import check_requirement
from twinrun.workflows.publish import publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="NAME=VALUE", help="such as arm=gtp64 optimizer=muon +flags.lr=3e-3"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values: arm=gtp8,gtp64")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your own configs")
    parser.add_argument(
        "--require", choices=get_args(Requirement), help="exit with status 1 unless every comparison meets it"
    )


def run(arguments: argparse.Namespace) -> int:
    cluster = planned_launch(arguments.overrides, sweep=arguments.multirun, config_dir=arguments.config_dir)
    config, folder, console = cluster.request.config, cluster.request.folder, Console()
    if arguments.require:
        check_requirement(arguments.require, cluster.request)
    with checked_launch(cluster) as launch:
        print_preview(console, launch.preview())
        if config.dry_run:
            print_dry_run(console, dry_run := launch.dry_run())
            if dry_run.refusal:
                raise InputError(dry_run.refusal)
            return 0
        result = launch.start(Bars)
    if result is None:
        where = shlex.quote(str(folder.path))
        print(f"To watch: twinrun status {where}\nTo stop:  twinrun cancel {where}")
    if ended := result or ((config.wait or arguments.require) and launch.wait()):
        print_outcome(console, ended, folder.result, lambda: publish(folder, ended))
    if not (ended and arguments.require):
        return 0
    gate = gate_of(ended, arguments.require)
    for line in gate.lines:
        print(printable(line), file=sys.stderr)
    return int(not gate.passed)
