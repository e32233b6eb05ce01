"""`twinrun read`: show what twinrun understands of a log."""

import argparse
import math
from typing import Any

import numpy as np

from twinrun.analysis.curves.run import Floats, Run
from twinrun.analysis.readers import segments
from twinrun.analysis.readers.curve import RESTART, build_run
from twinrun.analysis.readers.formats import read_logs
from twinrun.analysis.readers.log import Log
from twinrun.cli._flags import print_json
from twinrun.cli._sources import add_source_arguments
from twinrun.secrets import redacted
from twinrun.wording import printable

_MOST_METRICS_SHOWN = 20
_SAMPLING = {"single_step": ", single steps", "interval_mean": ", means over the log interval", None: ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a log, a folder or wandb://ENTITY/PROJECT/RUN"
    )
    add_source_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every point, as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    logs = read_logs(arguments.paths, arguments.metric, arguments.pattern)
    runs = [build_run(log, arguments.metric) for log in logs]
    if arguments.stitch:
        runs = segments.stitch(runs)
    by_source = {log.source: log for log in logs}
    understood = [(each, by_source[str(each.source)]) for each in runs]
    if arguments.json:
        print_json({"runs": [_as_json(*pair) for pair in understood]}, indent=None)
    else:
        print(redacted("\n\n".join(_as_text(*pair) for pair in understood)))
    return 0


def _as_json(run: Run, log: Log) -> dict[str, Any]:
    return {
        "name": run.name,
        "format": log.format,
        "matched": log.matched or None,
        "metric": run.metric,
        "metrics": log.choices(),
        "axis": log.axis,
        "steps": _counts(run.steps),
        "values": [value if math.isfinite(value) else None for value in run.values.tolist()],
        "tokens": None if run.tokens is None else _counts(run.tokens),
        "samples": None if run.samples is None else _counts(run.samples),
        "warnings": list(run.warnings),
    }


def _counts(counts: Floats) -> list[float]:
    return [int(count) if count.is_integer() else count for count in counts.tolist()]


def _as_text(run: Run, log: Log) -> str:
    axes: dict[str, Floats | None] = {log.axis: run.steps, "samples": run.samples, "tokens": run.tokens}
    others = [name for name in log.choices() if name != run.metric]
    more = f", and {len(others) - _MOST_METRICS_SHOWN} more" if len(others) > _MOST_METRICS_SHOWN else ""
    restarts = any(RESTART in warning for warning in run.warnings)
    rows = {
        "format": log.format,
        "matched": printable(log.matched),
        "planned": f"{run.planned_steps:,.15g} steps" if run.planned_steps else "",
        "metric": f"{run.metric} ({run.kind.replace('_', ' ')}{_SAMPLING[run.sampling]})",
        "points": f"{run.steps.size:,}, from {run.values[0]:.7g} to {run.values[-1]:.7g}",
        **{name: f"{each[0]:,.15g} to {each[-1]:,.15g}" for name, each in axes.items() if each is not None},
        "axis": next(name for name in ("tokens", "samples", log.axis) if axes[name] is not None),
        "restarts": "see the warnings" if restarts else "none seen",
        "diverged": "" if np.isfinite(run.values).all() else "yes",
        "guards": ", ".join(run.guards),
        "settings": str(len(run.settings) or ""),
        "also has": printable(", ".join(others[:_MOST_METRICS_SHOWN])) + more,
    }
    lines = [f"  {label:<9} {text}" for label, text in rows.items() if text]
    return "\n".join([run.name, *lines, *(f"  warning: {warning}" for warning in run.warnings)])
