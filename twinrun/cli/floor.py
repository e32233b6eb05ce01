"""`twinrun floor`: store the noise of reruns, so that later comparisons need fewer runs."""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.analysis.stats.floor import Floor, noise_floor
from twinrun.analysis.stats.planning import POWER, Design
from twinrun.cli._flags import add_at_argument, add_varied_argument, add_window_argument
from twinrun.cli._sources import add_source_arguments, read_arm
from twinrun.errors import InputError
from twinrun.report.terminal import print_line, print_warnings
from twinrun.wording import plural


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="reruns of one recipe")
    parser.add_argument(
        "--set",
        dest="sets",
        nargs="+",
        action="append",
        default=[],
        metavar="RUN",
        help="reruns of a related recipe; may be repeated",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="where to store the floor")
    add_source_arguments(parser)
    add_window_argument(parser)
    add_at_argument(parser)
    add_varied_argument(parser)
    parser.add_argument(
        "--paired", action="store_true", help="each two sets hold the same seeds in one order"
    )
    parser.add_argument("--absolute", action="store_true", help="for comparisons with --margin-abs")


def run(arguments: argparse.Namespace) -> int:
    sets = [sources for sources in (arguments.runs, *arguments.sets) if sources]
    if not sets:
        raise InputError("Give 2 or more reruns of one recipe.")
    _check_destination(arguments.out)
    floor = noise_floor(
        [read_arm(sources, arguments) for sources in sets],
        window=arguments.window,
        at=arguments.at,
        varied=arguments.varied,
        paired=arguments.paired,
        absolute=arguments.absolute,
    )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    floor.save(arguments.out)

    scale, unit = (1, "") if floor.absolute else (100, " %")
    sd = scale * floor.noise["window"].sd
    effect = Design(sd, floor.df, floor.paired).smallest_effect(1)
    console = Console()
    print_line(
        console,
        f"Stored {arguments.out}: {floor.metric} over {floor.window} has an sd of {sd:.3g}{unit} "
        f"between {'pairs' if floor.paired else 'runs'} ({plural(len(floor.runs), 'run')}, "
        f"{floor.df:.3g} degrees of freedom; what varied: {floor.varied}).",
    )
    print_line(console, f"With it, one run against one finds {effect:.3g}{unit} with {POWER:.0%} power.")
    print_warnings(console, floor.warnings)
    return 0


def _check_destination(path: Path) -> None:
    """`--out *.csv`, or any other slip, must not cost the user a log."""
    if path.is_dir() or (path.exists() and path.stat().st_size):
        try:
            Floor.load(path)
        except InputError:
            raise InputError(f"{path} exists and is not a floor. Choose another file for --out.") from None
