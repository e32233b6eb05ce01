"""What twinrun understands of a log."""

import math

from twinrun.formats.log_contents import LogContents, RunContents
from twinrun.secrets import redacted
from twinrun.wording import printable

_MOST_METRICS_SHOWN = 20
_SAMPLING = {"single_step": ", single steps", "interval_mean": ", means over the log interval", None: ""}


def print_log_contents(contents: LogContents) -> None:
    print(redacted("\n\n".join(map(_describe_run, contents.runs))))


def _describe_run(run: RunContents) -> str:
    axes = {run.axis: run.steps, "samples": run.samples, "tokens": run.tokens}
    others = [name for name in run.metrics if name != run.metric]
    more = f", and {len(others) - _MOST_METRICS_SHOWN} more" if len(others) > _MOST_METRICS_SHOWN else ""
    rows = {
        "format": run.format,
        "matched": printable(run.matched or ""),
        "planned": f"{run.planned_steps:,.15g} {run.axis.removesuffix('s')}s" if run.planned_steps else "",
        "metric": f"{run.metric} ({run.kind.replace('_', ' ')}{_SAMPLING[run.sampling]})",
        "points": f"{len(run.steps):,}, from {run.values[0]:.7g} to {run.values[-1]:.7g}",
        **{
            name: f"{positions[0]:,.15g} to {positions[-1]:,.15g}"
            for name, positions in axes.items()
            if positions is not None
        },
        "axis": next(name for name in ("tokens", "samples", run.axis) if axes[name] is not None),
        "restarts": "see the warnings" if run.was_restarted else "none seen",
        "diverged": "" if all(map(math.isfinite, run.values)) else "yes",
        "guards": ", ".join(run.guards),
        "settings": str(run.settings or ""),
        "also has": printable(", ".join(others[:_MOST_METRICS_SHOWN])) + more,
    }
    lines = [f"  {label:<9} {text}" for label, text in rows.items() if text]
    return "\n".join([run.name, *lines, *(f"  warning: {warning}" for warning in run.warnings)])
