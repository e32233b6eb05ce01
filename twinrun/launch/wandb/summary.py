"""An experiment's result as one more W&B run: the verdicts, the delta curves and the report."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import wandb

from twinrun.formats.results import ComparisonResult, Result
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import as_json
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb import client
from twinrun.launch.wandb.outbox import Outbox, summary_name

_COLUMNS = ["comparison", "verdict", "delta_pct", "ci_low_pct", "ci_high_pct", "reason", "warnings"]


def send_summary(experiment: Experiment, folder: ExperimentFolder, outbox: Outbox, page: Path) -> None:
    result = Result.load(folder.result)
    comparisons = result.comparisons_and_contrasts
    run = client.open_run(
        outbox,
        summary_name(folder),
        name=f"{experiment.name} summary",
        group=summary_group(folder),
        kind="summary",
        tags=[experiment.name],
        config={"experiment": experiment.name, "command": result.command},
    )
    axes = (comparison.curves.axis for comparison in result.comparisons if comparison.curves)
    run.define_metric("delta_pct/*", step_metric=next(axes, "tokens"))
    rows = _delta_rows(result.comparisons)
    first = run.step
    for step, row in enumerate(rows[first:], first):
        run.log(row, step=step, commit=True)
    if first <= len(rows):
        table = wandb.Table(columns=list(_COLUMNS), data=[_verdict_row(c) for c in comparisons])
        report = wandb.Html(page.read_text(encoding="utf-8"), inject=False, data_is_not_path=True)
        run.log({"verdicts": table, "report": report}, step=len(rows), commit=True)
    primary = comparisons[0]
    ci_pct = primary.ci_pct and list(primary.ci_pct)
    run.summary.update({"verdict": primary.verdict, "delta_pct": primary.delta_pct, "ci_pct": ci_pct})
    if stop := primary.stopped_early:
        run.summary["stopped_early_at_step"] = stop.step
    if primary.tuned:
        run.summary["tuned"] = as_json(primary.tuned)
    if result.trend:
        run.summary["trend"] = as_json(result.trend)
    url = None if run.offline else run.url
    client.close_run(run)
    outbox.note_sent(summary_name(folder), url)


def summary_group(folder: ExperimentFolder) -> str:
    return f"summary-{folder.path.name}"


def delta_keys(names: list[str]) -> list[str]:
    """Make a W&B key for each comparison's delta.

    W&B reads dots and stars in a key, so those go; a number keeps apart the names that then meet.
    """
    keys = [re.sub(r"[^\w-]", "_", name) for name in names]
    return [f"delta_pct/{key}{f'-{i}' * (keys.count(key) > 1)}" for i, key in enumerate(keys, 1)]


def _delta_rows(comparisons: list[ComparisonResult]) -> list[dict[str, float | None]]:
    rows: dict[float, dict[str, float | None]] = defaultdict(dict)
    for key, c in zip(delta_keys([c.name for c in comparisons]), comparisons, strict=True):
        if (curves := c.curves) and (delta := curves.delta):
            for position, value in zip(delta.x, delta.mean, strict=True):
                rows[position] |= {curves.axis: position, key: value}
    return [rows[position] for position in sorted(rows)]


def _verdict_row(c: ComparisonResult) -> list[Any]:
    low, high = c.ci_pct or (None, None)
    return [c.name, c.verdict, c.delta_pct, low, high, c.reason, " ".join(c.warnings)]
