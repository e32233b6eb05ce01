"""A saved W&B view of one experiment: its verdicts, then its arms over tokens or steps."""

from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as views

from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb import client
from twinrun.launch.wandb.history import x_axis
from twinrun.launch.wandb.outbox import Outbox, group_name, workspace_name
from twinrun.launch.wandb.summary import delta_keys, summary_group

_CURVES = {"Loss": ["loss"], "Guards": ["grad_norm", "param_norm"], "Pace": ["step_seconds", "learning_rate"]}


def save_workspace(experiment: Experiment, folder: ExperimentFolder, outbox: Outbox) -> None:
    with client.deadline(client.ANSWER_SECONDS):
        entity = outbox.target.entity or wandb.setup().settings.entity or wandb.Api().default_entity
        saved = _workspace(experiment, folder, str(entity), outbox.target.project).save()
        outbox.note_sent(workspace_name(experiment, folder), saved.url)


def _workspace(
    experiment: Experiment, folder: ExperimentFolder, entity: str, project: str
) -> views.Workspace:
    groups = [*dict.fromkeys(map(group_name, experiment.runs())), summary_group(folder)]
    axes = {x_axis(folder.run(run.id)) for run in experiment.arms()}
    axis = axes.pop() if len(axes) == 1 else "steps"
    deltas = delta_keys([comparison.name for comparison in experiment.comparisons])
    verdict: list[Any] = [
        panels.WeavePanelSummaryTable(table_name="verdicts"),
        panels.LinePlot(title="Delta in loss, %", x=axis, y=list(deltas)),
        panels.MediaBrowser(media_keys=["report"]),
    ]
    curves = [
        views.Section(name=name, panels=[panels.LinePlot(x=axis, y=[key]) for key in keys], is_open=True)
        for name, keys in _CURVES.items()
    ]
    return views.Workspace(
        entity=entity,
        project=project,
        name=folder.path.name,
        sections=[views.Section(name="Verdict", panels=verdict, is_open=True), *curves],
        settings=views.WorkspaceSettings(x_axis=axis, max_runs=max(10, len(experiment.runs()) + 1)),
        runset_settings=views.RunsetSettings(
            filters=[views.Metric("Group").isin(groups)], groupby=[views.Metric("Group")]
        ),
    )
