"""From overrides to a verdict: plan the runs, refuse what cannot answer, train, and judge."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.analysis.checks.settings import compare_settings
from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.formats.audit import Audit
from twinrun.formats.preview import ComparisonPreview, DryRun, Preview
from twinrun.formats.results import Result
from twinrun.formats.spec import Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.clusters import checked_cluster
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.inheritance import Inheritance
from twinrun.launch.plan.planner import plan
from twinrun.launch.plan.resolve import check_comparisons, model_sizes, resolve
from twinrun.launch.progress import OpenDisplay
from twinrun.launch.protocol import Cluster, Request, Runner, Start
from twinrun.launch.runs import folders, reuse
from twinrun.processes import machine
from twinrun.processes.workers import Workers, started
from twinrun.secrets import exported_secrets
from twinrun.wording import plural
from twinrun.workflows.analysis_job import carry_on
from twinrun.workflows.audit import audits_before_launch, store_audits
from twinrun.workflows.publish import publish
from twinrun.workflows.training import advance
from twinrun.workflows.tuning import tune
from twinrun.workflows.verdict import check_declared

_log = logging.getLogger(__name__)


def run_experiment(
    *overrides: str, sweep: bool = False, config_dir: str | Path | None = None, workers: Workers | None = None
) -> Result:
    """Train matched arms, write the reports and return the verdicts. On SLURM, this waits for the jobs."""
    cluster = planned_launch(overrides, sweep=sweep, config_dir=config_dir)
    if cluster.request.config.dry_run:
        raise InputError("A dry run has no result. Leave dry_run out, or use `twinrun launch`.")
    with checked_launch(cluster, workers) as launch:
        result = launch.start()
    result = result or launch.wait()
    publish(launch.folder, result)
    return result


def planned_launch(
    overrides: Sequence[str],
    *,
    sweep: bool = False,
    config_dir: str | Path | None = None,
    adapt: Callable[[Experiment], Experiment] = lambda planned: planned,
) -> Cluster:
    """Plan the runs, and have their cluster accept them. This starts no trainer and writes nothing."""
    composed = compose(overrides, sweep=sweep, config_dir=Path(config_dir) if config_dir else None)
    _refuse_exported_secrets(repr(composed))
    config, kind = composed.shared, checked_cluster(composed)
    as_typed = [*["-m"] * sweep, *(["--config-dir", str(config_dir)] if config_dir else []), *overrides]
    experiment = dataclasses.replace(
        adapt(plan(composed, as_typed)), inheritance=Inheritance.here(config.cluster)
    )
    experiment.check_contrasts()
    folder = experiment.folder(Path(config.out).expanduser().resolve())
    stale = reuse.stale_runs(experiment, folder, config.cluster.smoke_steps)
    for line in reuse.explain(stale):
        _log.info(line)
    # Where tuning has ended, the cost that is left is that of the values that it chose.
    if not (config.fresh or stale):
        experiment = tune(experiment, folder).experiment
    return kind(
        Request(config=config, experiment=experiment, folder=folder, stale={found.run.id for found in stale})
    )


def _refuse_exported_secrets(configs: str) -> None:
    if any(secret in configs for secret in exported_secrets()):
        raise InputError(
            "An override or config holds the value of a secret that your shell exports, and configs are "
            "stored with their runs. Leave it out: runs inherit the environment."
        )


@contextlib.contextmanager
def checked_launch(cluster: Cluster, workers: Workers | None = None) -> Iterator["Launch"]:
    """Have each arm's trainer resolve its flags, and audit the arms. This still writes nothing."""
    experiment, folder = cluster.request.experiment, cluster.request.folder
    with contextlib.ExitStack() as with_workers:
        running = with_workers.enter_context(started(workers))
        # What the trainer said of a stale arm is stale too.
        remembered = experiment.folder(running.scratch) if cluster.request.stale else folder
        settings = resolve(experiment, remembered, running)
        experiment = experiment.with_only(settings)
        check_comparisons(experiment, settings, running)
        for planned in experiment.comparisons:
            check_declared(planned, settings)
        # The arms of an ablation are meant to differ in their rules, and tuned ones have no values yet.
        matched = [
            planned
            for planned in experiment.comparisons
            if not (planned.tuning or planned.baseline[0].held_out)
        ]
        audits = audits_before_launch(
            running, dataclasses.replace(experiment, comparisons=matched), remembered
        )
        experiment = dataclasses.replace(experiment, model_sizes=model_sizes(experiment, remembered, running))
        if not cluster.uses_workers:
            with_workers.close()
        yield Launch(cluster, experiment, settings, audits, running)


@dataclass(frozen=True)
class Launch:
    """A launch with nothing left to refuse."""

    cluster: Cluster
    experiment: Experiment
    """The request's plan, with what its trainers have said of it since."""
    settings: Mapping[str, Settings]
    audits: Mapping[str, Audit]
    workers: Workers

    @property
    def folder(self) -> ExperimentFolder:
        return self.cluster.request.folder

    def preview(self) -> Preview:
        comparisons = self.experiment.comparisons
        return Preview(comparisons=list(map(self._preview_of, comparisons)), cost=self.cluster.cost())

    def dry_run(self) -> DryRun:
        runs = self.experiment.at_its_costliest().runs()
        gpus = [run.processes for run in runs if run.device == "cuda"]
        total = f"{max(gpus):,} GPUs a run, {sum(gpus):,} if all ran at once" if gpus else "0 GPUs"
        most = plural(len(runs), "run")
        if any(planned.tuning for planned in self.experiment.comparisons):
            steps, fewest = sum(run.last_step for run in runs), len(self.experiment.fewest_runs())
            most = f"at most {most} with {plural(steps, 'step')} (at least {fewest})"
        summary = f"Dry run: {most}, {total}. Nothing was started."
        return dataclasses.replace(self.cluster.dry_run(), summary=summary)

    def start(self, open_display: OpenDisplay | None = None) -> Result | None:
        """Returns the stored result, or None if queued jobs will bring it."""
        with self.runner(open_display) as runner:
            return advance(runner)

    def runner(self, open_display: OpenDisplay | None = None) -> contextlib.AbstractContextManager[Runner]:
        """Declare the experiment, and return what trains its runs."""
        machine.check_disk(self.folder.out)
        start = Start(
            declare=self._declare,
            settings=self.settings,
            workers=self.workers,
            open_display=open_display,
            carry_on=carry_on,
        )
        return self.cluster.start(start)

    def wait(self) -> Result:
        self.cluster.wait()
        return Result.load(self.folder.result)

    def _declare(self) -> Experiment:
        request = self.cluster.request
        planned = request.experiment.runs_and_preparations(request.config.cluster.smoke_steps)
        folders.freeze_code(request.experiment.arms(), self.folder)
        folders.set_aside(filter(request.is_redone, planned), self.folder)
        declared = self.experiment.declare(self.folder, anew=request.config.fresh)
        store_audits(self.audits, self.folder)
        return declared

    def _preview_of(self, planned: PlannedComparison) -> ComparisonPreview:
        (baseline, candidate), analysis = planned.runs(1), planned.analysis
        more = f" (up to {analysis.max_replicates})" if analysis.max_replicates > analysis.replicates else ""
        code = baseline.code.name if baseline.code == candidate.code else "each arm's own code"
        differences = compare_settings(
            [self.settings[baseline.id]], [self.settings[candidate.id]]
        ).differences
        return ComparisonPreview(
            title=f"{planned.name}: {plural(analysis.replicates, 'run')} an arm{more} on {code}, "
            f"trainer={candidate.trainer}, ranks={candidate.ranks}, device={candidate.device}",
            notes=planned.notes,
            baseline=baseline.arm,
            candidate=candidate.arm,
            differences=[
                (difference.name, difference.baseline, difference.candidate) for difference in differences
            ],
            audit=self.audits.get(planned.name),
        )
