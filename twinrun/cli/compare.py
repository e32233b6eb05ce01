"""`twinrun compare`: the verdict on runs that the user already has."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from twinrun.analysis import history
from twinrun.analysis.checks.other_metrics import movements
from twinrun.analysis.checks.replicates import implied_name
from twinrun.analysis.comparison import Comparison
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT
from twinrun.analysis.gates import REQUIREMENTS, apply_gate
from twinrun.analysis.result import result_of, with_command
from twinrun.analysis.several import compare_candidates, compare_metrics
from twinrun.analysis.stats.family import holm
from twinrun.analysis.stats.floor import Floor
from twinrun.analysis.stats.public_noise import PUBLIC
from twinrun.cli._flags import (
    add_at_argument,
    add_json_argument,
    add_varied_argument,
    add_window_argument,
    print_json,
)
from twinrun.cli._other_metrics import read_metric, read_other_metrics
from twinrun.cli._sources import add_source_arguments
from twinrun.errors import InputError
from twinrun.formats import store
from twinrun.formats.stored_files import as_json
from twinrun.report import PAGE, write_report
from twinrun.report.terminal import print_result
from twinrun.secrets import redacted
from twinrun.wording import printable

REQUIREMENT_FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-a",
        dest="baseline",
        nargs="+",
        action="extend",
        required=True,
        metavar="RUN",
        help="the baseline's runs",
    )
    parser.add_argument(
        "-b", dest="candidate", nargs="+", action="extend", metavar="RUN", help="the candidate's runs"
    )
    parser.add_argument(
        "--candidate",
        dest="named",
        nargs="+",
        action="append",
        metavar=("NAME", "RUN"),
        help="in place of -b: a candidate's name and runs; repeat it to rank several",
    )
    # Here alone, --metric may be repeated.
    parser.conflict_handler = "resolve"
    sources = parser.add_argument_group("reading the runs")
    add_source_arguments(sources)  # type: ignore[arg-type]
    sources.add_argument(
        "--metric",
        action="append",
        metavar="NAME",
        help="the metric (default: the training loss); may be repeated",
    )
    add_window_argument(parser)
    add_at_argument(parser)
    margin = parser.add_mutually_exclusive_group()
    margin.add_argument(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN_PCT,
        metavar="PCT",
        help="the largest difference that counts as equivalent (default: %(default)s)",
    )
    margin.add_argument("--margin-abs", type=float, metavar="SIZE", help="a margin in the metric's own units")
    parser.add_argument(
        "--floor",
        metavar="FILE",
        help="stored noise: a file from `twinrun floor`, a folder from `twinrun track`, or `public`",
    )
    parser.add_argument("--paired", action="store_true", help="both arms hold the same seeds in one order")
    add_varied_argument(parser)
    parser.add_argument(
        "--max-runs", type=int, metavar="N", help="you add runs until it is clear, up to N an arm"
    )
    parser.add_argument(
        "--interleaved", action="store_true", help="the arms' jobs ran in turn, so step time gets a verdict"
    )
    parser.add_argument("--require", choices=REQUIREMENTS, help="exit with status 1 unless this holds")
    parser.add_argument(
        "--skip-guard", action="append", metavar="NAME", help="go without a guard that some of the logs lack"
    )
    parser.add_argument(
        "--report", type=Path, metavar="DIR", help="write report.html, report.md and result.json there"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    candidates = _candidates(arguments)
    if arguments.report:
        _prepare(arguments.report)
    comparisons = _compare(candidates, arguments)
    gate = apply_gate(comparisons, arguments.require) if arguments.require else None
    _show(comparisons, arguments)
    if gate is None:
        return 0
    for line in gate.lines:
        print(printable(line), file=sys.stderr)
    return 0 if gate.passed else REQUIREMENT_FAILED


def _candidates(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Each candidate's sources, under its name."""
    if bool(arguments.candidate) == bool(arguments.named):
        raise InputError("Give one candidate with -b RUN..., or each of several with --candidate NAME RUN...")
    candidates: dict[str, list[str]] = {}
    for name, *sources in arguments.named or [["candidate", *arguments.candidate]]:
        if not sources or not name.strip() or (arguments.named and Path(name[:255]).is_file()):
            raise InputError(f"--candidate takes a name and then the runs, and it was given {name!r} first.")
        if candidates.setdefault(name, sources) is not sources:
            raise InputError(f"Two candidates are called {name!r}. Give each a name of its own.")
    return candidates


def _compare(candidates: dict[str, list[str]], arguments: argparse.Namespace) -> list[Comparison]:
    metrics = arguments.metric or [None]
    stored = None if arguments.floor in (None, PUBLIC) else Path(arguments.floor)
    nightly = history.load(stored) if stored and history.exists(stored) else None
    floor = Floor.load(stored) if stored and not nightly else arguments.floor

    def read(sources: list[str]) -> list[list[Run]]:
        return [read_metric(sources, metric, arguments) for metric in metrics]

    baseline, arms = read(arguments.baseline), {name: read(sources) for name, sources in candidates.items()}
    if nightly:
        # Tonight's run is often tracked and compared, and its noise must not count twice.
        compared = [run for arm in (baseline, *arms.values()) for runs in arm for run in runs]
        floor = nightly.floor(without=compared)
    options = {
        "floor": floor,
        "window": arguments.window,
        "at": arguments.at,
        "margin_pct": arguments.margin,
        "margin_abs": arguments.margin_abs,
        "paired": arguments.paired,
        "varied": arguments.varied,
        "max_runs": arguments.max_runs,
        "interleaved": arguments.interleaved,
        "skip_guards": arguments.skip_guard or (),
    }
    ours = implied_name(baseline[0])
    if arguments.named:
        ranked = compare_candidates(baseline, arms, **options)
        return [replace(each, arm_names=(ours, each.arm_names[1])) for each in ranked]
    [candidate] = arms.values()
    theirs = implied_name(candidate[0])
    names = (None, None) if ours == theirs else (ours, theirs)
    first, *rest = (
        replace(c, arm_names=names) for c in holm(compare_metrics(baseline, candidate, **options))
    )
    if len(first.runs) == 2 and not rest:
        pairs, notes = read_other_metrics(
            [arguments.baseline, arguments.candidate], metrics[0], first.metric, arguments
        )
        first = replace(
            first, also_moved=tuple(movements(pairs)) if pairs else None, notes=first.notes + notes
        )
    return [first, *rest]


def _prepare(folder: Path) -> None:
    """Before the logs are read, which can take minutes."""
    if store.ExperimentFolder(folder).plan.exists():
        raise InputError(
            f"--report {folder} would replace an experiment's own result. Choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--report needs a folder, and {folder} cannot be one: {error.strerror}.") from None


def _show(comparisons: list[Comparison], arguments: argparse.Namespace) -> None:
    result = result_of(comparisons, curves=bool(arguments.report) or not arguments.json)
    try:
        if arguments.json:
            print_json(as_json(result_of(comparisons) if arguments.report else result))
        else:
            print_result(redacted(result))
    finally:
        # A reader that stops early, such as `head`, must not cost the report.
        if arguments.report:
            shared = redacted(with_command(result, _command(arguments)))
            shared.save(store.ExperimentFolder(arguments.report).result)
            write_report(shared, arguments.report)
            print(f"Report: {arguments.report / PAGE}", file=sys.stderr)


def _command(arguments: argparse.Namespace) -> list[str]:
    """The words that give this result again."""
    words = [
        "compare",
        "-a",
        *arguments.baseline,
        *(["-b", *arguments.candidate] if arguments.candidate else []),
    ]
    for named in arguments.named or []:
        words += ["--candidate", *named]
    unused = {"baseline", "candidate", "named", "json", "report", "margin" if arguments.margin_abs else ""}
    for name, value in vars(arguments).items():
        if name not in unused and value is not None and value is not False:
            for each in value if isinstance(value, list) else [value]:
                words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return words
